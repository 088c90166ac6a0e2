# A Ray cluster for kvrelay.yaml. Replace YOUR_IMAGE with a build of the Dockerfile beside it.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: kvrelay
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        enableServiceLinks: false  # A Service's KVRELAY_* variables would be read as settings.
        containers:
          - name: ray
            image: YOUR_IMAGE
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 50051}
            resources:
              limits: {cpu: "4", memory: 8Gi}
  workerGroupSpecs:
    - groupName: prefill
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {resources: '"{\"prefill\": 1}"'}
      template: &gpu-node
        spec:
          enableServiceLinks: false
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
          containers:
            - name: ray
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "4", memory: 48Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: kv-disk, mountPath: /tmp/kv-disk}
          volumes:
            - {name: kv-disk, emptyDir: {}}
    - groupName: decode
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {resources: '"{\"decode\": 1}"'}
      template: *gpu-node
