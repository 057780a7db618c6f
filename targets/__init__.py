"""The code for the two targets on which builds and predictors run: this machine, and a Kubernetes cluster."""
