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
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/install -e ".[dev]" && scripts/install-tools
      - run: scripts/lint

  cpu:
    needs: lint
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "2.13.0" }
          - { python: "3.12", torch: "2.11.0" }
    env:
      TORCH_VERSION: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/install -e ".[dev]" && scripts/install-tools
      - run: scripts/install-sglang
        if: matrix.python == '3.11'
      - run: scripts/run-tests

  gpu:
    needs: lint
    # The repository variable GPU_RUNNER holds the label of a runner with a GPU. A fork's code never runs on it.
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    env:
      PIP_EXTRA_INDEX_URL: ""
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/install -e ".[dev]"
      - name: Require a GPU, so that its tests are not skipped
        run: .venv/bin/python -c "import torch; assert torch.cuda.is_available()"
      # One process, since a run sizes its batches and its cache by the GPU's free memory.
      - run: scripts/run-tests -n 0
