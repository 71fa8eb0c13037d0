"""Measures `tokscope run` as a user meets it: start-up, speed, memory and crowding. Linux only."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from scripts.common import SAMPLE_TEXT, build, machine, markdown_table, publish, run, run_json
from scripts.measure.timing import busy_neighbour

TURNS = 7
TEN_TOKENS = "The quick brown fox jumps over the lazy dog."
MIB = 1 << 20


def run_speed(tokscope: Path, model: Path, *options: object) -> float:
    command = ["run", "-m", model, "-p", "Once", "-n", 129, "--ignore-eos", *options]
    return float(run_json(tokscope, *command)["decode_tok_s"])


def bench_speed(tokscope: Path, model: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run(tokscope, "bench", "-m", model, "-p", 0, "-r", 1, "-o", folder)
        return float(json.loads(Path(folder, "results.json").read_text())["rows"][0]["tok_s"])


def share(first: Callable[[], float], second: Callable[[], float]) -> str:
    return f"{median(first() / second() for _ in range(TURNS)):.0%}"


def seconds_to_first_token(tokscope: Path, model: Path) -> float:
    command = [str(tokscope), "run", "-m", str(model), "-p", TEN_TOKENS, "--temp", "0", "-n", "4"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if process.stdout is None or not process.stdout.read(1):
            raise SystemExit(f"{command} wrote nothing")
        return time.perf_counter() - started


def memory_beyond_file(tokscope: Path, model: Path, first_run: bool) -> str:
    """At 512 tokens of context. A first run also lays out the weights."""
    prompt = ["run", "-m", str(model), "-p", SAMPLE_TEXT.read_text()[:1500], "--ignore-eos"]
    length = len(run_json(tokscope, *prompt, "-n", 1)["prompt_tokens"])
    with tempfile.TemporaryDirectory() as empty:
        process = subprocess.Popen(
            [str(tokscope), *prompt, "-n", str(512 - length)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | ({"TOKSCOPE_CACHE": empty} if first_run else {}),
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"run failed on {model}")
    return f"{(usage.ru_maxrss * 1024 - model.stat().st_size) / MIB:.0f} MiB"


def measure(tokscope: Path, model: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0))

    def alone() -> float:
        return run_speed(tokscope, model)

    def beside_neighbour() -> float:
        with busy_neighbour():
            return alone()

    alone()
    start = median(seconds_to_first_token(tokscope, model) for _ in range(TURNS))
    return {
        "Start to first token, ten-token prompt": f"{start:.3f} s",
        "Decode speed against `bench`'s": share(alone, lambda: bench_speed(tokscope, model)),
        "Speed left with four threads a core": share(
            lambda: run_speed(tokscope, model, "-t", 4 * cores), alone
        ),
        "Speed left beside a busy process": share(beside_neighbour, alone),
        "Peak memory beyond the file's size, 512 tokens": memory_beyond_file(
            tokscope, model, False
        ),
        "The same on a model's first run": memory_beyond_file(tokscope, model, True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("-o", "--output", type=Path, help="also write the table here")
    arguments, tokscope = parser.parse_args(), build()
    columns = [measure(tokscope, model) for model in arguments.models]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    names = [model.name for model in arguments.models]
    method = (
        f"`python -m scripts.measure.run_cost {' '.join(names)}` on {machine(tokscope)}, "
        "with the default threads, kernels and sampling, and files in the page cache. "
        f"Times and shares are medians of {TURNS} turns."
    )
    table = markdown_table(["", *names], rows)
    publish(arguments.output, f"# The cost of running\n\n{method}\n\n{table}")


if __name__ == "__main__":
    main()
