# An EKS cluster with KServe. Pods reach S3 through IAM roles, so the cluster holds no S3 keys.
# Replace the account, region, cluster id, buckets and host. docs/cluster.md explains each step.
target: kubernetes
namespace: slipway
image: 123456789012.dkr.ecr.eu-west-1.amazonaws.com/slipway-serving:0.1.0
build_image: 123456789012.dkr.ecr.eu-west-1.amazonaws.com/slipway-build:0.1.0
predictor_image: 123456789012.dkr.ecr.eu-west-1.amazonaws.com/slipway-predictor:0.1.0
models_bucket: example-slipway-models
rewards_bucket: example-slipway-rewards
s3:
  region: eu-west-1

# Both must exist before `slipway platform up`.
backend: s3://example-slipway-state?region=eu-west-1
secrets_provider: awskms://alias/slipway?region=eu-west-1

cluster:
  oidc_provider_arn: arn:aws:iam::123456789012:oidc-provider/oidc.eks.eu-west-1.amazonaws.com/id/EXAMPLE
  # Kubernetes groups; an EKS access entry maps an IAM role to a group.
  deployers: [slipway-deployers]
  viewers: [slipway-viewers]
  # With two or more replicas, a node drain evicts one at a time. `requests` needs KEDA.
  replicas: {min: 2, max: 6, metric: requests}
  monitoring:
    prometheus: http://prometheus-operated.monitoring.svc:9090
    operator: true

# A submission gets the smallest class that holds it. Memory and CPUs leave room for the node's own pods.
serving_classes:
  - name: l4
    gpu_memory_gib: 22
    cpus: 6
    memory_gib: 26
    node_selector: {node.kubernetes.io/instance-type: g6.2xlarge}
    tolerations: &gpu-nodes
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  - name: l40s
    gpu_memory_gib: 44
    cpus: 6
    memory_gib: 54
    node_selector: {node.kubernetes.io/instance-type: g6e.2xlarge}
    tolerations: *gpu-nodes
  - name: l40s-4  # a 70B
    gpus: 4
    gpu_memory_gib: 44
    cpus: 32
    memory_gib: 320
    node_selector: {node.kubernetes.io/instance-type: g6e.12xlarge}
    tolerations: *gpu-nodes

# An ingress controller that runs in the cluster, with a wildcard DNS record and a wildcard certificate.
# Clients send the key that `slipway platform key` prints.
route:
  host: "{name}.models.example.com"
  ingress_class: traefik
  tls_secret: models-wildcard

gate:
  latency: {p50: 2.0, p90: 5.0}
