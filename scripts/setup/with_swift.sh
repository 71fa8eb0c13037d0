#!/usr/bin/env bash
# Runs a command with Debian 13's Swift, on a Linux that has none of its own.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: with_swift.sh COMMAND [ARGUMENT...]

Runs COMMAND in a Debian 13 root that has swiftlang, and makes that root first if it must. It needs
root's rights and debootstrap. COMMAND starts in the current folder, and sees only that, this
checkout, and what TOKSCOPE_LIBRARIES, TOKSCOPE_CACHE and TOKSCOPE_TEST_MODEL name.

  TOKSCOPE_SWIFT_ROOT  Where the root is kept [default: ~/.cache/tokscope-swift]
  DEBIAN_MIRROR        Where its packages come from [default: debootstrap's]
TEXT
}

refuse() {
    echo "error: $*" >&2
    exit 2
}

case ${1:-} in
-h | --help) usage && exit ;;
"" | -*) usage >&2 && exit 2 ;;
esac
[ "$(id -u)" = 0 ] || refuse "a chroot needs root's rights; use sudo, or install Swift 6"
root=${TOKSCOPE_SWIFT_ROOT:-${XDG_CACHE_HOME:-$HOME/.cache}/tokscope-swift}

# In a namespace of its own, no mount outlives the command.
if [ -z "${WITH_SWIFT_UNSHARED:-}" ]; then
    WITH_SWIFT_UNSHARED=1 exec unshare --mount "$BASH" "$0" "$@"
fi

if [ ! -x "$root/usr/bin/apt-get" ] || [ -d "$root/debootstrap" ]; then
    command -v debootstrap >/dev/null || refuse "found no debootstrap on PATH; install it"
    debootstrap --variant=minbase trixie "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
fi

checkout=$(cd "$(dirname "$0")/../.." && pwd)
for path in /proc /dev "$PWD" "$checkout" "${TOKSCOPE_LIBRARIES:-}" "${TOKSCOPE_CACHE:-}" "${TOKSCOPE_TEST_MODEL:-}"; do
    # A relative path lies in the current folder, and a hub id is no path.
    [[ $path == /?* && -e $path ]] || continue
    if [ -d "$path" ]; then
        mkdir -p "$root$path"
    elif [ ! -e "$root$path" ]; then
        mkdir -p "$(dirname "$root$path")" && touch "$root$path"
    fi
    mount --rbind "$path" "$root$path"
done

inside() {
    chroot "$root" /usr/bin/env --chdir="$PWD" --unset=TMPDIR PATH=/usr/sbin:/usr/bin "$@"
}

if ! inside swift --version >/dev/null 2>&1; then
    inside DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        swiftlang swiftlang-dev libc6-dev libstdc++-14-dev git pkg-config
fi
inside "$@"
