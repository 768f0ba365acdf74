name: Set up
description: Python and nox
inputs:
  python-version:
    description: The version that nox and its environments use
    default: "3.11"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
    - run: python -m pip install nox
      shell: bash
