# shellcheck shell=bash
# What the release scripts share. They also run on macOS, whose bash is version 3.2.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
target_dir=${CARGO_TARGET_DIR:-target}
[[ $target_dir == /* ]] || target_dir=$PWD/$target_dir
# Apart from the boards' static binaries, which have the same triples.
# shellcheck disable=SC2034
build_dir=$target_dir/for-release

fail() {
    echo "error: $*" >&2
    exit 2
}

crates_version() {
    cargo pkgid --locked --package tokscope | sed 's/.*[#@]//'
}

# Sets `triple` to this system's on the CPU $1, and puts a cargo that builds for it on PATH.
choose_target() {
    case $(uname -s)/${1:-} in
    Linux/aarch64 | Linux/x86_64) triple=$1-unknown-linux-gnu ;;
    Darwin/aarch64 | Darwin/x86_64) triple=$1-apple-darwin ;;
    *) fail "expected aarch64 or x86_64 as the first argument, on Linux or macOS" ;;
    esac
    PATH=$(scripts/setup/setup_rust.sh "$triple"):$PATH
}

# Puts maturin on PATH and, on Linux, zig, which links against an old glibc for either CPU.
install_tools() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/tokscope-release
    [ -x "$folder/bin/pip" ] || python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check -r scripts/release/requirements.txt
    PATH=$folder/bin:$PATH
}
