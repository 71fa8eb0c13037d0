#!/usr/bin/env bash
# Type-checks and lints the workspace for macOS and Windows. Nothing is linked or run.
# Arguments go to cargo clippy.
set -euo pipefail
cd "$(dirname "$0")/../.."
targets=(aarch64-apple-darwin x86_64-pc-windows-msvc)
PATH=$(scripts/setup/setup_rust.sh "${targets[@]}"):$PATH

# TLS's C code needs each system's SDK, but a type check needs only its Rust declarations. These
# settings take the place of the build script, which cargo finds by the name of its library.
version=$(cargo pkgid --locked aws-lc-sys)
version=${version##*@}
options=()
for target in "${targets[@]}"; do
    script=target.$target.aws_lc_${version//./_}
    options+=(--target "$target" --config "$script.include=''")
    options+=(--config "$script.rustc-cfg=['universal', 'aws_lc_has_native_private_seed']")
done

# An abi3 module needs no interpreter of the other system.
export PYO3_NO_PYTHON=1
cargo clippy --locked --workspace "${options[@]}" "$@" -- -D warnings
