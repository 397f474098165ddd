name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_NO_CACHE_DIR: "1" # a second copy of torch's CUDA wheels could fill the runner's disk

jobs:
  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs, test, test-slow, test-integrations]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}

  quick:
    name: Quick tests on ${{ matrix.os }} with ${{ matrix.constraints }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10", constraints: .ci/lowest.txt }
          - { os: macos-latest, python: "3.11", constraints: constraints.txt }
          - { os: windows-latest, python: "3.11", constraints: constraints.txt }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --constraint ${{ matrix.constraints }} --editable ".[test,plot,dask]"
      - run: python -m pytest --numprocesses=2 --dist=loadfile -m "not slow"
