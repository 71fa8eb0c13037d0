#!/usr/bin/env bash
# Usage: check_tag.sh TAG
# Fails unless the tag names the version of every crate and of the npm package.
set -euo pipefail
# shellcheck source=scripts/release/common.sh
source "$(dirname "$0")/common.sh"
[ $# = 1 ] || fail "usage: $0 TAG"

packages=$(cargo tree --locked --workspace --depth 0 --prefix none | cut -d ' ' -f 1,2)
packages+=$'\n'$(node --print '"bindings/node/package.json v" + require("./bindings/node/package.json").version')
while read -r name tag; do
    [ -z "$name" ] || [ "$tag" = "$1" ] || fail "found the tag $1, but $name is $tag"
done <<<"$packages"
