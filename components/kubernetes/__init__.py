"""The cluster target: objects declared with pulumi-kubernetes, and the providers that wait for them."""
