# Traefik's port on the node is the runner's port 80, where every *.localhost name leads.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    extraPortMappings:
      - {containerPort: 8000, hostPort: 80, listenAddress: 127.0.0.1}
