# Runs anyone's code, so it gets no GPU runner, no secret and no right to write.
name: Pull request

on:
  pull_request:

permissions: {}

concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        session: [lint, tests, stacks, workflows]
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: nox -s ${{ matrix.session }}

  site:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: nox -s docs
      - uses: actions/upload-artifact@v7
        with:
          name: site
          path: docs/_build/html
      - name: Make room for two more copies of PyTorch
        run: rm -rf .nox
      - run: nox -s reader
