"""The peers that install_peer.sh writes run this path, from any folder."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    runpy.run_module("scripts.peers.llama_cpp_python", run_name="__main__")
