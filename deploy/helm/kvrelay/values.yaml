# Required. No image is published: build deploy/Dockerfile and push it where your nodes can pull.
image:
  repository: ""
  tag: ""
  digest: ""  # sha256:..., with the tag or in place of it.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

model:
  # Required. A name on the Hugging Face hub, or a folder on the cache volume, such as /models/my-model.
  name: ""
  # Required for a hub model. Give a commit, so that Pods which start on different days load the same weights.
  revision: ""
  # A PersistentVolumeClaim that every Pod mounts at /models. Without one, each Pod downloads for itself.
  cacheClaim: ""
  # How long a Pod may take to download and load the model before it is restarted.
  startupSeconds: 1800

# Makes the claim for /models, in place of model.cacheClaim.
persistence:
  enabled: false
  size: ""  # Required, such as 200Gi.
  storageClass: ""  # Empty means the cluster's default, and "-" means none.
  accessModes: [ReadWriteMany]  # ReadWriteOnce is enough if all Pods run on one node.
  annotations: {}  # With `helm.sh/resource-policy: keep`, an uninstall leaves the claim.

# kvrelay's settings, named as their flags. Routers and each pool can override them.
settings:
  # Long enough for the longest reply. A Pod's grace period follows it.
  drain-seconds: 120
  # With one worker in each pool, requests wait this long for an upgrade's new workers to load.
  worker-wait-seconds: 300
  # Makes gRPC clients look the routers up again, and so find new ones.
  grpc-max-connection-age: 300

# Names of Secrets that you have made. Each is optional.
secrets:
  hubToken: ""    # Key `token`: for gated and private models.
  apiKeys: ""     # Key `keys`: API keys, one to a line, in place of the one that the chart makes up.
  tls: ""         # Keys `tls.crt` and `tls.key`: TLS on both of the routers' APIs.
  clusterTls: ""  # The same and `ca.crt`, for the DNS name kvrelay: mutual TLS between routers and workers.
  redisUrl: ""    # Key `url`: your own Redis, in place of the bundled one.
  # Keys `token` and `redis-password` (letters and digits), in place of those that the chart makes up.
  # Needed, as is apiKeys, with `helm template` and Argo CD, which cannot read back the ones in the cluster.
  cluster: ""

