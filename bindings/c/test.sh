#!/usr/bin/env bash
# Tests the C library from C, under valgrind. It needs the development build, which
# `cargo build --workspace --lib` makes.
set -euo pipefail
cd "$(dirname "$0")/../.."

libraries=${CARGO_TARGET_DIR:-$PWD/target}/debug
if [ ! -f "$libraries/libtokscope.so" ]; then
    echo "error: $libraries has no libtokscope.so; run cargo build --workspace --lib" >&2
    exit 2
fi
libraries=$(cd "$libraries" && pwd)
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

fail() {
    echo "error: $*" >&2
    exit 1
}

strict=(-Wall -Wextra -Werror -pedantic -g -I bindings/c/include)
shared=(-L "$libraries" -ltokscope "-Wl,-rpath,$libraries")
cc -std=c99 "${strict[@]}" bindings/c/tests/*.c -o "$out/tests" "${shared[@]}" -pthread -lm

# Blocks that are only possibly lost belong to threads that are still ending. Optimised Rust
# may branch on an enum's unused bytes, which valgrind takes for a use of undefined values.
leak_check=(valgrind --quiet --fair-sched=yes --undef-value-errors=no --leak-check=full --error-exitcode=99
    "--show-leak-kinds=definite,indirect" "--errors-for-leak-kinds=definite,indirect")
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# The planted panics print their messages, which are noise unless something fails.
RUST_BACKTRACE=0 "${leak_check[@]}" "$out/tests" "$version" 2>"$out/log" || fail "$(<"$out/log")"

status=0
"${leak_check[@]}" "$out/tests" --leak 2>"$out/leak" || status=$?
if [ "$status" != 99 ] || ! grep -q tokscope_request_new "$out/leak"; then
    fail "valgrind missed a request that was never freed"
fi

# The page's example, as C++ with the shared library and as C with the static one.
awk '/^```$/ { file = "" } file { print >file } /^```c$/ { file = out "/page" ++count ".c" }' out="$out" docs/c.md
cmp "$out/page1.c" bindings/c/examples/chat.c || fail "docs/c.md does not show examples/chat.c"
[[ $(<bindings/c/tests/hooks.c) == *"$(<"$out/page2.c")"* ]] || fail "tests/hooks.c lacks the hook of docs/c.md"
c++ -std=c++11 "${strict[@]}" -x c++ bindings/c/examples/chat.c -o "$out/shared" "${shared[@]}"
cc -std=c99 "${strict[@]}" bindings/c/examples/chat.c -o "$out/static" "$libraries/libtokscope.a" -lm -pthread -ldl
answer=$("$out/shared" fixtures/builtin/model.gguf "Once upon")
[[ $answer == *[a-z]* ]] || fail "the example gave no answer"
[ "$answer" = "$("$out/static" fixtures/builtin/model.gguf "Once upon")" ] || fail "the two libraries differ"
echo "the leak check and the example passed"
