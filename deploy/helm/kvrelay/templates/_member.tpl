{{/*
What the Pod templates of routers and workers share. Takes (list $ COMPONENT).
It ends inside the container, so that the caller can add the command, ports and probes.
*/}}
{{- define "kvrelay.memberPod" -}}
{{- $ := first . }}
{{- $own := include "kvrelay.values" . | fromJson }}
{{- $storage := include "kvrelay.storage" . | fromYaml }}
{{- $selector := dict "matchLabels" (include "kvrelay.selector" . | fromYaml) }}
{{- $overNodes := dict "topologyKey" "kubernetes.io/hostname" "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" -}}
metadata:
  {{- include "kvrelay.podMetadata" . | nindent 2 }}
spec:
  {{- include "kvrelay.podBasics" . | nindent 2 }}
  {{- include "kvrelay.fields" (list $own "hostNetwork" "hostIPC" "resourceClaims") | nindent 2 }}
  {{- if $own.hostNetwork }}
  # The node's own resolver does not know Redis's Service.
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  # As process 1, kvrelay would ignore a SIGTERM that came while it was still loading.
  shareProcessNamespace: true
  # The drain, a router's preStop sleep, and time to exit.
  terminationGracePeriodSeconds: {{ get (include "kvrelay.settings" . | fromJson) "drain-seconds" | ceil | add 20 }}
  topologySpreadConstraints:
    {{- range $own.topologySpreadConstraints | default (list $overNodes) }}
    {{- /* With no selector, a constraint counts no Pod, and so spreads nothing. */}}
    {{- list (set . "labelSelector" (.labelSelector | default $selector)) | toYaml | nindent 4 }}
    {{- end }}
  volumes:
    {{- include "kvrelay.lastOfEach" (list "name" (concat $storage.volumes ($own.volumes | default list))) | nindent 4 }}
  {{- /* As init containers that keep running, sidecars are stopped only once kvrelay has drained. */}}
  {{- range $own.sidecars }}{{ $_ := set . "restartPolicy" "Always" }}{{ end }}
  {{- with concat ($own.initContainers | default list) ($own.sidecars | default list) }}
  initContainers:
    {{- $restricted := include "kvrelay.restrictedContainer" $ | fromYaml }}
    {{- range . }}{{ $_ := set . "securityContext" (.securityContext | default $restricted) }}{{ end }}
    {{- include "kvrelay.lastOfEach" (list "name" .) | nindent 4 }}
  {{- end }}
  containers:
    - name: kvrelay
      {{- include "kvrelay.image" $own | nindent 6 }}
      {{- include "kvrelay.fields" (list $own "securityContext" "envFrom") | nindent 6 }}
      # `kubectl describe` then shows kvrelay's `error:` line.
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        {{- include "kvrelay.resources" . | nindent 8 }}
      env:
        {{- include "kvrelay.env" . | nindent 8 }}
      volumeMounts:
        {{- include "kvrelay.lastOfEach" (list "mountPath" (concat $storage.mounts ($own.volumeMounts | default list))) | nindent 8 }}
{{- end }}

{{/* The chart's own volumes and mounts for a router or worker. Takes (list $ COMPONENT). */}}
{{- define "kvrelay.storage" -}}
{{- $ := first . }}
{{- $own := get $.Values (last .) }}
{{- /* A container's own /dev/shm has only 64 MB. With hostIPC it is the node's, which a volume would hide. */}}
{{- $sharedMemory := and (not $own.hostIPC) $own.sharedMemory }}
{{- $secrets := dict "cluster-tls" $.Values.secrets.clusterTls }}
{{- if eq (last .) "router" }}
{{- $secrets = merge $secrets (dict "api-keys" (include "kvrelay.apiKeysSecret" $) "tls" $.Values.secrets.tls) }}
{{- end -}}
volumes:
  - {name: tmp, emptyDir: {}}
  - name: models
    {{- with include "kvrelay.modelClaim" $ }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- with $sharedMemory }}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote . }}}}
  {{- end }}
  {{- with $own.kvDisk }}
  - {{ merge (dict "name" "kv-disk") . | toJson }}
  {{- end }}
  {{- range $name, $secret := $secrets }}
  {{- if $secret }}
  - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
  {{- end }}
  {{- end }}
mounts:
  - {name: tmp, mountPath: /tmp}
  - {name: models, mountPath: /models}
  {{- if $sharedMemory }}
  - {name: shm, mountPath: /dev/shm}
  {{- end }}
  {{- if $own.kvDisk }}
  - {name: kv-disk, mountPath: /kv-disk}
  {{- end }}
  {{- range $name, $secret := $secrets }}
  {{- if $secret }}
  - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
  {{- end }}
  {{- end }}
{{- end }}
