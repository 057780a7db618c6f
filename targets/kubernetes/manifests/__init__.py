"""Functions that build the manifests of submissions and of the platform."""
