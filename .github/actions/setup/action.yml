name: Set up
description: Python, nox, and room for PyTorch
inputs:
  python-version:
    description: The version that nox and its environments use on GitHub's own runners
    default: "3.11"
runs:
  using: composite
  steps:
    # GitHub promises 14 GB. Without a CPU index, each environment gets PyTorch with CUDA.
    - name: Make room for the CUDA wheels
      if: runner.environment == 'github-hosted' && !env.PIP_EXTRA_INDEX_URL
      run: |
        sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
        df -h .
      shell: bash
    # Its builds of Python are made for GitHub's images, so a runner of our own brings its own.
    - uses: actions/setup-python@v6
      if: runner.environment == 'github-hosted'
      with:
        python-version: ${{ inputs.python-version }}
    - name: Install nox
      run: |
        python3 -c 'import sys; sys.exit("python3 must be 3.11 or later" if sys.version_info < (3, 11) else 0)'
        python3 -m venv "$RUNNER_TEMP/nox"
        "$RUNNER_TEMP/nox/bin/pip" install nox
        echo "$RUNNER_TEMP/nox/bin" >> "$GITHUB_PATH"
      shell: bash
