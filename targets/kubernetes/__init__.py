"""A cluster: manifests, readiness and logs."""
