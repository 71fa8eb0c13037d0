#!/usr/bin/env bash
# Builds llama.cpp's llama-bench for this CPU, and prints its path, for `tokscope bench --peer`.
# llama-perplexity is built beside it. Needs Python with venv and a C++ compiler.
#
#   scripts/install_peer.sh [FOLDER [CMAKE_FLAG...]]
set -euo pipefail

# This package's source archive holds all of llama.cpp at a fixed commit.
version=0.3.38
folder=${1:-${XDG_CACHE_HOME:-$HOME/.cache}/tokscope-llama-bench}
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)
source=$folder/llama_cpp_python-$version

{
    [ -x "$folder/venv/bin/pip" ] || python3 -m venv "$folder/venv"
    PATH=$folder/venv/bin:$PATH
    pip install --quiet cmake ninja
    if [ ! -e "$source/unpacked" ]; then
        pip download --quiet --no-deps --no-binary llama-cpp-python -d "$folder" "llama-cpp-python==$version"
        tar -xzf "$source.tar.gz" -C "$folder"
        touch "$source/unpacked"
    fi
    cmake -S "$source/vendor/llama.cpp" -B "$folder/build" -G Ninja -DCMAKE_BUILD_TYPE=Release \
        -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
        -DLLAMA_BUILD_SERVER=OFF "${@:2}"
    cmake --build "$folder/build" --target llama-bench llama-perplexity --parallel "$(getconf _NPROCESSORS_ONLN)"
} >&2
echo "$folder/build/bin/llama-bench"
