#!/usr/bin/env bash
# Installs what `cargo build-pi` needs, and prints the folder of the cargo to use for it.
# With --emulator, also what the ARM tests need.
set -euo pipefail

declare -A packages=([aarch64-linux-gnu-gcc]="gcc-aarch64-linux-gnu libc6-dev-arm64-cross")
[ "$(uname -m)" = aarch64 ] && packages=([aarch64-linux-gnu-gcc]=gcc)
if [ "${1:-}" = --emulator ]; then
    packages+=([qemu-aarch64]=qemu-user [ssh]=openssh-client [/usr/sbin/sshd]=openssh-server)
fi
missing=()
for program in "${!packages[@]}"; do
    command -v "$program" >/dev/null || read -ra missing <<<"${missing[*]} ${packages[$program]}"
done
if [ ${#missing[@]} -gt 0 ]; then
    if ! command -v apt-get >/dev/null; then
        echo "install your system's equivalents of these Debian packages: ${missing[*]}" >&2
        exit 2
    fi
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
fi

exec "$(dirname "$0")/setup_rust.sh" aarch64-unknown-linux-gnu
