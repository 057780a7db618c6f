"""The Kubernetes target, which runs builds as Jobs and predictors as KServe InferenceServices."""
