name: Tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: rustup update stable
      - name: cargo test, the linters, PyTorch, a real model, the server's clients, the ARM kernels, and types on macOS and Windows
        run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"

  swift:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup update stable
      - name: The C library, and the Swift package's tests
        run: bindings/swift/test.sh
        env:
          TOKSCOPE_TEST_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
