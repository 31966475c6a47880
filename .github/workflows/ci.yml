name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "0 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.targets }} (${{ matrix.runner }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: ubuntu-24.04, targets: lint}
          - {runner: ubuntu-24.04, targets: test demo}
          - {runner: ubuntu-24.04-arm, targets: test demo}
          - {runner: ubuntu-24.04, targets: test-released test-alerts}
          - {runner: ubuntu-24.04, targets: compat-packages test-compat conformance}
          - {runner: ubuntu-24.04, targets: compat-packages test-kubernetes TESTFLAGS=-short}
          - {runner: ubuntu-24.04, targets: install-test-packages test-install}
          - {runner: ubuntu-24.04, targets: vm-packages test-vm-short}
    steps:
      - uses: actions/checkout@v5
        with:
          # test-released builds an earlier commit.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          # The tools ask for a later patch release of Go than the product does.
          go-version-file: tools/containerd/go.mod
          cache: false
      - if: contains(matrix.targets, 'kubernetes')
        uses: mamba-org/setup-micromamba@v2
      - run: sudo env "PATH=$PATH" make ${{ matrix.targets }}

  test-vm:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        kernel: [bookworm, bullseye]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version-file: tools/containerd/go.mod
          cache: false
      - run: sudo env "PATH=$PATH" make vm-packages test-vm VM_KERNEL=${{ matrix.kernel }}

  dist:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          # The version comes from the tags.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version-file: tools/containerd/go.mod
          cache: false
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error
