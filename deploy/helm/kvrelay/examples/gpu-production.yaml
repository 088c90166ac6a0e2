# GPU pools of two kinds, with RDMA, autoscaling, keys and an Ingress. Add image.repository and image.tag.
# It needs KEDA, the Prometheus Operator, the metrics API, an RDMA device plugin, and the claim and Secrets
# named here. Build the image with --build-arg EXTRAS=nixl,otel.
model:
  name: Qwen/Qwen3-8B
  revision: b968826d9c46dd6066d109eabc6255188de91218
  cacheClaim: models

settings:
  kv-transport: nixl  # This RDMA set-up has not been run.
  log-format: json
  ttft-target-ms: 500
  tpot-target-ms: 30

secrets:
  hubToken: hub-token
  apiKeys: api-keys
  redisUrl: redis-url

router:
  replicas: 3
  maxReplicas: 6

prefill:
  replicas: 2
  maxReplicas: 4
  gpus: 1
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  settings:
    max-num-batched-tokens: 8192
  resources: &resources
    requests: {cpu: 4, memory: 32Gi}
    limits: {rdma/ib: 1}  # The name that your device plugin gives it.
  env: &ucx
    # Your adapters, each with its port. With no other interface here, UCX cannot fall back to TCP.
    - {name: UCX_NET_DEVICES, value: "mlx5_0:1"}
  tolerations: &tolerations
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

decode:
  replicas: 2
  maxReplicas: 8
  gpus: 1
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
  resources: *resources
  env: *ucx
  tolerations: *tolerations

ingress:
  enabled: true
  host: llm.example.com
  tlsSecret: llm-example-com

networkPolicy:
  clients:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [ingress, monitoring]}

monitoring:
  enabled: true

autoscaling:
  prometheusUrl: http://prometheus-operated.monitoring:9090
