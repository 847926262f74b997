name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  all-checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # The last is the default. .ci/run finds the other for the lock's newer fork.
          python-version: |
            3.13
            3.11
      - run: .ci/run
        env:
          UV_PYTHON: "3.11"

  smoke:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes libegl1 libopengl0
      - run: pip install uv
      # EnvPool has XLA on Linux only.
      - run: uv run --locked pytest -m smoke ${{ runner.os != 'Linux' && '-k "not xla"' || '' }}
