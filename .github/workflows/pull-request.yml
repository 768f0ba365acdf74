# Runs anyone's code, so it gets no GPU runner, no secret and no right to write.
name: Pull request

on:
  pull_request:

permissions: {}

concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true

# Empty for a fork, which gets no variables. The setup action then makes room for the CUDA wheels.
env:
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        session: [lint, tests, stacks]
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: nox -s ${{ matrix.session }}

  standin:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
    # The stand-in needs the CPU build of PyTorch, even in a fork.
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX || 'https://download.pytorch.org/whl/cpu' }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: nox -s standin -- --quick

  workflows:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: mamba-org/setup-micromamba@v3
      - run: nox -s workflows

  site:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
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
      - run: nox -s reader
