name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # torch's CUDA build would fill a hosted runner's disk.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/install-dev
      - run: scripts/lint

  cpu:
    needs: lint
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.16.0", "2.11.0"]
    env:
      TORCH_VERSION: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # SGLang's, and then Relax's.
          python-version: |
            3.11
            3.14
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/install-dev
      - run: scripts/run-tests

  gpu:
    needs: lint
    # The repository variable GPU_RUNNER holds the label of a runner with a GPU. A fork's code never runs on it.
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    env:
      PIP_EXTRA_INDEX_URL: ""
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: scripts/install-dev
      - name: Require a GPU, so that its tests are not skipped
        run: .venv/bin/python -c "import torch; assert torch.cuda.is_available()"
      # One process, since a run sizes its batches and its cache by the GPU's free memory.
      - run: scripts/run-tests -n 0
