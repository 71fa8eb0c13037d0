"""Measures the gate: how often it fails unchanged code, and how often it catches a slowdown.

Needs an x86-64 CPU with AVX2, and an otherwise idle machine.
"""

import argparse
import json
import shutil
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from scripts.common import ROOT, build, build_patched, markdown_table, publish, run
from scripts.measure.timing import busy_neighbour

FOLDER = ROOT / "target/gate-trial"
SLOWED = "avx2/Q8_0/prefill/"
DOTS = "kernel.add_dots::<B, PANELS>(groups, input, sums);"
SUMS = "let sums = &mut [[Sums::zeroed(); PANELS]; TILE_TOKENS][..tokens];"
SPARE = """
static PERCENT: std::sync::LazyLock<u32> =
    std::sync::LazyLock::new(|| std::env::var("MORE_WORK").unwrap().parse().unwrap());
let (percent, mut owed, mut spare) = (*PERCENT, 50, [[Sums::zeroed(); PANELS]; TILE_TOKENS]);"""
# Does $MORE_WORK of every hundred dot products twice.
REPEAT = """
if B::SCHEME.bits == 8 && std::any::type_name::<K>().contains("avx2") {
    owed += percent;
    if owed >= 100 {
        owed -= 100;
        kernel.add_dots::<B, PANELS>(groups, input, std::hint::black_box(&mut spare[..tokens]));
    }
}"""
# Never true in a run, so it only moves the code around it.
UNRELATED = """
if options.threads == 777 {
    let mut words: Vec<String> = std::env::args().collect();
    words.sort_by_key(|word| word.to_lowercase());
    return Err(Error::Argument(words.join("+")));
}"""
ENGINE_START = "let cpu = Cpu::new("
PANELS = "kernels/lanes/panels.rs"
SLOWER = [(PANELS, SUMS, SUMS + SPARE), (PANELS, DOTS, DOTS + REPEAT)]
MOVED = [("engine/mod.rs", ENGINE_START, UNRELATED + ENGINE_START)]
# Half of the time it streams through memory, and half it computes.
NEIGHBOUR = """
memory = bytearray(128 << 20)
while True:
    bytes(memory)
    sum(range(3_000_000))
"""


@dataclass
class Trial:
    title: str
    heads: list[Path]
    runs: int
    busy: bool = False
    percent: int = 0


def kept(name: str, binary: Path) -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(binary, FOLDER / name))


def gate(base: Path, head: Path, percent: int) -> dict[str, Any]:
    started = time.monotonic()
    command = [base, "gate", "--base", base, "--head", head, "--threshold", 5, "--json"]
    found: dict[str, Any] = json.loads(run(*command, allowed=(0, 1, 3), MORE_WORK=str(percent)))
    found["seconds"] = time.monotonic() - started
    open_or_failed = [it["name"] for it in found["kernels"] if it["verdict"] != "pass"]
    print(head.name, found["verdict"], f"{found['seconds']:.0f} s", *open_or_failed, flush=True)
    return found


def row(trial: Trial, runs: list[dict[str, Any]]) -> list[str]:
    failed = [[it["name"] for it in found["kernels"] if it["verdict"] == "fail"] for found in runs]
    is_slowed = (lambda name: name.startswith(SLOWED)) if trial.percent else (lambda _: False)
    ratios = [it["ratio"] for found in runs for it in found["kernels"] if is_slowed(it["name"])]
    seconds = [found["seconds"] for found in runs]
    verdicts = [found["verdict"] for found in runs]
    return [
        trial.title,
        str(len(runs)),
        *(str(verdicts.count(verdict)) for verdict in ["pass", "inconclusive", "fail"]),
        str(sum(any(map(is_slowed, names)) for names in failed)) if trial.percent else "",
        str(sum(not all(map(is_slowed, names)) for names in failed)),
        f"{median(ratios):.3f}" if ratios else "",
        f"{median(seconds):.0f}, {max(seconds):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    parser.add_argument("--runs", type=int, default=20, help="of the two main trials")
    arguments = parser.parse_args()
    base, runs = kept("base", build()), arguments.runs
    moved = kept("moved", build_patched(MOVED))
    unchanged = [moved, kept("elsewhere", build_patched([])), base]
    slowed, half = [kept("slower", build_patched(SLOWER))], (runs + 1) // 2
    trials = [
        Trial("10% more work", slowed, runs, percent=10),
        *(Trial(f"{it}% more work", slowed, (half + 1) // 2, percent=it) for it in [6, 3]),
        Trial("Unchanged", unchanged, runs),
        Trial("Unchanged, busy neighbour", unchanged, half, busy=True),
    ]
    rows = []
    for trial in trials:
        with busy_neighbour(NEIGHBOUR) if trial.busy else nullcontext():
            heads = (trial.heads[index % len(trial.heads)] for index in range(trial.runs))
            found = [gate(base, head, trial.percent) for head in heads]
        rows.append(row(trial, found))
        print(rows[-1], flush=True)
    header = ["Head", "Runs", "Pass", "Inconclusive", "Fail", "Named the kernel"]
    header += ["Blamed another", "Its median ratio", "Seconds: median, longest"]
    text = f"""# The gate, measured

`python -m scripts.measure.measure_gate --runs {runs}` on {found[0]["machine"]}.
Each run compares {len(found[0]["kernels"])} kernels at a threshold of 5%.
[Other projects](gate-projects.md) have their own figures.

{markdown_table(header, rows)}
- Unchanged heads take turns: a build with unrelated code added, a build made in another folder
  with other features, and the base's own binary.
- The neighbour is one process that streams through memory and computes.
- More work means that the AVX2 kernel for Q8_0 prefill does that share of its dot products twice.
"""
    publish(arguments.output, text)


if __name__ == "__main__":
    main()
