"""Installs each package outside the checkout, and compares it with the command on a real model."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from scripts.common import ROOT, build
from scripts.packages import archives, python, rust
from scripts.packages.place import Place, Skipped, require

STEPS: dict[str, Callable[[Place], None]] = {
    "wheel": python.wheel,
    "oldest-python": python.oldest_wheel,
    "arm-wheel": python.arm_wheel,
    "pip-git": python.pip_git,
    "sdist": python.sdist,
    "cargo-git": rust.cargo_git,
    "crates": rust.crates,
    "binary": archives.binary,
    "c": archives.c_library,
    "npm": archives.npm,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STEPS, action="append", help="it may not be skipped")
    parser.add_argument("--files", type=Path, help="take a release's files from this folder")
    arguments = parser.parse_args()
    tokscope, files = build(), arguments.files and arguments.files.resolve()
    for name in arguments.only or STEPS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary).resolve()
            require(not folder.is_relative_to(ROOT), "set TMPDIR to a folder outside the checkout")
            try:
                STEPS[name](Place(folder, tokscope, files))
            except Skipped as reason:
                require(not arguments.only, f"cannot run {name}: {reason}")
                print(f"SKIPPED the package check {name}: {reason}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
