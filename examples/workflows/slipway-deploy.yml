# Deploys the submissions and then the channels that a merge changed, posts the verdicts, and destroys what it removed.
# Copy it to .github/workflows/ under this name, and fill in `env`.
name: Slipway deploy

on:
  push:
    branches: [main]
    paths: ["submissions/**", "platform.yaml", "**.jsonl"]
  workflow_dispatch:

permissions: {}

# One run at a time. GitHub drops all but the newest waiting run, so each run starts from the last deployed commit.
concurrency:
  group: slipway-deploy
  cancel-in-progress: false

env:
  SLIPWAY_SOURCE: git+https://github.com/YOUR-ORG/slipway@COMMIT
  SLIPWAY_PLATFORM: platform.yaml
  # The name under which the last deployed commit is stored. Each copy of this workflow needs its own.
  BASELINE: ${{ github.repository }}/slipway-deploy
  ROLE: arn:aws:iam::111122223333:role/slipway-deploy
  CLUSTER: YOUR-EKS-CLUSTER
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

defaults:
  run:
    shell: bash

jobs:
  deploy:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    environment: slipway # the role trusts only this environment
    timeout-minutes: 170
    permissions:
      actions: read
      contents: read
      id-token: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          ref: main # the newest commit, so that rerunning an old run reverts nothing
          fetch-depth: 0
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

      - name: Find what changed since the last good run
        id: changes
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          slipway baseline "$BASELINE" --begin > "$RUNNER_TEMP/commits"
          # After a forced push the clone lacks commits that were deployed. Slipway warns about any that cannot be fetched.
          while read -r commit; do
            git cat-file -e "$commit" || git -c credential.helper='!gh auth git-credential' fetch --quiet origin "$commit" < /dev/null || true
          done < "$RUNNER_TEMP/commits"
          slipway changes submissions --baseline "$BASELINE" --only files > "$RUNNER_TEMP/files"

      - name: Deploy
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          SLIPWAY_API_KEY: ${{ secrets.SLIPWAY_API_KEY }}
        run: xargs -0 -r slipway up --markdown -- < "$RUNNER_TEMP/files" | tee "$RUNNER_TEMP/comment.md" "$GITHUB_STEP_SUMMARY"

      # Comments on each pull request that was merged since the last finished run.
      - name: Comment
        if: ${{ !cancelled() && steps.changes.outcome == 'success' }}
        continue-on-error: true
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          [ -s "$RUNNER_TEMP/comment.md" ] || exit 0
          told=$(gh run list --workflow slipway-deploy.yml --branch main --event push --json headSha,conclusion --jq 'map(select(.conclusion == "success" or .conclusion == "failure"))[0].headSha // empty')
          git rev-list --first-parent --max-count "$([ -n "$told" ] && echo 50 || echo 1)" HEAD ${told:+"^$told"} -- submissions platform.yaml '*.jsonl' |
            xargs -r -I COMMIT gh api 'repos/{owner}/{repo}/commits/COMMIT/pulls' --jq '.[] | select(.merged_at) | .number' |
            sort -u | xargs -r -I NUMBER gh pr comment NUMBER --body-file "$RUNNER_TEMP/comment.md"

      # Runs after the deployments, because a replaced version is destroyed only once its successor is serving.
      - name: Destroy
        if: ${{ !cancelled() && steps.changes.outcome == 'success' }}
        run: slipway prune submissions --baseline "$BASELINE"

      # Runs only if nothing failed, so that the next run retries any failures.
      - name: Move the baseline
        run: slipway baseline "$BASELINE" --finish
