name: Kernel speed

on:
  pull_request:
    paths: ["engine/**", "Cargo.*", "gate.toml"]

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      TOKSCOPE_CACHE: ${{ github.workspace }}/target/tokscope-cache
    steps:
      # The checkout is the pull request merged into its target, which is the first parent.
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - run: rustup update stable
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: gate-${{ runner.os }}-${{ hashFiles('Cargo.lock') }}
          restore-keys: gate-${{ runner.os }}-
      - name: Compare with the target branch
        run: |
          status=0
          cargo run --release --locked -- gate --base HEAD^1 -o gate-report || status=$?
          if [ -f gate-report/report.md ]; then
            cat gate-report/report.md >>"$GITHUB_STEP_SUMMARY"
          fi
          if [ "$status" = 3 ]; then
            echo "::warning::The runner was too noisy to judge every kernel."
          else
            exit "$status"
          fi
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate-report
          path: gate-report
