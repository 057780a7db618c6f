name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # tests/released runs the released commit

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt

      # A runner has a Pulumi of its own, which changes with its image.
      - uses: pulumi/actions@v6
        with:
          pulumi-version: 3.125.0

      # MinIO and the other fetched programs, and the test models.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/slipway/tools
            ~/.cache/huggingface/hub
          key: tools-${{ runner.os }}-${{ hashFiles('constraints.txt', 'targets/tools.py') }}

      - run: .ci/run

      - run: make test-slow
