# The only workflow that uses the GPU runner. Never give it a trigger that a pull request can fire.
name: Publish

on:
  push:
    branches: [main]
  workflow_call:
  workflow_dispatch:

permissions: {}

concurrency:
  group: publish

jobs:
  gpu:
    if: github.ref == 'refs/heads/main' && vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/addresses
        with:
          site-url: ${{ vars.SITE_URL }}
      - run: nox -s docs -- --device gpu --record "$RUNNER_TEMP/record"
      - uses: actions/upload-artifact@v7
        with:
          name: record
          path: ${{ runner.temp }}/record
      # Also after a failed build, so that one run shows every fault.
      - if: ${{ !cancelled() }}
        run: nox -s tests -- --device gpu
      - uses: actions/upload-pages-artifact@v5
        with:
          path: docs/_build/html

  cpu:
    if: github.ref == 'refs/heads/main' && vars.GPU_RUNNER == ''
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    permissions:
      contents: read
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: ./.github/actions/addresses
        with:
          site-url: ${{ vars.SITE_URL }}
      - run: nox -s pinned
      - uses: actions/upload-pages-artifact@v5
        with:
          path: docs/_build/html

  deploy:
    needs: [gpu, cpu]
    # One of the two is always skipped. A failed GPU build is not replaced by a CPU one.
    if: ${{ !cancelled() && contains(needs.*.result, 'success') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
