# Deactivates and destroys the submissions that have expired under the platform file's `lifetimes`.
# Copy it to .github/workflows/, and fill in `env` as in the deploy workflow.
name: Slipway expire

on:
  schedule:
    - cron: "17 * * * *"
  workflow_dispatch:

permissions: {}

# Sharing the deploy workflow's group could push a waiting deployment out of the queue.
concurrency:
  group: slipway-expire
  cancel-in-progress: false

env:
  SLIPWAY_SOURCE: git+https://github.com/YOUR-ORG/slipway@COMMIT
  SLIPWAY_PLATFORM: platform.yaml
  ROLE: arn:aws:iam::111122223333:role/slipway-deploy
  CLUSTER: YOUR-EKS-CLUSTER
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

defaults:
  run:
    shell: bash

jobs:
  expire:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    environment: slipway # the role trusts only this environment
    timeout-minutes: 170
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v5
        with:
          ref: main
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      # Pins Pulumi, because the preinstalled version changes with the runner's image.
      - uses: pulumi/actions@v6
        with:
          pulumi-version: 3.259.0

      - name: Install Slipway
        run: |
          python -I -m venv "$RUNNER_TEMP/slipway"
          "$RUNNER_TEMP/slipway/bin/pip" install --quiet "$SLIPWAY_SOURCE"
          echo "$RUNNER_TEMP/slipway/bin" >> "$GITHUB_PATH"

      - uses: aws-actions/configure-aws-credentials@v6
        with:
          role-to-assume: ${{ env.ROLE }}
          aws-region: ${{ env.AWS_REGION }}
          role-duration-seconds: 10800 # the role's maximum session duration must allow this

      - name: Reach the cluster
        run: aws eks update-kubeconfig --name "$CLUSTER"

      - name: Expire
        run: slipway expire --yes | tee "$GITHUB_STEP_SUMMARY"
