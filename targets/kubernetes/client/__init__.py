"""Access to a cluster: the API client, port-forwards, and the objects that a stack owns."""
