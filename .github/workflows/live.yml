# `make test-live` on kind, with KServe from its charts and Pulumi's real Kubernetes plugin.
name: Live

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  kind:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        pulumi: ["3.125.0", "3.259.0"] # the oldest that Slipway takes, and a current one
    env:
      # Of a MinIO that lives as long as the job.
      AWS_ACCESS_KEY_ID: live
      AWS_SECRET_ACCESS_KEY: live-secret
      AWS_EC2_METADATA_DISABLED: "true"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/checkout@v5
        with:
          repository: kserve/kserve
          ref: v0.20.0
          sparse-checkout: charts
          path: .kserve
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - uses: pulumi/actions@v6
        with:
          pulumi-version: ${{ matrix.pulumi }}

      - uses: helm/kind-action@v1
        with:
          cluster_name: live
          config: tests/live/kind/cluster.yaml

      - name: Install Slipway
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet # room for the images
          make install

      - name: Build the images
        run: |
          docker build --tag cpu-base - < tests/live/kind/cpu.Dockerfile
          docker build --target build --tag slipway-build:live .
          docker build --target predictor --tag slipway-predictor:live .
          docker build --target serving --build-arg VLLM_IMAGE=cpu-base --tag slipway-serving:live .
          kind load docker-image --name live slipway-build:live slipway-predictor:live slipway-serving:live

      - name: Install KServe and Traefik
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release download v1.17.0 --repo cert-manager/cert-manager --pattern cert-manager.yaml --output - | kubectl apply -f -
          kubectl apply -f tests/live/kind/traefik.yaml
          kubectl wait deployment --all --all-namespaces --for condition=Available --timeout 5m
          helm install kserve-crd .kserve/charts/kserve-crd --namespace kserve --create-namespace --wait
          helm install kserve .kserve/charts/kserve-resources --namespace kserve --wait \
            --set kserve.controller.deploymentMode=Standard --set kserve.controller.gateway.disableIngressCreation=true

      - name: Start a store that the runner and the pods can both reach
        run: |
          store=$(docker inspect --format '{{.NetworkSettings.Networks.kind.Gateway}}' live-control-plane):9000
          minio=$(.venv/bin/python -c 'from targets.tools import find_tool; print(find_tool("minio"))')
          MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY MINIO_UPDATE=off MINIO_BROWSER=off \
            "$minio" server "$RUNNER_TEMP/store" --address "$store" > "$RUNNER_TEMP/minio.log" 2>&1 &
          curl --silent --fail --retry 30 --retry-all-errors --retry-delay 1 "http://$store/minio/health/cluster"
          sed "s|//STORE|//$store|" tests/live/kind/platform.yaml > "$RUNNER_TEMP/platform.yaml"

      - name: Run the suite
        run: |
          for account in BUILDER READER ROUTER; do
            export "SLIPWAY_${account}_AWS_ACCESS_KEY_ID=$AWS_ACCESS_KEY_ID"
            export "SLIPWAY_${account}_AWS_SECRET_ACCESS_KEY=$AWS_SECRET_ACCESS_KEY"
          done
          kind get kubeconfig --name live > "$RUNNER_TEMP/kubeconfig"
          make test-live KUBECONFIG="$RUNNER_TEMP/kubeconfig" PLATFORM="$RUNNER_TEMP/platform.yaml"

      - if: failure()
        run: |
          kubectl get events --all-namespaces --sort-by .lastTimestamp | tail -n 100
          kubectl logs --namespace kserve deployment/kserve-controller-manager --container manager --tail 200
