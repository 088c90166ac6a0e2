{{- if .Values.networkPolicy.enabled }}
{{- $members := include "kvrelay.selectorOfAny" (list $ "router" "prefill" "decode" "throughput") -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrelay.metadata" (list $ "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrelay.selector" (list $ "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
      {{- with .Values.networkPolicy.clients }}
      from:
        - podSelector:
            matchLabels:
              {{- include "kvrelay.selector" (list $ "test") | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrelay.metadata" (list $ "internal") | nindent 2 }}
spec:
  podSelector:
    {{- include "kvrelay.selectorOfAny" (list $ "prefill" "decode" "throughput" "redis") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    # On any port, since UCX, NCCL and Gloo pick their own.
    - from:
        - podSelector:
            {{- $members | nindent 12 }}
        {{- include "kvrelay.nodePeers" $ | nindent 8 }}
{{- $egress := .Values.networkPolicy.egress | default dict }}
{{- if $egress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrelay.metadata" (list $ "egress") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrelay.releaseSelector" $ | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels:
              {{- include "kvrelay.releaseSelector" $ | nindent 14 }}
        {{- include "kvrelay.nodePeers" $ | nindent 8 }}
    # To any address, since clusters put their resolvers in different places, some on the node itself.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if dig "hub" (not (hasPrefix "/" .Values.model.name)) $egress }}
    # A policy cannot name a host, and the hub's files come from a CDN. So this is every public address.
    - ports: [{port: 443, protocol: TCP}]
      to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
        - ipBlock: {cidr: "2000::/3"}
    {{- end }}
    {{- with concat ($egress.redis | default list) ($egress.extraRules | default list) }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}

{{- /* Workers with hostNetwork have their nodes' addresses, which no podSelector matches. */}}
{{- define "kvrelay.nodePeers" -}}
{{- range .Values.networkPolicy.nodeCidrs }}
- ipBlock: {cidr: {{ quote . }}}
{{- end }}
{{- end }}
