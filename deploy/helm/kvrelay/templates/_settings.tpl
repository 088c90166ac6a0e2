{{/* The settings that values give a router or a pool, as JSON. Takes (list $ COMPONENT). */}}
{{- define "kvrelay.settings" -}}
{{- $ := first . }}
{{- $own := get $.Values (last .) }}
{{- /* kvrelay's default, which the grace period must know of. */}}
{{- $settings := dict "drain-seconds" 30 }}
{{- if ne (last .) "router" }}
{{- /* Not `auto`, under which a worker that cannot see its GPU would serve from the CPU. */}}
{{- $_ := set $settings "device" (ternary "cpu" "cuda" (empty (include "kvrelay.hasGpu" .))) }}
{{- if gt (int $own.gpus) 1 }}{{ $_ := set $settings "tensor-parallel-size" $own.gpus }}{{ end }}
{{- if $own.kvDisk }}{{ $_ := set $settings "kv-disk-path" "/kv-disk" }}{{ end }}
{{- end }}
{{- range list $.Values.settings $own.settings }}
{{- range $name, $value := . }}
{{- $_ := set $settings $name $value }}
{{- end }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{/* Empty for a pool that asks for no GPU. Takes (list $ POOL). */}}
{{- define "kvrelay.hasGpu" -}}
{{- $own := include "kvrelay.values" . | fromJson }}
{{- $resources := toJson $own.resources }}
{{- if or $own.gpus (contains "nvidia.com/" $resources) (contains (printf "%q:" $own.gpuResourceName) $resources) }}true{{ end }}
{{- end }}

{{/*
A router's or worker's variables. Takes (list $ COMPONENT).
Settings are not in a ConfigMap, since an old Pod that restarts during an upgrade would read the new ones.
*/}}
{{- define "kvrelay.env" -}}
{{- $ := first . }}
{{- $own := include "kvrelay.values" . | fromJson }}
{{- $secrets := $.Values.secrets }}
{{- $settings := include "kvrelay.settings" . | fromJson }}
{{- $_ := set $settings "model" $.Values.model.name }}
{{- with $.Values.model.revision }}{{ $_ := set $settings "revision" . }}{{ end }}
{{- if eq (last .) "router" }}
{{- $count := include "kvrelay.apiServerCount" $ | int }}
{{- if gt $count 1 }}{{ $_ := set $settings "api-server-count" $count }}{{ end }}
{{- end }}
{{- if $secrets.clusterTls }}
{{- $_ := set $settings "cluster-certfile" "/secrets/cluster-tls/tls.crt" }}
{{- $_ := set $settings "cluster-keyfile" "/secrets/cluster-tls/tls.key" }}
{{- $_ := set $settings "cluster-ca-certs" "/secrets/cluster-tls/ca.crt" }}
{{- end }}
{{- if and (include "kvrelay.apiKeysSecret" $) (eq (last .) "router") }}
{{- $_ := set $settings "api-key-file" "/secrets/api-keys/keys" }}
{{- end }}
{{- if and $secrets.tls (eq (last .) "router") }}
{{- $_ := set $settings "ssl-certfile" "/secrets/tls/tls.crt" }}
{{- $_ := set $settings "ssl-keyfile" "/secrets/tls/tls.key" }}
{{- end -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
# The root is read-only, and Numba, Triton and CUDA keep their caches under the home folder.
- {name: HOME, value: /tmp}
- {name: HF_HOME, value: /models/huggingface}
{{- range $name, $value := $settings }}
{{- if kindIs "slice" $value }}{{ $value = join "," $value }}{{ end }}
{{- /* Kubernetes would expand $(NAME) and $$ in the object's texts. */}}
{{- if kindIs "map" $value }}{{ $value = toJson $value | replace "$" "\\u0024" }}{{ end }}
- name: KVRELAY_{{ $name | upper | replace "-" "_" }}
  {{- /* toJson, since Helm would print a million as 1e+06. */}}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{ include "kvrelay.secretEnv" (list "KVRELAY_CLUSTER_TOKEN" (include "kvrelay.clusterSecret" $) "token") }}
{{- if $secrets.redisUrl }}
{{ include "kvrelay.secretEnv" (list "KVRELAY_REDIS_URL" $secrets.redisUrl "url") }}
{{- else }}
{{ include "kvrelay.secretEnv" (list "REDIS_PASSWORD" (include "kvrelay.clusterSecret" $) "redis-password") }}
- name: KVRELAY_REDIS_URL
  value: redis://:$(REDIS_PASSWORD)@{{ include "kvrelay.name" $ }}-redis:6379
{{- end }}
{{- with $secrets.hubToken }}
{{ include "kvrelay.secretEnv" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- with $own.env }}
{{ toYaml . }}
{{- end }}
{{- end }}
