name: Release

# Started by hand, it builds and checks everything, and publishes nothing.
on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: release-${{ github.ref }}

jobs:
  source:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup update stable
      - run: scripts/release/check_tag.sh "$GITHUB_REF_NAME"
        if: github.ref_type == 'tag'
      - run: scripts/release/build_sdist.sh
      - run: python3 -m scripts.checks.check_packages --files target/wheels --only sdist
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: target/wheels/*
          if-no-files-found: error

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, cpu: x86_64 }
          - { runner: ubuntu-24.04-arm, cpu: aarch64 }
          - { runner: macos-15-intel, cpu: x86_64 }
          - { runner: macos-15, cpu: aarch64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: rustup update stable
      - run: scripts/release/build_archives.sh ${{ matrix.cpu }}
      - run: scripts/release/build_wheel.sh ${{ matrix.cpu }} && cp target/wheels/*.whl target/dist
      - run: scripts/release/smoke_test.sh target/dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/dist/*
          if-no-files-found: error

  publish:
    needs: [source, build]
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: target/dist
          merge-multiple: true
      - run: scripts/release/publish.sh target/dist "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
