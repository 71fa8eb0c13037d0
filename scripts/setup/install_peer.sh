#!/usr/bin/env bash
# Prints the path of a llama-bench for `tokscope bench --peer`, after making one if it must.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: install_peer.sh [--llama-cpp PATH] [FOLDER [CMAKE_FLAG...]]

PATH is a llama-bench, or a checkout of llama.cpp. A checkout's llama-bench, llama-perplexity and
llama-tokenize are built in FOLDER for this CPU.

Without PATH, llama-cpp-python runs behind llama-bench's flags. That of $TOKSCOPE_PYTHON or python3
is used as it is. If they have none, or with CMAKE_FLAGs, pip compiles it into FOLDER.
TEXT
}

refuse() {
    echo "error: $*" >&2
    exit 2
}

source=
case ${1:-} in
-h | --help) usage && exit ;;
--llama-cpp)
    [ -n "${2:-}" ] || refuse "--llama-cpp needs a llama-bench, or a checkout of llama.cpp"
    source=$2
    shift 2
    ;;
-*) usage >&2 && exit 2 ;;
esac

if [ -n "$source" ] && [ ! -f "$source/include/llama.h" ]; then
    program=$source
    [ -f "$program" ] || program=$(command -v -- "$source") || true
    if [ ! -f "$program" ] || [ ! -x "$program" ]; then
        refuse "$source is neither a program nor a checkout of llama.cpp, which has include/llama.h"
    fi
    echo "$(cd "$(dirname "$program")" && pwd)/$(basename "$program")"
    exit
fi

folder=${1:-${XDG_CACHE_HOME:-$HOME/.cache}/tokscope-llama-bench}
[ ! -f "$folder/include/llama.h" ] || refuse "$folder is a checkout of llama.cpp; name it with --llama-cpp"
flags=(-DGGML_NATIVE=ON "${@:2}")
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)
CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}
export CMAKE_BUILD_PARALLEL_LEVEL

pip_install() {
    [ -x "$folder/venv/bin/pip" ] || python3 -m venv "$folder/venv"
    "$folder/venv/bin/pip" install --quiet "$@"
} >&2

if [ -n "$source" ]; then
    PATH=$PATH:$folder/venv/bin
    command -v cmake >/dev/null || pip_install cmake
    cmake -S "$source" -B "$folder/checkout-build" -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
        -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF "${flags[@]}" >&2
    cmake --build "$folder/checkout-build" --target llama-bench llama-perplexity llama-tokenize >&2
    echo "$folder/checkout-build/bin/llama-bench"
    exit
fi

python=
if [ $# -le 1 ]; then
    for candidate in "${TOKSCOPE_PYTHON:-python3}" python3; do
        python=$("$candidate" -c 'import llama_cpp, sys; print(sys.executable)' 2>/dev/null) && break
    done
fi
if [ -z "$python" ]; then
    python=$folder/venv/bin/python
    wanted="llama-cpp-python==0.3.38 ${flags[*]}"
    if [ "$(cat "$folder/venv/compiled" 2>/dev/null)" != "$wanted" ]; then
        echo "compiling $wanted, which takes about ten minutes" >&2
        # pip's cache does not know which flags a wheel was compiled with.
        CMAKE_ARGS="-DLLAVA_BUILD=OFF ${flags[*]}" pip_install --force-reinstall --no-cache-dir "${wanted%% *}"
        echo "$wanted" >"$folder/venv/compiled"
    fi
fi
echo "using the llama-cpp-python of $python" >&2
script=$(cd "$(dirname "$0")" && pwd)/llama_bench.py
printf '#!/usr/bin/env bash\nexec %q %q "$@"\n' "$python" "$script" >"$folder/llama-bench-python"
chmod +x "$folder/llama-bench-python"
echo "$folder/llama-bench-python"
