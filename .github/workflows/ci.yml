name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
  schedule:
    - cron: "0 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.command }} (${{ matrix.runner }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: ubuntu-24.04, command: .ci/run, micromamba: true}
          - {runner: ubuntu-24.04, command: .ci/full alerts}
          - {runner: ubuntu-24.04, command: .ci/full demo}
          - {runner: ubuntu-24.04, command: .ci/full compat}
          - {runner: ubuntu-24.04, command: .ci/full chart, micromamba: true}
          - {runner: ubuntu-24.04, command: .ci/full install}
          - {runner: ubuntu-24.04, command: .ci/full release, micromamba: true}
          - {runner: ubuntu-24.04, command: .ci/full guest}
          - {runner: ubuntu-24.04-arm, command: make test demo}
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
      - if: matrix.micromamba
        uses: mamba-org/setup-micromamba@v2
      - run: sudo env "PATH=$PATH" ${{ matrix.command }}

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
