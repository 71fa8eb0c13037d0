#!/usr/bin/env bash
# Usage: smoke_test.sh FOLDER
# Installs the files in that folder that are for this machine, and runs a real model with each.
set -euo pipefail
folder=$(cd "${1:?expected the folder of the files}" && pwd)
# shellcheck source=scripts/release/common.sh
source "$(dirname "$0")/common.sh"
choose_target "$(uname -m | sed s/arm64/aarch64/)"

# The others must agree with the released command, which `verify` holds against PyTorch's trace.
unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
tar -xzf "$folder/tokscope-v$(crates_version)-$triple.tar.gz" -C "$unpacked"
TOKSCOPE=$unpacked/tokscope python3 -m scripts.checks.check_packages --files "$folder" \
    --only binary --only wheel --only c --only npm
