name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  # Real hardware, with the package installed as users install it.
  systems:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, machine: x86_64 }
          - { os: ubuntu-24.04-arm, machine: aarch64 }
          - { os: macos-latest, machine: arm64 }
          - { os: windows-latest, machine: AMD64 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install .
      - run: exactgrad verify --backend all
      - name: Write the goldens here, and compare the bytes
        run: python .ci/platforms/guest.py written --claims machine=${{ matrix.machine }}
      - run: exactgrad prove --out written/certificate.json
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: written-on-${{ matrix.os }}
          path: written

  # Lint, tests, packaging and the emulated platforms. Debian's mirrors have every architecture.
  everything:
    runs-on: ubuntu-latest
    container: node:20-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/run
