name: GPU

# No trigger for pull requests: a fork's code must never run on our own machines.
on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make build
      - run: make test-gpu RUNTIME=docker ARGS=--wide
      - name: Show the report
        if: ${{ !cancelled() }}
        run: sed 's/^/    /' build/gpu-report.txt >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the report and the records
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: gpu-records
          # pytest links each test's newest folder as "current".
          path: |
            build/gpu-report.txt
            build/gpu-records
            !build/gpu-records/**/*current
          retention-days: 30
