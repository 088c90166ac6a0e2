{{/*
A router's API processes: the user's number, or one for every 4 GPU workers of its share.
Autoscaling must restart no router, so pools and routers count at their largest sizes.
*/}}
{{- define "kvrelay.apiServerCount" -}}
{{- $workers := 0 }}
{{- range include "kvrelay.pools" $ | splitList " " }}
  {{- $device := (include "kvrelay.settings" (list $ .) | fromJson).device }}
  {{- if or (eq $device "cuda") (and (eq $device "auto") (include "kvrelay.hasGpu" (list $ .))) }}
    {{- $workers = add $workers (max (get $.Values .).replicas (get $.Values .).maxReplicas) }}
  {{- end }}
{{- end }}
{{- $needed := divf $workers 4 (max .Values.router.replicas .Values.router.maxReplicas) }}
{{- /* In doublings, so that few changes of size restart the routers. */}}
{{- $count := 1 }}
{{- range until 6 }}{{ if lt (float64 $count) $needed }}{{ $count = mul $count 2 }}{{ end }}{{ end }}
{{- $given := merge dict ((.Values.router.resources).limits | default dict) (include "kvrelay.ownRequests" $ | fromJson) }}
{{- /* With no bound from the user, a Pod stays small enough to find a node. */}}
{{- $count = min $count (div (include "kvrelay.thousandths" ($given.cpu | default 8)) 1000) }}
{{- with $given.memory }}
  {{- $count = min $count (div (sub (div (include "kvrelay.thousandths" .) 1048576000) 1024) 256) }}
{{- end }}
{{- get (include "kvrelay.settings" (list $ "router") | fromJson) "api-server-count" | default (max $count 1) | int }}
{{- end }}

{{/* The router's requests that are not those of values.yaml, as JSON. */}}
{{- define "kvrelay.ownRequests" -}}
{{- $own := dict }}
{{- range $name, $quantity := (.Values.router.resources).requests }}
  {{- if ne (include "kvrelay.thousandths" $quantity) (include "kvrelay.thousandths" (get (dict "cpu" "500m" "memory" "1Gi") $name | default 0)) }}{{ $_ := set $own $name $quantity }}{{ end }}
{{- end }}
{{- toJson $own }}
{{- end }}

{{/* The requests that go over those of values.yaml in a router with several API processes, as JSON. */}}
{{- define "kvrelay.grownRequests" -}}
{{- $count := include "kvrelay.apiServerCount" $ | int }}
{{- $grown := dict }}
{{- range $name, $needed := ternary (dict "cpu" $count "memory" (printf "%dMi" (add 1024 (mul 256 $count)))) dict (gt $count 1) }}
  {{- $limit := get (($.Values.router.resources).limits | default dict) $name | default $needed }}
  {{- $fits := le (include "kvrelay.thousandths" $needed | int64) (include "kvrelay.thousandths" $limit | int64) }}
  {{- $_ := set $grown $name (ternary $needed $limit $fits) }}
{{- end }}
{{- merge (include "kvrelay.ownRequests" $ | fromJson) $grown | toJson }}
{{- end }}

{{/* The CPU use that the autoscaler holds a router to. Its request says little of what it can use. */}}
{{- define "kvrelay.routerCpuTarget" -}}
{{- $most := mul 1000 (include "kvrelay.apiServerCount" $) }}
{{- with ((.Values.router.resources).limits).cpu }}{{ $most = min $most (include "kvrelay.thousandths" .) }}{{ end }}
{{- mulf $most (.Values.router.targetUtilization | default 0.6) | ceil | int }}m
{{- end }}
