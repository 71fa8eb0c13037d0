#!/usr/bin/env bash
# Installs another engine's wheels, and prints the path of its adapter for `tokscope bench --peer`.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: install_adapter.sh mistral.rs|onnxruntime|openvino [FOLDER]

FOLDER gets a Python environment, which the engines share. It needs Python 3.11 or later.
TEXT
}

case ${1:-} in
-h | --help) usage && exit ;;
mistral.rs) module=mistral_rs ;;
onnxruntime) module=onnx_runtime ;;
openvino) module=open_vino ;;
*) usage >&2 && exit 2 ;;
esac

root=$(cd "$(dirname "$0")/../.." && pwd)
folder=${2:-${XDG_CACHE_HOME:-$HOME/.cache}/tokscope-adapters}
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)
[ -x "$folder/bin/pip" ] || python3 -m venv "$folder" >&2
"$folder/bin/pip" install --quiet -r "$root/scripts/peers/requirements/$module.txt" >&2

adapter=$folder/bench-$1
# -P keeps another `scripts` in the working folder from being imported instead.
printf '#!/usr/bin/env bash\nPYTHONPATH=%q exec %q -P -m scripts.peers.%s "$@"\n' \
    "$root" "$folder/bin/python" "$module" >"$adapter.partial"
chmod +x "$adapter.partial"
mv "$adapter.partial" "$adapter"
echo "$adapter"
