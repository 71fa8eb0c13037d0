#!/usr/bin/env bash
# Installs Rust's standard library for each target, and prints the folder of a cargo that has them all.
set -euo pipefail
if [ $# = 0 ]; then
    echo "usage: $0 TARGET..." >&2
    exit 2
fi
targets=("$@")

has_targets() {
    local sysroot target
    sysroot=$("$1" --print sysroot 2>/dev/null) || return
    for target in "${targets[@]}"; do
        [ -d "$sysroot/lib/rustlib/$target" ] || return
    done
}

add_with_rustup() {
    local command=(rustup target add "${targets[@]}")
    # It may hang where its server cannot be reached. macOS has no timeout.
    if command -v timeout >/dev/null; then command=(timeout 120 "${command[@]}"); fi
    "${command[@]}" >&2
}

spare=${XDG_CACHE_HOME:-$HOME/.cache}/tokscope-pi-rust
if has_targets rustc || { ! has_targets "$spare/bin/rustc" && add_with_rustup; }; then
    dirname "$(command -v cargo)"
    exit
fi
if ! has_targets "$spare/bin/rustc"; then
    if ! command -v micromamba >/dev/null; then
        echo "rustup cannot add $*; install micromamba, and this script takes Rust from conda-forge" >&2
        exit 2
    fi
    packages=(rust=1.94.0)
    for target in "$(uname -m)-unknown-linux-gnu" "$@"; do
        packages+=("rust-std-$target=1.94.0")
    done
    # An earlier call's targets stay.
    if [ -d "$spare/conda-meta" ]; then action=install; else action=create; fi
    micromamba "$action" -y -q -p "$spare" -c conda-forge --no-deps "${packages[@]}" >&2
fi
echo "rustup cannot add $*, so run cargo with PATH=$spare/bin:\$PATH" >&2
echo "$spare/bin"
