# Comments on a pull request with what merging it would do. Copy it to .github/workflows/, and fill in `env`.
#
# A pull request from a fork gets no secrets and no role. It is checked as far as that allows, and the result is in the
# run's summary. Keep `pull_request`: `pull_request_target` would hand this repository's secrets to forks.
name: Slipway preview

on:
  pull_request:
    paths: ["submissions/**", "platform.yaml", "**.jsonl"]

permissions: {}

concurrency:
  group: slipway-preview-${{ github.event.pull_request.number }}
  cancel-in-progress: true

env:
  SLIPWAY_SOURCE: git+https://github.com/YOUR-ORG/slipway@COMMIT
  SLIPWAY_PLATFORM: platform.yaml
  ROLE: arn:aws:iam::111122223333:role/slipway-preview # read-only
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

defaults:
  run:
    shell: bash

jobs:
  preview:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      id-token: write
      pull-requests: write
    env:
      TRUSTED: ${{ github.event.pull_request.head.repo.full_name == github.repository && github.actor != 'dependabot[bot]' }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # the trial merge, and the base branch as its first parent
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

      - if: env.TRUSTED == 'true'
        uses: aws-actions/configure-aws-credentials@v6
        with:
          role-to-assume: ${{ env.ROLE }}
          aws-region: ${{ env.AWS_REGION }}

      - name: Preview
        id: preview
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          SLIPWAY_API_KEY: ${{ secrets.SLIPWAY_API_KEY }}
        run: slipway preview submissions --since HEAD^1 --markdown | tee "$RUNNER_TEMP/comment.md" >> "$GITHUB_STEP_SUMMARY"

      - name: Comment
        if: ${{ !cancelled() && env.TRUSTED == 'true' && steps.preview.outcome != 'skipped' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          [ -s "$RUNNER_TEMP/comment.md" ] || echo "The Slipway preview failed. Its log says why." > "$RUNNER_TEMP/comment.md"
          gh pr comment "$NUMBER" --body-file "$RUNNER_TEMP/comment.md" --edit-last --create-if-none
