"""Measures constrained decoding against plain decoding of as many tokens, in turns."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from scripts.api.answers import CHAT, Body
from scripts.api.bodies import asking, formatted
from scripts.api.schemas import BOOLEAN, NESTED, SERVED, STRING, array, integer, record
from scripts.common import SMOLLM, build, machine, markdown_table, publish, run_json
from scripts.measure.timing import ratio_cell, ratios
from scripts.server import Server, serving

TOKENS, TOGETHER, TARGET = 128, 8, 0.9
PROMPT = "List twenty people in JSON, each with a name, an age and a short biography."
GRAMMAR = r"""start: statement{40}
statement: NAME " = " sum ";\n"
sum: product ((" + " | " - ") product)*
product: atom (" * " atom)*
atom: NAME | /[0-9]{1,4}/ | "(" sum ")" | NAME "(" sum ")"
NAME: /[a-z_]{1,12}/
"""
# A kind of `structured_outputs` and its value. The arrays are too long to end within TOKENS.
CONSTRAINTS: dict[str, tuple[str, Any]] = {
    "JSON mode": ("json", {"type": "object"}),
    "Records": ("json", array(record(name=STRING, age=integer(), is_alive=BOOLEAN), 40, 40)),
    "Free text in a string": ("json", record(biography=STRING | {"minLength": 2000})),
    "Nested, with short strings": ("json", array(NESTED, 40, 40)),
    "Formats": ("json", array(SERVED["zod formats, draft-2020-12"], 40, 40)),
    "Open objects": ("json", array(SERVED["open object"], 40, 40)),
    "Regex": ("regex", r"([A-Z][a-z]{1,11} [A-Z][a-z]{1,11}, [0-9]{2}: [a-z ,]{10,80}\.\n){40}"),
    "Grammar": ("grammar", GRAMMAR),
}
# Given the number of tokens to generate plainly, or None for the constraint: tokens and speed.
Side = Callable[[list[int] | None], tuple[list[int], float]]


def in_run(command: list[object], flags: list[object], plain: list[int] | None) -> Any:
    flags = ["-n", plain[0], "--ignore-eos"] if plain else ["-n", TOKENS, *flags]
    found = run_json(*command, "--chat", "-p", PROMPT, "--temp", 0, *flags)
    return [len(found["tokens"])], found["decode_tok_s"]


def in_server(server: Server, fields: Body, count: int, plain: list[int] | None) -> Any:
    def generated(at: int) -> int:
        body = asking(CHAT, f"{PROMPT} Start at {at + 1}.", plain[at] if plain else TOKENS)
        body |= {"temperature": 0} | ({"ignore_eos": True} if plain else fields)
        status, text = server.post(CHAT, body)
        if status != 200:
            raise SystemExit(f"the server gave {status}: {text}")
        return int(json.loads(text)["usage"]["completion_tokens"])

    started = time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        counts = list(pool.map(generated, range(count)))
    return counts, sum(counts) / (time.perf_counter() - started)


def compare(side: Side, turns: int) -> tuple[int, tuple[float, ...], tuple[float, ...]]:
    """The fewest tokens in an answer, and each turn's speed with and without the constraint."""
    counts, _ = side(None)
    speeds: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(turns):
        for is_plain in (turn % 2 == 0, turn % 2 == 1):
            found, speed = side(counts if is_plain else None)
            if found != counts:
                raise SystemExit(f"one side generated {found} tokens, and the other {counts}")
            speeds[is_plain].append(speed)
    return min(counts), tuple(speeds[False]), tuple(speeds[True])


def sides(command: list[object], server: Server, name: str, file: Path) -> list[Side]:
    kind, value = CONSTRAINTS[name]
    file.write_text(json.dumps(value) if kind == "json" else value)
    flag = {"json": "--json-schema", "regex": "--regex", "grammar": "--grammar"}[kind]
    fields = formatted(CHAT, None) if name == "JSON mode" else {"structured_outputs": {kind: value}}
    return [
        partial(in_run, command, [flag, value if kind == "regex" else file]),
        partial(in_server, server, fields, 1),
        partial(in_server, server, fields, TOGETHER),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    tokscope, tables, medians = build(), [], []
    header = ["Constraint", "Fewest tokens", "Plain `run`, tok/s", "`run`", "One request"]
    for model in arguments.model or [f"{SMOLLM}:Q4_K_M", f"{SMOLLM}:Q8_0"]:
        rows = []
        with serving(tokscope, "-m", model) as server, tempfile.TemporaryDirectory() as folder:
            for name in CONSTRAINTS:
                each = sides([tokscope, "run", "-m", model], server, name, Path(folder, "file"))
                counts, held, plain = zip(
                    *(compare(it, arguments.turns) for it in each), strict=True
                )
                rows.append([name, str(min(counts)), f"{median(plain[0]):.0f}"])
                for tops, bottoms in zip(held, plain, strict=True):
                    rows[-1].append(ratio_cell(tops, bottoms))
                    medians.append(median(ratios(tops, bottoms)))
        tables.append(f"## {model}\n\n{markdown_table([*header, f'{TOGETHER} at once'], rows)}")
    text = f"""# The cost of a constraint

`python -m scripts.measure.constraint_cost` on {machine(tokscope)}.
Constrained speed over plain speed, for the same number of greedy tokens, up to {TOKENS}: medians of
{arguments.turns} turns, with their quartiles. `run` is its own decode figure, in a new process each
time. A request is timed by its client, from start to end, on a server that has seen its prompt and
its constraint before. The lowest median is {min(medians):.2f}, and the target is {TARGET:.2f}.
"""
    publish(arguments.output, "\n".join([text, *tables]))
    return 0 if min(medians) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
