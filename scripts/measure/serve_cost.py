"""Measures one request to the server against `run`, and eight at once against one, in turns."""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

from scripts.common import SAMPLE_TEXT, SMOLLM, build, machine, markdown_table, publish, run_json
from scripts.measure.timing import ratio_cell
from scripts.server import HEADERS, Server, serving

TOKENS, WORDS, TOGETHER = 128, 48, 8
# The settings for the server, and the same for `run`.
SAMPLINGS: dict[str, tuple[dict[str, float], list[object]]] = {
    "Greedy": ({"temperature": 0}, ["--temp", 0]),
    "Each at its default sampling": ({}, []),
}


def fresh_prompt() -> str:
    return " ".join(random.sample(SAMPLE_TEXT.read_text().split(), WORDS))


def stream(server: Server, sampling: dict[str, float], prompt: str) -> None:
    body = {"prompt": prompt, "max_tokens": TOKENS, "ignore_eos": True, "stream": True} | sampling
    with closing(server.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), HEADERS)
        chunks = sum(line.startswith(b"data: {") for line in connection.getresponse())
    if chunks != TOKENS + 1:
        raise SystemExit(f"the server sent {chunks} chunks, expected {TOKENS + 1}")


def served_speed(server: Server, sampling: dict[str, float], count: int) -> float:
    prompts, started = [fresh_prompt() for _ in range(count)], time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(partial(stream, server, sampling), prompts))
    return count * TOKENS / (time.perf_counter() - started)


def run_speed(tokscope: Path, *options: object) -> float:
    found = run_json(tokscope, "run", *options, "-p", fresh_prompt(), "-n", TOKENS, "--ignore-eos")
    prefill = len(found["prompt_tokens"]) / found["prefill_tok_s"]
    return float(TOKENS / (prefill + (TOKENS - 1) / found["decode_tok_s"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=f"{SMOLLM}:Q8_0")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    tokscope, model, rows = build(), ["-m", arguments.model], []
    with serving(tokscope, *model) as server:
        served_speed(server, {}, 1)
        for name, (sampling, flags) in SAMPLINGS.items():
            turns = [
                (
                    run_speed(tokscope, *model, *flags),
                    served_speed(server, sampling, 1),
                    served_speed(server, sampling, TOGETHER),
                )
                for _ in range(arguments.turns)
            ]
            run, one, many = zip(*turns, strict=True)
            speeds = [f"{median(side):.0f}" for side in [run, one, many]]
            rows.append([name, *speeds, ratio_cell(one, run), ratio_cell(many, one)])
    header = ["Sampling", "`run`", "One request", f"{TOGETHER} at once", "One over `run`"]
    text = f"""# The server's speed

`python -m scripts.measure.serve_cost` with {arguments.model} on {machine(tokscope)}.
Generated tokens a second, reading the prompt included: {TOKENS} tokens after {WORDS} fresh words,
streamed to a client on the same cores. Medians of {arguments.turns} turns; a ratio has its
quartiles.

{markdown_table([*header, f"{TOGETHER} over one"], rows)}"""
    publish(arguments.output, text)


if __name__ == "__main__":
    main()
