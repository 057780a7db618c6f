# For the live suite on a small machine. The workflow fills in STORE, and the suite replaces the namespace and buckets.
target: kubernetes
namespace: replaced
image: slipway-serving:live
build_image: slipway-build:live
predictor_image: slipway-predictor:live
models_bucket: replaced
rewards_bucket: replaced
s3: {endpoint: "http://STORE"}
route: {host: "{name}.localhost", scheme: http}
serving: {engine: embedded}
serving_classes:
  - {name: cpu, gpus: 0, cpus: 1, memory_gib: 3}
cluster:
  build: {cpus: 0.25, memory_gib: 2}
gate: {requests: 3, timeout: 120, latency: {p90: 120}}
