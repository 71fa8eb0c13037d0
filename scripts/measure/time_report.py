"""Times `tokscope report` on large inputs of several shapes, and prints its peak memory.

Usage: python -m scripts.measure.time_report TOKSCOPE [--rows 100000] [--keep FOLDER]
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from scripts.common import FIXTURES

RESULTS = FIXTURES / "results"
Record = dict[str, Any]
# From a row's number: its board, model, quantization, thread count and depth.
SHAPES: dict[str, Callable[[int], tuple[int, int, int, int, int]]] = {
    "models": lambda i: (0, i, 0, 0, 0),
    "boards": lambda i: (i, 0, 0, 0, 0),
    "quants": lambda i: (0, 0, i, 0, 0),
    "threads": lambda i: (0, 0, 0, i, 0),
    "depths": lambda i: (0, 0, 0, 0, i),
    "repeats": lambda i: (0, 0, 0, 0, 0),
    "grid": lambda i: (i // 10000, i // 500 % 20, i // 25 % 20, i // 5 % 5, i % 5),
}


def records(shape: str, count: int, ours: bool) -> Iterator[Record]:
    row = json.loads((RESULTS / "version-1.json").read_text())["rows"][0]
    test = json.loads((RESULTS / "llama-bench.json").read_text())[0]
    for index in range(count):
        board, model, quant, threads, depth = SHAPES[shape](index // 2)
        is_prompt = index % 2 == 0
        speed = 20 + index * 7919 % 1000 / 10 + index / 1e6
        samples = [0.95 * speed, 0.98 * speed, speed, 1.01 * speed, 1.04 * speed]
        if ours:
            yield row | {
                "board": f"board-{board}",
                "model": f"model-{model}",
                "quant": f"Q{quant}",
                "threads": threads + 1,
                "depth": depth,
                "phase": "prefill" if is_prompt else "decode",
                "tok_s": speed,
                "tok_s_low": samples[0],
                "tok_s_high": samples[-1],
                "samples": samples,
                "conditions": [{"temperature_c": 60.5, "steal": 0.0, "other_load": 0.01}] * 5,
                "kl_mean": 0.01 * quant,
                "kl_mean_error": 0.001,
                "cell_id": f"{index:016x}",
            }
        else:
            yield test | {
                "cpu_info": f"board-{board}",
                "model_filename": f"model-{model}.gguf",
                "model_type": f"llama 1B Q{quant}",
                "n_threads": threads + 1,
                "n_depth": depth,
                "n_prompt": 512 if is_prompt else 0,
                "n_gen": 0 if is_prompt else 128,
                "avg_ts": speed,
                "samples_ts": samples,
            }


def write_input(path: Path, shape: str, kind: str, count: int) -> None:
    rows = records(shape, count, kind == "ours")
    with path.open("w", newline="") as file:
        if kind == "csv":
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            for index, row in enumerate(rows):
                del row["samples_ts"], row["samples_ns"]
                writer.writerows([row.keys(), row.values()] if index == 0 else [row.values()])
            return
        file.write('{"version": 1, "rows": [' if kind == "ours" else "[")
        for index, row in enumerate(rows):
            file.write(("," if index else "") + json.dumps(row))
        file.write("]}" if kind == "ours" else "]")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokscope")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--kinds", nargs="+", default=["ours", "json", "csv"])
    parser.add_argument("--keep", type=Path, help="write the inputs and reports here")
    parser.add_argument("--limit", type=float, default=10, help="fail above so many seconds")
    args, slowest = parser.parse_args(), 0.0
    print(
        "| Shape | Input | Seconds | CPU seconds | Peak MiB |\n| --- | --- | ---: | ---: | ---: |"
    )
    for shape in args.shapes:
        for kind in args.kinds:
            with tempfile.TemporaryDirectory() as scratch:
                folder = (args.keep or Path(scratch)) / f"{shape}-{kind}"
                folder.mkdir(parents=True)
                write_input(folder / "input", shape, kind, args.rows)
                command = [args.tokscope, "report", folder / "input", "-o", folder / "out"]
                started = time.monotonic()
                child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
                _, status, usage = os.wait4(child.pid, 0)
                seconds = time.monotonic() - started
                if status != 0:
                    raise SystemExit(child.communicate()[1].decode())
                cpu, mib = usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10
                print(f"| {shape} | {kind} | {seconds:.1f} | {cpu:.1f} | {mib} |", flush=True)
                slowest = max(slowest, seconds)
    return int(slowest > args.limit)


if __name__ == "__main__":
    sys.exit(main())
