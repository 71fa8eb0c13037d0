"""For engines that read no GGUF: an export of the original checkpoint, made once."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts.peers.adapter import fail


def add_flags(parser: argparse.ArgumentParser, formats: list[str]) -> None:
    parser.add_argument(
        "--checkpoint", type=Path, required=True, help="the folder that the model was made from"
    )
    parser.add_argument(
        "--exports", type=Path, required=True, help="where that checkpoint's exports are kept"
    )
    parser.add_argument(
        "--bits", type=float, default=16, help="the model's bits per weight (default: 16)"
    )
    parser.add_argument("--format", choices=formats, help="(default: the nearest to those bits)")
    parser.add_argument("--export-only", action="store_true", help="time nothing")


def nearest_format(arguments: argparse.Namespace, bits: dict[str, float]) -> str:
    """`bits` has each format's bits per weight, scales included."""
    return arguments.format or min(bits, key=lambda name: abs(bits[name] - arguments.bits))


def config_of(checkpoint: Path) -> Any:
    try:
        return json.loads((checkpoint / "config.json").read_text())
    except (OSError, ValueError) as cause:
        fail(f"{checkpoint}: expected a folder with config.json and safetensors: {cause}")


def cached(arguments: argparse.Namespace, name: str, export: Callable[[Path], None]) -> Path:
    """The export's folder, which exists only once it is whole."""
    folder: Path = arguments.exports / name
    if folder.is_dir():
        return folder
    config_of(arguments.checkpoint)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as scratch:
        made = Path(scratch, name)
        export(made)
        # Another sweep may have been quicker.
        if not folder.is_dir():
            made.rename(folder)
    return folder
