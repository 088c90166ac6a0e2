{{/* A Pod's labels and annotations. Takes (list $ COMPONENT). */}}
{{- define "kvrelay.podMetadata" -}}
{{- $ := first . }}
{{- $own := include "kvrelay.values" . | fromJson }}
{{- /* Not the chart's version, so that a new version alone restarts nothing. */}}
{{- $labels := dict }}
{{- range list $.Values.commonLabels $own.podLabels (include "kvrelay.selector" . | fromYaml) }}
  {{- include "kvrelay.overlay" (list $labels .) }}
{{- end }}
{{- include "kvrelay.fields" (list (dict "labels" $labels "annotations" $own.podAnnotations) "labels" "annotations") }}
{{- end }}

{{/* What every Pod's spec has. Takes (list $ COMPONENT). */}}
{{- define "kvrelay.podBasics" -}}
{{- $ := first . }}
{{- $own := include "kvrelay.values" . | fromJson -}}
automountServiceAccountToken: {{ and (not (has (last .) (list "redis" "test"))) (not (empty ($.Values.serviceAccount).automount)) }}
{{- with include "kvrelay.serviceAccount" $ }}
serviceAccountName: {{ quote . }}
{{- end }}
# A Service named kvrelay would otherwise set KVRELAY_PORT to tcp://...
enableServiceLinks: false
securityContext:
  {{- toYaml $own.podSecurityContext | nindent 2 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{ include "kvrelay.fields" (list $own "priorityClassName" "schedulerName" "runtimeClassName" "nodeSelector" "tolerations" "affinity") }}
{{- end }}

{{/* Takes a component's values. */}}
{{- define "kvrelay.image" -}}
{{- $image := .image.repository }}
{{- with .image.tag }}{{ $image = printf "%s:%s" $image . }}{{ end }}
{{- with .image.digest }}{{ $image = printf "%s@%s" $image . }}{{ end -}}
image: {{ quote $image }}
imagePullPolicy: {{ .image.pullPolicy }}
{{- end }}

{{/* A component's resources, with its GPUs and claims. Takes (list $ COMPONENT). */}}
{{- define "kvrelay.resources" -}}
{{- $own := include "kvrelay.values" . | fromJson }}
{{- $resources := $own.resources | default dict }}
{{- if and $own.gpus $own.gpuResourceName }}
  {{- include "kvrelay.overlay" (list $resources (dict "limits" (dict $own.gpuResourceName $own.gpus))) }}
{{- end }}
{{- with and (eq (last .) "router") (include "kvrelay.grownRequests" (first .) | fromJson) }}
  {{- include "kvrelay.overlay" (list $resources (dict "requests" .)) }}
{{- end }}
{{- /* A Pod's claim gives no device to a container that does not name it. */}}
{{- if not (hasKey $resources "claims") }}
  {{- range $own.resourceClaims }}
    {{- $_ := set $resources "claims" (append ($resources.claims | default list) (pick . "name")) }}
  {{- end }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{/* Takes (list VALUES HANDLERS), where HANDLERS has what each kind of probe asks. */}}
{{- define "kvrelay.probes" -}}
{{- $probes := dict }}
{{- range $kind, $handler := last . }}
  {{- $_ := set $probes $kind (merge dict $handler (get (first $) $kind)) }}
{{- end }}
{{- toYaml $probes }}
{{- end }}

{{/* How long a rollout waits for a new Pod. Takes a component's values. */}}
{{- define "kvrelay.progressSeconds" -}}
{{- with .startupProbe }}{{ mul .periodSeconds .failureThreshold | add 600 (.initialDelaySeconds | default 0) }}{{ end }}
{{- end }}

{{/* A variable from a Secret. Takes (list VARIABLE SECRET KEY). */}}
{{- define "kvrelay.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end }}
