#!/usr/bin/env bash
# Writes the Python package's source archive to target/wheels.
set -euo pipefail
# shellcheck source=scripts/release/common.sh
source "$(dirname "$0")/common.sh"
install_tools
maturin sdist --out "$target_dir/wheels"
