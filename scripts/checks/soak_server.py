"""Sends the server mixed requests, broken and abandoned ones among them, under a tight KV budget.

Every answer must be what it is alone: from `tokscope run`, or from an idle server where `run` has
no such request.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from scripts.api.answers import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    RESPONSES,
    Answer,
    Body,
    Refusal,
    ask_all,
)
from scripts.api.bodies import asking, formatted, with_results, with_tools
from scripts.api.costly import MUST_BE_REFUSED, encoded
from scripts.api.schemas import NESTED, REFUSED, SERVED
from scripts.api.shapes import WrongAnswer
from scripts.common import SAMPLE_TEXT, build, machine, markdown_table, publish, run_json
from scripts.server import HEADERS, Server, serving

CLIENTS, CASES, PAGES = 12, 40, 16
KINDS = {"whole": 33, "streamed": 33, "abandoned": 15, "malformed": 13, "too large": 2}
KINDS |= {"with a bad schema": 3, "with a costly one": 1}
SCHEMAS = [NESTED, *(SERVED[it] for it in ["linked list", "unicode enum", "open object"])]
TOOLS = [{"name": "f", "parameters": SERVED["optional keys"]}]
# Each as the flag of `run`, the field of `structured_outputs`, and its value.
CONSTRAINTS: list[tuple[str, str, object]] = [("--json-schema", "json", it) for it in SCHEMAS]
CONSTRAINTS += [
    ("--regex", "regex", "([a-z]{1,9} ){3,9}[0-9]é"),
    ("--grammar", "grammar", 'start: "(" start* ")" | /[a-z ]{1,9}/'),
]
# Of the resident memory, from the second quarter of the requests to the last.
MOST_GROWTH = 0.05


@dataclass
class Case:
    path: str
    body: Body
    # Only the texts, if they come from `run`.
    expected: list[str] | list[Answer]


def some_prompt(chance: random.Random, longest: int = 400) -> str:
    """Prompts start at few places, so that many share a start."""
    return SAMPLE_TEXT.read_text()[chance.choice([0, 500, 900]) :][: chance.randint(5, longest)]


def case_from_run(tokscope: Path, model: str, chance: random.Random) -> Case:
    path, prompt = chance.choice([CHAT, COMPLETIONS]), some_prompt(chance)
    seed, most, temperature = chance.randrange(1000), chance.randint(1, 48), chance.choice([0, 1])
    body = asking(path, prompt, most) | {"seed": seed, "temperature": temperature}
    body |= {"n": chance.choice([1, 1, 1, 3])}
    options = ["run", "-m", model, "-p", prompt, "--top-k", 0, "--top-p", 1]
    options += ["--temp", temperature, "-n", most, *["--chat"] * (path == CHAT)]
    with tempfile.NamedTemporaryFile() as file:
        if chance.random() < 0.5:
            body |= {"stop": chance.choice([" the", "zz"])}
            options += ["--stop", body["stop"]]
        else:
            flag, kind, value = chance.choice(CONSTRAINTS)
            Path(file.name).write_text(json.dumps(value) if kind == "json" else str(value))
            body |= {"structured_outputs": {kind: value}}
            options += [flag, value if kind == "regex" else file.name]
        alone = [run_json(tokscope, *options, "--seed", seed + it) for it in range(body["n"])]
    return Case(path, body, [it["text"] for it in alone])


def cases_from_server(idle: Server, chance: random.Random) -> list[Case]:
    """One of each request that `run` cannot make."""

    def case(path: str, body: Body) -> Case:
        return Case(path, body, ask_all(idle, path, body))

    def greedy(path: str, longest: int = 400) -> Body:
        return asking(path, some_prompt(chance, longest), chance.randint(16, 64)) | {
            "temperature": 0
        }

    cases = [
        case(RESPONSES, greedy(RESPONSES)),
        case(RESPONSES, greedy(RESPONSES) | formatted(RESPONSES, chance.choice(SCHEMAS))),
        case(CHAT, greedy(CHAT) | formatted(CHAT, None)),
        case(CHAT, greedy(CHAT) | {"logit_bias": {chance.randrange(400): 8}}),
        case(COMPLETIONS, greedy(COMPLETIONS) | {"echo": True, "logprobs": 1}),
        case(EMBEDDINGS, {"input": [some_prompt(chance) for _ in range(chance.randint(1, 3))]}),
    ]
    for path in [CHAT, RESPONSES]:
        body = greedy(path, 60) | with_tools(path, TOOLS, chance.choice(["auto", "required", "f"]))
        [answer] = ask_all(idle, path, body)
        cases.append(Case(path, body, [answer]))
        if answer.finish == "tool_calls":
            cases.append(case(path, with_results(path, body, answer, ["ok"] * len(answer.calls))))
    return cases


def damaged(body: Body, chance: random.Random) -> bytes:
    text = json.dumps(body).encode()
    wrong_type = json.dumps(body | {chance.choice(list(body)): [[{"a": 1e300}]]}).encode()
    long = "x " * 9999
    too_long = {"prompt": long, "input": long, "messages": [{"role": "user", "content": long}]}
    return chance.choice(
        [
            text[: chance.randrange(len(text))],
            chance.randbytes(200),
            b'{"stop":' + b"[" * 5000,
            wrong_type,
            json.dumps(body | {key: it for key, it in too_long.items() if key in body}).encode(),
        ]
    )


def abandon(server: Server, case: Case, chance: random.Random) -> None:
    body = case.body | ({} if case.path == EMBEDDINGS else {"stream": chance.random() < 0.5})
    if "stop" in body:
        body |= {key: 300 for key in body if key.startswith("max_")}
        body |= {"ignore_eos": True, "stop": None}
    with closing(server.connect()) as connection:
        connection.request("POST", case.path, json.dumps(body), HEADERS)
        time.sleep(chance.random() * chance.choice([0.01, 0.2]))


def fault_in_answer(server: Server, case: Case, streams: bool) -> str | None:
    body = case.body | ({} if case.path == EMBEDDINGS else {"stream": streams})
    try:
        answers = ask_all(server, case.path, body)
    except (Refusal, WrongAnswer) as error:
        return str(error)
    is_right = case.expected in (answers, [it.text for it in answers])
    return None if is_right else f"{str(answers)[:300]}, not {str(case.expected)[:300]}"


def fault_in_refusal(server: Server, case: Case, kind: str, chance: random.Random) -> str | None:
    path, expected = case.path, 400
    if kind == "malformed":
        data = damaged(case.body, chance)
    elif kind == "too large":
        data, expected = json.dumps(case.body).encode() + b" " * (3 << 20), 413
    elif kind == "with a bad schema":
        path, data = CHAT, encoded(formatted(CHAT, chance.choice(REFUSED)[1]))
    else:
        path, data = CHAT, encoded(chance.choice(list(MUST_BE_REFUSED.values())))
    status, text = server.post(path, data)
    is_right = status == expected and '"error"' in text
    return None if is_right else f"{status} {text[:300]}, for {data[:300]!r}"


def send(server: Server, cases: list[Case], number: int) -> tuple[str, bool, float]:
    """The kind of request, whether its answer was right, and the server's memory afterwards."""
    chance, fault = random.Random(number), None
    [kind], case = chance.choices(list(KINDS), list(KINDS.values())), chance.choice(cases)
    if kind == "abandoned":
        abandon(server, case, chance)
    elif kind in ("whole", "streamed"):
        fault = fault_in_answer(server, case, kind == "streamed")
    else:
        fault = fault_in_refusal(server, case, kind, chance)
    if fault:
        print(f"request {number}, {kind}, {case.path}: {fault}", file=sys.stderr)
    return kind, not fault, server.resident_mib()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="built-in")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    tokscope, model, chance = build(), arguments.model, random.Random(0)
    cases = [case_from_run(tokscope, model, chance) for _ in range(CASES)]
    with serving(tokscope, "-m", model) as idle:
        cases += [case for _ in range(4) for case in cases_from_server(idle, chance)]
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
They mix chats, completions, responses and embeddings, with schemas, regexes, grammars, tools,
`echo` and `logit_bias`. An answer is right if it has OpenAI's shape and is what `tokscope run`
gives for that request alone, or an idle server where `run` has no such request. A broken request
must be refused.

{markdown_table(["What", "Found"], rows)}"""
    publish(arguments.output, text)
    is_flat = memory[3] <= memory[1] * (1 + MOST_GROWTH)
    return 0 if is_flat and all(exercised.values()) and not any(faults.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
