# For `kvrelay ray up --config`, on the nodes of kuberay.yaml or cluster.yaml.
model: Qwen/Qwen3-8B
host: 0.0.0.0  # Unless you set api-key-file, `up` makes an API key and prints where it is.
device: cuda
prefill-workers: 1
decode-workers: 1
ttft-target-ms: 500
tpot-target-ms: 30
swap-space: 8
kv-disk-path: /tmp/kv-disk  # On each worker's node.

ray:
  wait_for_nodes: true  # Ray's autoscaler adds them.
  prefill: {max_workers: 4, cpus: 4, resources: {prefill: 1}}
  decode: {max_workers: 8, cpus: 4, resources: {decode: 1}}