# It also takes `image`, and the top-level values for every Pod and for routers and workers.
router:
  replicas: 2
  # Above 0, a HorizontalPodAutoscaler keeps between `replicas` and this many. It needs the metrics API.
  maxReplicas: 0
  # The share of a core for each API process that the autoscaler aims for.
  targetUtilization: 0.6
  settings: {}  # Unless api-server-count is here, it follows the number of GPU workers.
  env: []
  resources:
    # Left as they are, these grow with api-server-count. Other requests, and limits, bound its default.
    requests: {cpu: 500m, memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# It also takes `image`, `gpuResourceName`, and the top-level values for every Pod and for routers and workers.
prefill:
  replicas: 1
  # Above 0, KEDA sizes the pool between `replicas` and this.
  maxReplicas: 0
  # NVIDIA GPUs for each worker. With several, it is tensor-parallel over them all.
  gpus: 0
  # Extra workers that an upgrade may start. At 0, it stops a worker first, and so needs no spare GPU.
  maxSurge: 0
  # The size of /dev/shm, which NCCL uses. It counts against the Pod's memory.
  sharedMemory: 1Gi
  # A volume for the KV disk tier, as a Pod's spec gives it, without a name: `emptyDir: {}`, say.
  kvDisk: {}
  settings: {}
  env: []  # UCX's and NCCL's variables go here.
  resources: {}  # RDMA devices go here, under `limits`.
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  # Devices by dynamic resource allocation, as a Pod's spec lists them. The worker gets them all.
  resourceClaims: []
  # Uses the node's network, so a node holds one worker of this pool. It needs networkPolicy.nodeCidrs.
  hostNetwork: false
  # Uses the node's IPC namespace and its /dev/shm, in place of sharedMemory.
  hostIPC: false
  # `worker` and `health`: 7000 and 7001. With hostNetwork, decode has 7002 and 7003, and throughput 7004 and 7005.
  containerPorts: {}

# The same values as `prefill`.
decode:
  replicas: 1
  maxReplicas: 0
  gpus: 0
  maxSurge: 0
  sharedMemory: 1Gi
  kvDisk: {}
  settings: {}
  env: []
  resources: {}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# Workers for batch requests alone, with the same values again.
throughput:
  replicas: 0
  maxReplicas: 0
  gpus: 0
  maxSurge: 0
  sharedMemory: 1Gi
  kvDisk: {}
  settings: {}
  env: []
  resources: {}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# The bundled Redis. Nothing in it lasts more than seconds, so it needs no volume and no replica.
# It also takes the top-level values for every Pod.
redis:
  image: redis:8.2-alpine
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  nodeSelector: {}
  tolerations: []

# Set these only at the first install: they rename the objects, and the first also changes the selectors.
nameOverride: ""
fullnameOverride: ""

# For every object that the chart makes. Pods get the labels too.
commonLabels: {}
commonAnnotations: {}

# For every Pod. With neither `create` nor `name`, they use the namespace's default account.
serviceAccount:
  create: false
  name: ""
  annotations: {}  # A cloud's workload identity, say.
  automount: false  # Gives routers and workers the account's token. kvrelay itself needs none.

# For every Pod. A component's own values go over these: maps merge, and lists are joined.
podLabels: {}
podAnnotations: {}
priorityClassName: ""
schedulerName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Changes to the defaults, in which null removes a field. Those are runAsNonRoot, 10001 for runAsUser,
# runAsGroup and fsGroup, fsGroupChangePolicy OnRootMismatch, and the runtime's default seccompProfile.
podSecurityContext: {}
# The same for the container: no privilege escalation, no capabilities, and a read-only root.
securityContext: {}

# For routers and workers, whose own values go over these in the same way.
env: []  # A proxy's variables, say.
envFrom: []
volumes: []  # One replaces an earlier one of its name, such as the chart's `models`.
volumeMounts: []
initContainers: []
sidecars: []  # They start after initContainers, and stop once kvrelay has drained.
# In place of a soft spread over nodes. One without a labelSelector counts its own component's Pods.
topologySpreadConstraints: []
# Changes to the timings: initialDelaySeconds, periodSeconds, timeoutSeconds and failureThreshold.
startupProbe: {}  # Every second, with a time-out of 5 s, for model.startupSeconds.
readinessProbe: {}  # Every 2 s, with a time-out of 5 s. It takes successThreshold too.
livenessProbe: {}  # Every 10 s, with a time-out of 10 s, up to 6 failures.
# It also takes minAvailable or maxUnavailable (1), and unhealthyPodEvictionPolicy (AlwaysAllow).
podDisruptionBudget:
  enabled: true

# The resource that a pool's `gpus` asks for. Make it empty where resourceClaims bring the GPUs.
gpuResourceName: nvidia.com/gpu

# More objects for the release. A map is used as it is written, and a string is a Helm template.
extraObjects: []

# Refuse to install or upgrade if the nodes are too few or too small. Turn it off if nodes are added on
# demand, or if you may not list them.
checkCapacity: true

service:
  type: ClusterIP
  port: 8000
  grpcPort: 50051
  # For NodePort and LoadBalancer. At 0, Kubernetes picks one.
  nodePort: 0
  grpcNodePort: 0
  annotations: {}

# Publishes the HTTP API.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}
  paths:
    - {path: /v1, pathType: Prefix}

# The same through the Gateway API.
httpRoute:
  enabled: false
  parentRefs: []  # Required: your Gateways.
  hostnames: []
  annotations: {}
  # The chart adds each one's backend. With none, it publishes /v1 with no limit on a request's time.
  rules: []

# Only this release's Pods may reach its workers and its Redis.
networkPolicy:
  enabled: true
  # Who may reach the routers, as NetworkPolicy peers; empty means anyone. Remember Prometheus.
  clients: []
  # The address ranges of the nodes of pools with hostNetwork.
  nodeCidrs: []
  # Lets the release's Pods reach only each other, DNS, and what is given here.
  egress:
    enabled: false
    # Port 443 of every public address. Unset, it is allowed if model.name is on the hub.
    # hub: true
    redis: []  # Egress rules for your own Redis. Required with secrets.redisUrl.
    extraRules: []  # For a proxy, a hub's mirror or a trace collector.

# A ServiceMonitor and alert rules, for the Prometheus Operator.
monitoring:
  enabled: false
  labels: {}  # Those by which your Prometheus selects them.
  interval: 15s
  scrapeTimeout: ""
  # A ConfigMap that Grafana's sidecar loads. It does not need monitoring.enabled.
  dashboard:
    enabled: false
    namespace: ""  # Grafana's, if it looks only there.
    labels: {}  # In place of `grafana_dashboard: "1"`.
    annotations: {}

# For pools and routers with `maxReplicas`.
autoscaling:
  prometheusUrl: ""  # Only pools need it.
  # How long demand must stay low before a Pod is removed.
  cooldownSeconds: 300
