"""Measures generation from the installed Python package against the command's, in turns."""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from scripts.common import SMOLLM, build, machine, markdown_table, publish, run_json
from scripts.measure.timing import ratio_cell, ratios
from tokscope import LLM, Capture, SamplingParams

TOKENS, TARGET = 256, 0.97
PROMPT = "Once upon a time"
PARAMS = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
# The tokens, and how many came in a second after the first.
Timed = tuple[list[int], float]


def in_command(tokscope: Path, model: str) -> Timed:
    flags = ["-p", PROMPT, "-n", TOKENS, "--temp", 0, "--ignore-eos"]
    found = run_json(tokscope, "run", "-m", model, *flags)
    return found["tokens"], found["decode_tok_s"]


def in_generate(model: str, has_hooks: bool) -> Timed:
    llm = LLM(model)
    started = time.perf_counter()
    hooks = {"layers.*.resid_post": Capture()} if has_hooks else None
    [done] = llm.generate(PROMPT, PARAMS, hooks=hooks)
    seconds = time.perf_counter() - started - len(done.prompt_tokens) / done.prefill_tok_s
    return done.tokens, (TOKENS - 1) / seconds


def in_stream(model: str) -> Timed:
    llm = LLM(model)
    chunks = [(chunk.token, time.perf_counter()) for chunk in llm.stream(PROMPT, PARAMS)]
    return [token for token, _ in chunks], (TOKENS - 1) / (chunks[-1][1] - chunks[0][1])


def compare(sides: list[Callable[[], Timed]], turns: int) -> list[tuple[float, ...]]:
    """Each side's speeds. Each turn starts with another side."""
    expected, _ = sides[0]()
    speeds: list[list[float]] = [[] for _ in sides]
    for turn in range(turns):
        for place in range(len(sides)):
            index = (turn + place) % len(sides)
            tokens, speed = sides[index]()
            if tokens != expected:
                raise SystemExit(f"Python generated {tokens}, and the command {expected}")
            speeds[index].append(speed)
    return [tuple(each) for each in speeds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    tokscope, rows, medians = build(), [], []
    for model in arguments.model or [f"{SMOLLM}:Q4_K_M", f"{SMOLLM}:Q8_0"]:
        sides: list[Callable[[], Timed]] = [
            partial(in_command, tokscope, model),
            partial(in_generate, model, False),
            partial(in_stream, model),
            partial(in_generate, model, True),
        ]
        command, *ours = compare(sides, arguments.turns)
        rows.append([model, f"{median(command):.0f}", *(ratio_cell(it, command) for it in ours)])
        medians += [median(ratios(it, command)) for it in ours[:2]]
    header = ["Model", "`run`, tok/s", "`generate`", "`stream`", "`generate` with hooks"]
    text = f"""# Generation from Python

`python -m scripts.measure.python_speed` on {machine(tokscope)}.
Python's decode speed over that of the release binary's `run`, for the same {TOKENS} greedy tokens:
medians of {arguments.turns} turns, with their quartiles. Python is timed by its own clock, and both
load the model anew each time. The hooks copy every layer's output. Without hooks, the lowest median
is {min(medians):.2f}, and the target is {TARGET:.2f}.

{markdown_table(header, rows)}"""
    publish(arguments.output, text)
    return int(min(medians) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
