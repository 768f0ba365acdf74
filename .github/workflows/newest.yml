# Fails when a new release of JAX, optax or PyTorch makes a claim or a test false.
name: Newest releases

on:
  schedule:
    - cron: "43 5 * * 1"
  workflow_dispatch:

permissions: {}

jobs:
  newest:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          python-version: "3.12"
      - run: nox -s newest -- --record "$RUNNER_TEMP/record"
      # The real stacks run last, and may fail after the site has saved its record.
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: record
          path: ${{ runner.temp }}/record
