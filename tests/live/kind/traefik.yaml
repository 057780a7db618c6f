# For a throw-away cluster only: it may do anything.
apiVersion: v1
kind: ServiceAccount
metadata: {name: traefik, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: traefik}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: traefik, namespace: default}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: traefik, namespace: default}
spec:
  selector: {matchLabels: {app: traefik}}
  template:
    metadata: {labels: {app: traefik}}
    spec:
      serviceAccountName: traefik
      containers:
        - name: traefik
          image: traefik:v3.7
          args: ["--entrypoints.web.address=:8000", --providers.kubernetesingress, --global.checknewversion=false]
          ports: [{containerPort: 8000, hostPort: 8000}]
