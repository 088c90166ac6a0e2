{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.secrets.tls) }}
{{- $own := include "kvrelay.values" (list $ "router") | fromJson }}
{{- $live := dict "httpGet" (dict "path" "/live" "port" "http" "scheme" $scheme) }}
{{- $ready := dict "httpGet" (dict "path" "/ready" "port" "http" "scheme" $scheme) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrelay.metadata" (list $ "router") | nindent 2 }}
spec:
  {{- if not .Values.router.maxReplicas }}
  replicas: {{ .Values.router.replicas }}
  {{- end }}
  # A new router is ready only once it has a worker, so the old ones hold requests until then.
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  progressDeadlineSeconds: {{ include "kvrelay.progressSeconds" $own }}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" (list $ "router") | nindent 6 }}
  template:
    {{- include "kvrelay.memberPod" (list $ "router") | nindent 4 }}
          # Not the Pod's address: `kubectl port-forward` connects over loopback. This one takes IPv4 and IPv6.
          command: [kvrelay, router, "--host=::", --port=8000, --grpc-port=50051]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          {{- include "kvrelay.probes" (list $own (dict "startupProbe" $live "readinessProbe" $ready "livenessProbe" $live)) | nindent 10 }}
          lifecycle:
            # A draining router refuses requests, so first let every proxy hear that it is going.
            preStop:
              sleep: {seconds: 5}
