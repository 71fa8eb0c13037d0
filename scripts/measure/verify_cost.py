"""Measures the time and the anonymous memory of verify and diff on SmolLM2-135M. Linux only."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loading import open_model
from scripts.common import (
    ROOT,
    SAMPLE_TEXT,
    SMOLLM,
    build,
    listed,
    machine,
    markdown_table,
    publish,
)


def watch(*command: object) -> tuple[float, float]:
    """Seconds, and the peak of anonymous memory in MiB, which is polled."""
    started, peak = time.perf_counter(), 0
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*map(str, command)], stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s+(\d+)", status))])
            time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"{command[:4]} gave {process.returncode}")
    return time.perf_counter() - started, peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments, tokscope, rows = parser.parse_args(), build(), []
    text = open_model(SMOLLM).encode(SAMPLE_TEXT.read_text() * 2, None)
    with tempfile.TemporaryDirectory() as folder:
        theirs, ours = Path(folder, "pytorch.safetensors"), Path(folder, "ours.safetensors")
        for length, repeats in [(64, 3), (2048, 1)]:
            run = ["-m", SMOLLM, "--tokens", listed(text[:length])]
            for name, command in {
                "dump.py": [sys.executable, ROOT / "reference/dump.py", *run, "-o", theirs],
                "verify --reference": [tokscope, "verify", "-m", SMOLLM, "--reference", theirs],
                "trace --exact": [tokscope, "trace", *run, "--exact", "-o", ours],
                "diff": [tokscope, "diff", theirs, ours],
            }.items():
                times, peaks = zip(*(watch(*command) for _ in range(repeats)), strict=True)
                figures = [f"{statistics.median(times):.1f}", f"{max(peaks):.0f}"]
                rows.append([str(length), f"`{name}`", *figures])
    method = (
        f"`python -m scripts.measure.verify_cost` on {SMOLLM}, on {machine(tokscope)}. "
        "Times at 64 tokens are the median of three runs. "
        "Memory is polled every 5 ms, and leaves out mapped files."
    )
    table = markdown_table(["tokens", "command", "seconds", "anonymous memory, MiB"], rows)
    publish(arguments.output, f"# The cost of verifying\n\n{method}\n\n{table}")


if __name__ == "__main__":
    main()
