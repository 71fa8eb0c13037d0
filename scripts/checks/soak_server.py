"""Sends the server mixed requests, broken and abandoned ones among them, under a tight KV budget.

Every answer must be what `tokscope run` gives for it alone.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from scripts.common import SAMPLE_TEXT, build, machine, markdown_table, publish, run_json
from scripts.server import HEADERS, Server, serving

CLIENTS, CASES, PAGES = 12, 40, 12
KINDS = {"whole": 35, "streamed": 35, "abandoned": 15, "malformed": 13, "too large": 2}
# Of the resident memory, from the second quarter of the requests to the last.
MOST_GROWTH = 0.05


@dataclass
class Case:
    path: str
    body: dict[str, Any]
    texts: list[str]


def make_case(tokscope: Path, model: str, chance: random.Random) -> Case:
    """Prompts start at few places, so that many share a start."""
    prompt = SAMPLE_TEXT.read_text()[chance.choice([0, 500, 900]) :][: chance.randint(5, 400)]
    is_chat, seed, stop = (
        chance.random() < 0.5,
        chance.randrange(1000),
        chance.choice([" the", "zz"]),
    )
    body: dict[str, Any] = {"seed": seed, "stop": stop, "n": chance.choice([1, 1, 1, 3])}
    body |= {"temperature": chance.choice([0, 1]), "max_tokens": chance.randint(1, 48)}
    body |= {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
    options = ["-m", model, "-p", prompt, "--stop", stop, "--top-k", 0, "--top-p", 1]
    options += ["--temp", body["temperature"], "-n", body["max_tokens"], *["--chat"] * is_chat]
    alone = (run_json(tokscope, "run", *options, "--seed", seed + it) for it in range(body["n"]))
    return Case(f"/v1/{'chat/' * is_chat}completions", body, [it["text"] for it in alone])


def damaged(body: dict[str, Any], chance: random.Random) -> bytes:
    text = json.dumps(body).encode()
    wrong_type = json.dumps(body | {chance.choice(list(body)): {"a": 1e300}}).encode()
    too_long = {"prompt": "x " * 9999, "messages": [{"role": "user", "content": "x " * 9999}]}
    return chance.choice(
        [
            text[: chance.randrange(len(text))],
            chance.randbytes(200),
            b'{"stop":' + b"[" * 5000,
            wrong_type,
            json.dumps(body | {key: it for key, it in too_long.items() if key in body}).encode(),
        ]
    )


def texts_in(chunks: list[Any]) -> list[str]:
    texts: dict[int, str] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        text = choice.get("text") or choice.get("message", choice.get("delta", {})).get("content")
        texts[choice["index"]] = texts.get(choice["index"], "") + (text or "")
    return [texts[index] for index in sorted(texts)]


def send(server: Server, cases: list[Case], number: int) -> tuple[str, bool, float]:
    """The kind of request, whether its answer was right, and the server's memory afterwards."""
    chance = random.Random(number)
    [kind], case = chance.choices(list(KINDS), list(KINDS.values())), chance.choice(cases)
    streams = kind == "streamed" or (kind == "abandoned" and chance.random() < 0.5)
    body = case.body | {"stream": streams}
    if kind == "abandoned":
        body |= {"max_tokens": 300, "ignore_eos": True, "stop": None}
    data = damaged(case.body, chance) if kind == "malformed" else json.dumps(body).encode()
    with closing(server.connect()) as connection:
        connection.request(
            "POST", case.path, data + b" " * (3 << 20) * (kind == "too large"), HEADERS
        )
        if kind == "abandoned":
            time.sleep(chance.random() * 0.2)
            return kind, True, server.resident_mib()
        response = connection.getresponse()
        answer = response.read().decode()
    if kind in ("malformed", "too large"):
        is_right = response.status == (400 if kind == "malformed" else 413) and '"error"' in answer
    else:
        lines = [line[6:] for line in answer.split("\n") if line.startswith("data: {")]
        chunks = [json.loads(text) for text in (lines if streams else [answer])]
        is_right = response.status == 200 and texts_in(chunks) == case.texts
    if not is_right:
        print(f"request {number}, {kind}: {response.status} {answer[:300]}", file=sys.stderr)
    return kind, is_right, server.resident_mib()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="built-in")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    tokscope, model, chance = build(), arguments.model, random.Random(0)
    cases = [make_case(tokscope, model, chance) for _ in range(CASES)]
    per_token = run_json(tokscope, "inspect", "-m", model)["memory"]["kv_bytes_per_token"]
    budget = -(-PAGES * 64 * per_token >> 20)
    with serving(tokscope, "-m", model, "--kv-memory", budget) as server:
        with ThreadPoolExecutor(CLIENTS) as pool:
            sent = list(pool.map(partial(send, server, cases), range(arguments.requests)))
        deadline = time.monotonic() + 10
        while (metrics := server.metrics())["kv_pages_used"] and time.monotonic() < deadline:
            time.sleep(0.1)
    quarter = len(sent) // 4
    memory = [median(it[2] for it in sent[part * quarter :][:quarter]) for part in range(4)]
    faults = {
        "Wrong answers": sum(not is_right for _, is_right, _ in sent),
        "Answers of 5xx": sum(it for name, it in metrics.items() if "requests_total:5" in name),
        "Pages in use at the end": metrics["kv_pages_used"],
    }
    exercised = {
        "Sequences cancelled": metrics.get("sequences_finished_total:cancelled", 0),
        "Preemptions": metrics["preemptions_total"],
        "Prompt tokens found in a cache": metrics["cached_tokens_total"],
    }
    kinds = Counter(kind for kind, _, _ in sent)
    rows = [["Requests", ", ".join(f"{kinds[kind]} {kind}" for kind in KINDS)]]
    rows += [[name, f"{value:.0f}"] for name, value in (faults | exercised).items()]
    rows += [["Resident MiB, median of each quarter", ", ".join(f"{it:.1f}" for it in memory)]]
    text = f"""# The server, soaked

`python -m scripts.checks.soak_server -m {model}` on {machine(tokscope)}.
{len(sent)} requests from {CLIENTS} clients on loopback, with `--kv-memory {budget}`.
An answer is right if it is what `tokscope run` gives for that request alone, or the refusal that a
broken one should get.

{markdown_table(["What", "Found"], rows)}"""
    publish(arguments.output, text)
    is_flat = memory[3] <= memory[1] * (1 + MOST_GROWTH)
    return 0 if is_flat and all(exercised.values()) and not any(faults.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
