"""The peers that version 0.1.0's install_peer.sh wrote run this path."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parent / "setup/llama_bench.py"), run_name="__main__")
