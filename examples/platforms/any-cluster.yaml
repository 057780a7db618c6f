# Any cluster with KServe and an S3 store, such as MinIO or Ceph. Endpoints are called from inside the cluster.
# `slipway platform up` takes the pods' keys from the environment; docs/cluster.md names the variables.
target: kubernetes
namespace: slipway
image: registry.example.com/slipway-serving:0.1.0
build_image: registry.example.com/slipway-build:0.1.0
predictor_image: registry.example.com/slipway-predictor:0.1.0
models_bucket: slipway-models
rewards_bucket: slipway-rewards
s3:
  endpoint: https://s3.example.com

# This bucket must exist before `slipway platform up`. The team shares PULUMI_CONFIG_PASSPHRASE.
backend: s3://slipway-state?endpoint=s3.example.com&s3ForcePathStyle=true&region=us-east-1

cluster:
  # The same store, at the address that pods use.
  s3_endpoint: http://minio.minio.svc.cluster.local:9000
  deployers: [slipway-deployers]
  # With no GPU to spare, an update stops the old version first.
  strategy: recreate

# gpu_memory_gib is what CUDA reports, not the advertised size: an L4 has 22, an L40S 44 and an H100 79.
serving_classes:
  - name: one-gpu
    gpu_memory_gib: 22
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - name: two-gpus
    gpus: 2
    gpu_memory_gib: 22
    memory_gib: 64
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
