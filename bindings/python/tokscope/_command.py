"""The `tokscope` command, which lives in the extension."""

from __future__ import annotations

import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from . import _native

# The package's own folder replaces the current one on the path, where anything might be.
START = """import sys
sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]
from tokscope._command import main
main()"""
COMMAND = [sys.executable, "-c", START, str(Path(__file__).resolve().parent.parent)]


def main() -> NoReturn:
    if sys.version_info >= (3, 11) and all(map(find_spec, ["torch", "transformers", "gguf"])):
        # It spares the command a second installation of PyTorch.
        os.environ.setdefault("TOKSCOPE_PYTHON", sys.executable)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["tokscope", *sys.argv[1:]], _native.__file__, COMMAND))
