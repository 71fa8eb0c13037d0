"""Measures two single-threaded ranks against one process, and the memory of four ranks.

It needs two cores, root, Open MPI and iproute2, and downloads SmolLM3-3B.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from scripts.common import (
    ROOT,
    SAMPLE_TEXT,
    build,
    machine,
    markdown_table,
    model_file,
    publish,
    run,
)
from scripts.hosts import hosts

LARGE_MODEL = "HuggingFaceTB/SmolLM3-3B:Q4_K_M"
LOCAL = ["mpirun", "--bind-to", "none", "--oversubscribe"]
DELAY_SECONDS = 1e-3
# Decode is quick, and varies more.
TURNS = {"prefill": 5, "decode": 11}
# Each phase with the flag that should speed it up, and its lengths.
CELLS = [
    ("prefill", "--pipeline-parallel", ["-p", 512, "-n", 0]),
    ("prefill", "--tensor-parallel", ["-p", 512, "-n", 0]),
    ("decode", "--pipeline-parallel", ["-p", 0, "-n", 32]),
    ("decode", "--tensor-parallel", ["-p", 0, "-n", 32]),
]
# Runs a rank, and has it leave its peak of resident memory, in KiB, in the folder $1.
PEAK = (
    "import os, sys, subprocess; process = subprocess.Popen(sys.argv[2:]);"
    "_, status, usage = os.wait4(process.pid, 0);"
    "name = os.environ.get('OMPI_COMM_WORLD_RANK', '0');"
    "print(usage.ru_maxrss, file=open(os.path.join(sys.argv[1], name), 'w')); sys.exit(status > 0)"
)


def peaks(tokscope: Path, model: Path, stages: int, tensor: int) -> list[float]:
    """Each rank's MiB in a first run, which also lays out its weights."""
    launcher = [*LOCAL, "-n", stages * tensor] if stages * tensor > 1 else []
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        job = ["run", model, "-p", SAMPLE_TEXT.read_text()[:1500], "-n", 32, "--ignore-eos"]
        flags = ["--pipeline-parallel", stages, "--tensor-parallel", tensor]
        watcher = [sys.executable, "-S", "-c", PEAK, folder]
        run(*launcher, *watcher, tokscope, *job, *flags, TOKSCOPE_CACHE=cache)
        return [int(file.read_text()) / 1024 for file in sorted(Path(folder).iterdir())]


def memory_table(tokscope: Path, model: Path) -> str:
    [alone] = peaks(tokscope, model, 1, 1)
    rows = [["one process", f"{alone:.0f}", ""]]
    for stages, tensor in [(4, 1), (1, 4), (2, 2)]:
        found = peaks(tokscope, model, stages, tensor)
        layout = f"`--pipeline-parallel {stages} --tensor-parallel {tensor}`"
        rows.append([layout, ", ".join(f"{it:.0f}" for it in found), f"{max(found) / alone:.1%}"])
    return markdown_table(["layout", "each rank's peak, MiB", "largest, of one process"], rows)


def compared(bench: Callable[..., Any], launcher: list[str], flags: list[Any], phase: str) -> Any:
    """One process and the other setting take turns, since the machine's speed drifts."""
    pairs = [(bench([], *flags[2:]), bench(launcher, *flags)) for _ in range(TURNS[phase])]
    ratios = sorted(other["tok_s"] / alone["tok_s"] for alone, other in pairs)
    speeds = [f"{median(row['tok_s'] for row in rows):.1f}" for rows in zip(*pairs, strict=True)]
    clusters = [other["cluster"] for _, other in pairs if "cluster" in other]
    cells = [*speeds, f"{median(ratios):.2f}", f"{ratios[0]:.2f} to {ratios[-1]:.2f}"]
    if not clusters:
        return [*cells, "", "", ""]
    ranks = [rank for cluster in clusters for rank in cluster["ranks"]]
    parts = ["computing", "communicating", "waiting"]
    seconds = [sum(rank[f"{part}_seconds"] for rank in ranks) for part in parts]
    latency = median(it["link"]["latency_seconds"] for it in clusters)
    predicted = median(it["predicted"][0]["predicted_tok_s"] for it in clusters)
    shares = " / ".join(f"{it / sum(seconds):.0%}" for it in seconds)
    return [*cells, shares, f"{latency * 1e6:.0f}", f"{predicted:.1f}"]


def speed_table(tokscope: Path, model: Path) -> str:
    def bench(launcher: list[str], *flags: object) -> Any:
        threads = [] if "-t" in flags else ["-t", 1]
        command = [*launcher, tokscope, "bench", model, "--no-kl", "-r", 1, *threads, *flags]
        [row] = json.loads(run(*command, "--json"))["rows"]
        print(*flags, f"{row['tok_s']:.1f} tok/s", file=sys.stderr)
        return row

    def rows_of(link: str, launcher: list[str]) -> list[list[str]]:
        return [
            [link, phase, f"`{flag} 2`", *compared(bench, launcher, [flag, 2, *lengths], phase)]
            for phase, flag, lengths in CELLS
        ]

    rows = [
        ["none", phase, "`-t 2`", *compared(bench, [], ["-t", 2, *lengths], phase)]
        for phase, _, lengths in CELLS[::2]
    ]
    rows += rows_of("shared memory", [*LOCAL, "-n", "2"])
    with hosts(2, DELAY_SECONDS) as network:
        rows += rows_of("TCP, 1 ms", network.mpirun(2))
    header = "link|phase|with|one thread, tok/s|tok/s|ratio|range|computing / communicating / "
    return markdown_table(f"{header}waiting|latency, µs|predicted tok/s".split("|"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a file in place of the random 1B model")
    parser.add_argument("-o", "--output", type=Path)
    arguments = parser.parse_args()
    given = os.environ.get("TOKSCOPE")
    tokscope = Path(given) if given else build(ROOT, "--features", "mpi")
    version = re.findall(r"[\d.]+", run("mpirun", "--version"))[0]
    memory = memory_table(tokscope, model_file(tokscope, LARGE_MODEL))
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or Path(folder, "llama-1b.gguf")
        if not arguments.model:
            maker = [sys.executable, "-m", "scripts.measure.make_random_model"]
            run(*maker, Path(folder, "random"), "--shape", "llama-1b")
            run(tokscope, "quantize", Path(folder, "random"), "-q", "Q4_K_M", "-o", model)
        speed = speed_table(tokscope, model)
    text = f"""# Several ranks

From `python -m scripts.measure.cluster`, on {machine(tokscope)}, with Open MPI {version}.

## Speed

Random weights in Llama-3.2-1B's shape, in Q4_K_M; a prompt of 512 tokens, or 32 tokens of decode.
Each rank has one thread. A ratio is the median over turns with one process of one thread:
{TURNS["prefill"]} turns in prefill, and {TURNS["decode"]} in decode.
The first two lines are one process with two threads, which shows what the two cores and
their shared memory allow.

The 1 ms link joins two network namespaces through a relay that delays each packet, each way, and
that takes its time from the same two cores. The last column is what `bench` predicts for that very
layout, from the ranks' computing time and the link.
Tensor ranks cross that link 32 times for each token of decode, which costs more than a rank saves.
They also fall out of step there, so some of the latency shows as waiting.

{speed}
## Memory

{LARGE_MODEL}, in a first `run` of about 350 tokens.

{memory}"""
    publish(arguments.output, text)


if __name__ == "__main__":
    main()
