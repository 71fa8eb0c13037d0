#!/usr/bin/env bash
# Usage: build_wheel.sh aarch64|x86_64 [MATURIN_FLAG...]
# Writes this system's abi3 wheel for that CPU to target/wheels. On Linux it is manylinux2014.
set -euo pipefail
# shellcheck source=scripts/release/common.sh
source "$(dirname "$0")/common.sh"
choose_target "${1:-}"
shift
install_tools

options=(--release --locked --strip --target "$triple" --target-dir "$build_dir" --out "$target_dir/wheels")
if [[ $triple == *-linux-* ]]; then
    options+=(--zig --compatibility manylinux2014 --auditwheel check)
fi
maturin build "${options[@]}" "$@"
