#!/usr/bin/env bash
# Usage: publish.sh FOLDER [TAG]
# Adds SHA256SUMS to a folder that has all of a release's files. With a tag, gh publishes them.
set -euo pipefail
folder=$(cd "${1:?expected the folder of the files}" && pwd)
# shellcheck source=scripts/release/common.sh
source "$(dirname "$0")/common.sh"
version=$(crates_version)

expect() {
    compgen -G "$folder/$1" >/dev/null || fail "$folder has no $1"
}
expect "tokscope-[0-9]*.tar.gz"
for triple in {aarch64,x86_64}-{unknown-linux-gnu,apple-darwin}; do
    expect "tokscope-v$version-$triple.tar.gz"
    expect "libtokscope-v$version-$triple.tar.gz"
    expect "tokscope-node-v$version-$triple.tgz"
done
for platform in manylinux2014_{aarch64,x86_64} 'macosx_*_'{arm64,x86_64}; do
    expect "tokscope-*-abi3-*$platform*.whl"
done
(cd "$folder" && sha256sum -- tokscope-* libtokscope-* >SHA256SUMS)

[ $# = 2 ] || exit 0
options=(--verify-tag --title "tokscope $version" --generate-notes)
if [[ $version == *-* ]]; then options+=(--prerelease); fi
gh release create "$2" "${options[@]}" "$folder"/*
