{{- range $role := list "prefill" "decode" "throughput" }}
{{- $pool := get $.Values $role }}
{{- if $pool.maxReplicas }}
{{- $series := printf "{%s,role=%q}" (include "kvrelay.series" $) $role }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "kvrelay.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "kvrelay.name" $ }}-{{ $role }}
  minReplicaCount: {{ $pool.replicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- include "kvrelay.scaleDown" $ | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required (printf "autoscaling.prometheusUrl is required with %s.maxReplicas" $role) $.Values.autoscaling.prometheusUrl | quote }}
        # In workers. Every router sees the same running work, but has a queue of its own.
        query: {{ printf "ceil(max(kvrelay:pool_demand_running%s) + sum(kvrelay:pool_demand_queued%s))" $series $series | quote }}
        threshold: "1"
        # No data must hold the pool's size, and not count as no demand.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
{{- if .Values.router.maxReplicas }}
---
# Kubernetes measures CPU use itself, so routers need neither KEDA nor Prometheus.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvrelay.metadata" (list $ "router") | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "kvrelay.name" $ }}-router
  minReplicas: {{ .Values.router.replicas }}
  maxReplicas: {{ .Values.router.maxReplicas }}
  behavior:
    {{- include "kvrelay.scaleDown" $ | nindent 4 }}
  metrics:
    # All of the router's processes, and no sidecar.
    - type: ContainerResource
      containerResource:
        container: kvrelay
        name: cpu
        target: {type: AverageValue, averageValue: {{ include "kvrelay.routerCpuTarget" $ }}}
{{- end }}

{{- define "kvrelay.scaleDown" -}}
scaleDown:
  stabilizationWindowSeconds: {{ .Values.autoscaling.cooldownSeconds }}
  # One at a time, so that the others have room for its work.
  policies:
    - {type: Pods, value: 1, periodSeconds: 60}
{{- end }}
