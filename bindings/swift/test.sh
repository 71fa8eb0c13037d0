#!/usr/bin/env bash
# Runs the Swift tests with the `swift` on PATH. Arguments go to `swift test`.
#   TOKSCOPE_LIBRARIES   a folder that has libtokscope; without it, cargo makes a development build
#   TOKSCOPE_TEST_MODEL  a real chat model, for one more test
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

refuse() {
    echo "error: $*" >&2
    exit 2
}

command -v swift >/dev/null || refuse "found no swift on PATH; install Swift 6, or use scripts/setup/with_swift.sh"
libraries=${TOKSCOPE_LIBRARIES:-}
if [ -z "$libraries" ]; then
    cd "$root"
    cargo build --locked --package tokscope-c
    libraries=${CARGO_TARGET_DIR:-target}/debug
fi
[ -f "$libraries/libtokscope.so" ] || [ -f "$libraries/libtokscope.dylib" ] ||
    refuse "$libraries has no libtokscope.so or libtokscope.dylib; run cargo build --package tokscope-c"
libraries=$(cd "$libraries" && pwd)

swift test --package-path "$root/bindings/swift" -Xswiftc -warnings-as-errors \
    -Xlinker "-L$libraries" -Xlinker -rpath -Xlinker "$libraries" "$@"
