"""Runs llama-perplexity, and builds the program that dumps llama.cpp's activations."""

import re
import subprocess
from pathlib import Path

from scripts.common import ROOT, run


def llama_perplexity(program: Path, model: Path, text: Path, *options: object) -> str:
    command = [program, "-m", model, "-f", text, "--no-escape", *options]
    log = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return log.stdout + log.stderr


def figure(log: str, name: str) -> tuple[float, float]:
    """A value in llama-perplexity's log, and its uncertainty."""
    value, error = re.findall(rf"{name}\s*[:=]\s*(-?[\d.]+)\s*(?:±|\+/-)\s*([\d.]+)", log)[-1]
    return float(value), float(error)


def build_adapter(prefix: Path, folder: Path) -> Path:
    adapter, libraries = folder / "llama_dump", prefix / "lib"
    flags = [f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    source = ROOT / "adapters/llama_dump.c"
    # Newer versions deprecate the only batch interface that older ones have.
    flags += ["-Wall", "-Werror", "-Wno-deprecated-declarations"]
    run("cc", source, *flags, "-lllama", "-lggml", "-lggml-base", "-o", adapter)
    return adapter
