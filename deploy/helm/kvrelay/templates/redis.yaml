{{- if not .Values.secrets.redisUrl }}
{{- $own := include "kvrelay.values" (list $ "redis") | fromJson -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrelay.metadata" (list $ "redis") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each know only some of the workers.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" (list $ "redis") | nindent 6 }}
  template:
    metadata:
      {{- include "kvrelay.podMetadata" (list $ "redis") | nindent 6 }}
    spec:
      {{- include "kvrelay.podBasics" (list $ "redis") | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          {{- include "kvrelay.fields" (list $own "securityContext") | nindent 10 }}
          command: [redis-server, --save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            {{- include "kvrelay.secretEnv" (list "REDIS_PASSWORD" (include "kvrelay.clusterSecret" $) "redis-password") | nindent 12 }}
          resources:
            {{- include "kvrelay.resources" (list $ "redis") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" (list $ "redis") | nindent 2 }}
spec:
  selector:
    {{- include "kvrelay.selector" (list $ "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
