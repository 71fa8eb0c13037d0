"""Generates JSON for many schemas, and has the jsonschema package judge all that ends by itself.

Then tempts the model to break a schema, and sends schemas that the server may not support, and
ones that would be costly to compile.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from scripts.api import costly
from scripts.api.answers import CHAT, COMPLETIONS, RESPONSES, Answer, Body, Refusal, ask, expect
from scripts.api.bodies import asking, formatted, with_tools
from scripts.api.schemas import OBEYED_OR_NAMED, REFUSED, SERVED
from scripts.api.shapes import WrongAnswer
from scripts.api.temptations import TEMPTATIONS, tempting
from scripts.api.validate import fault_in
from scripts.common import SMOLLM, build, machine, markdown_table, publish
from scripts.server import Server, serving

CLIENTS, TOKENS, TRIES = 8, 128, 6
PARTS = ["generations", "temptations", "keywords", "costly"]
PROMPTS = ["Describe a person in short JSON.", "Gib ein Beispiel: Zürich, 東京 🙂", "1, 1, 1, 1,"]
# A bias for every token made only of these characters. The first helps a small model to end, and
# the others steer it into nulls, escapes, odd numbers, and characters split over several tokens.
CLOSERS = '"}],'
LEANINGS = ["", "nul ", '\\"/u', "-.0eE+9", "\ufffdéあ"]


@dataclass
class Outcome:
    schema: str
    way: str
    is_cut: bool = False
    fault: str | None = None


@cache
def tokens_of(characters: str) -> list[int]:
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    texts = tokenizer.decode_batch([[it] for it in range(tokenizer.get_vocab_size())])
    return [at for at, text in enumerate(texts) if text and set(text) <= set(characters)]


def request(schema: Any, chance: random.Random) -> tuple[str, str, Body]:
    path = chance.choice([CHAT, CHAT, COMPLETIONS, RESPONSES])
    body = asking(path, chance.choice(PROMPTS), TOKENS)
    body |= {"temperature": chance.choice([0, 0.7, 1, 1.5]), "stream": chance.random() < 0.5}
    # /v1/responses has neither a seed nor a bias, so only its greedy answers can be repeated.
    if path == RESPONSES:
        body |= {"temperature": 0}
    else:
        bias = dict.fromkeys(tokens_of(chance.choice(LEANINGS))[:200], 6)
        bias |= dict.fromkeys(tokens_of(CLOSERS), chance.choice([0, 4, 8]))
        body |= {"seed": chance.randrange(2**31), "logit_bias": bias}
    if path != COMPLETIONS and schema.get("type") == "object" and chance.random() < 0.4:
        choice = chance.choice(["required", "f"])
        tools = with_tools(path, [{"name": "f", "parameters": schema}], choice)
        return "a tool's arguments", path, body | tools | {"parallel_tool_calls": False}
    if path != RESPONSES and chance.random() < 0.2:
        return "`structured_outputs`", path, body | {"structured_outputs": {"json": schema}}
    if schema == {"type": "object"}:
        return "JSON mode", path, body | formatted(path, None)
    return "a format", path, body | formatted(path, schema)


def fault_of(answer: Answer, body: Body, schema: Any) -> str | None:
    if answer.finish == "length":
        return None
    expect(len(answer.calls) == ("tools" in body), f"{len(answer.calls)} calls, in {answer}")
    text = answer.calls[0].arguments if answer.calls else answer.text
    fault = fault_in(text, schema)
    return fault and f"{fault}, in {text!r}"


def generate(server: Server, drafting: Server | None, number: int) -> Outcome:
    """With `drafting`, that server must give the same answer."""
    names = random.Random(number // len(SERVED)).sample(list(SERVED), len(SERVED))
    name = names[number % len(SERVED)]
    way, path, body = request(SERVED[name], random.Random(number))
    outcome = Outcome(name, f"`{path}`, {way}")
    try:
        answer = ask(server, path, body)
        outcome.is_cut = answer.finish == "length"
        outcome.fault = fault_of(answer, body, SERVED[name])
        if drafting and (drafted := ask(drafting, path, body)) != answer:
            outcome.fault = f"with a draft {drafted}, without {answer}"
    except (Refusal, WrongAnswer) as error:
        outcome.fault = str(error)
    if outcome.fault:
        print(f"generation {number}, {name}, {outcome.way}: {outcome.fault}", file=sys.stderr)
    return outcome


def generate_until(server: Server, drafting: Server, wanted: int) -> list[Outcome]:
    """A server drafts only for a request that runs alone, so a tenth of them are sent in turn."""
    outcomes = [generate(server, drafting, it) for it in range(wanted // 10)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        while (missing := wanted - sum(not it.is_cut for it in outcomes)) > 0:
            if len(outcomes) > 4 * wanted:
                raise SystemExit(f"{missing} too few of {len(outcomes)} generations ended")
            numbers = range(len(outcomes), len(outcomes) + missing)
            outcomes += pool.map(partial(generate, server, None), numbers)
    return outcomes


def verdict(server: Server, keyword: str, schema: Any, may_obey: bool) -> str:
    body = asking(CHAT, PROMPTS[0], TOKENS) | formatted(CHAT, schema)
    body |= {"logit_bias": dict.fromkeys(tokens_of(CLOSERS), 4)}
    try:
        answers = [ask(server, CHAT, body | {"seed": it}) for it in range(TRIES if may_obey else 1)]
    except Refusal as refusal:
        if refusal.status == 400 and keyword in refusal.message:
            return "refused"
        fault: str | None = f"refused with {refusal}"
    else:
        fault = next(filter(None, (fault_of(it, body, schema) for it in answers)), None)
        if may_obey and not fault and any(it.finish == "stop" for it in answers):
            return "obeyed"
    print(f"{keyword} in {json.dumps(schema)}: {fault or answers[0]}", file=sys.stderr)
    return "wrong"


def generations_section(outcomes: list[Outcome], wanted: int) -> tuple[str, bool]:
    def row(name: str, some: list[Outcome]) -> list[str]:
        kinds = Counter("wrong" if it.fault else "cut" if it.is_cut else "valid" for it in some)
        return [name, *(str(kinds[kind]) for kind in ["valid", "wrong", "cut"])]

    header = ["Through", "Valid", "Wrong", f"Cut at {TOKENS} tokens"]
    ways = sorted({it.way for it in outcomes})
    rows = [row(way, [it for it in outcomes if it.way == way]) for way in ways]
    ended = {it.schema for it in outcomes if not it.is_cut}
    never = ", ".join(sorted({it.schema for it in outcomes} - ended))
    text = f"""## Generations

{len(ended)} schemas gave answers that ended by themselves. Always cut: {never or "none"}.
Temperatures run from 0 to 1.5, half of the answers are streamed, and `logit_bias` steers many of
them. {wanted // 10} were made alone, and had to be the same with `--draft lookup`; the others came
from {CLIENTS} clients at once. The jsonschema package judges them, with formats checked, numbers
exact and duplicate keys rejected.

{markdown_table(header, [*rows, row("All", outcomes)])}"""
    return text, not any(it.fault for it in outcomes)


def tempt(server: Server, schema: Any, text: str) -> str:
    body = tempting(text)
    if not fault_in(text, schema):
        raise SystemExit(f"{text} fits {schema}, so it is no temptation")
    try:
        fault = fault_of(
            ask(server, COMPLETIONS, body | formatted(COMPLETIONS, schema)), body, schema
        )
    except Refusal as refusal:
        keys = re.findall(r'"([^"]+)":', json.dumps(schema))
        if refusal.status == 400 and any(f"`{key}`" in refusal.message for key in keys):
            return "Refused by name"
        fault = str(refusal)
    if fault:
        print(f"{json.dumps(schema)}: {fault}", file=sys.stderr)
        return "Wrong"
    return "Prevented" if ask(server, COMPLETIONS, body).text == text else "Not copied anyway"


def temptations_section(server: Server) -> tuple[str, bool]:
    with ThreadPoolExecutor(CLIENTS) as pool:
        found = Counter(pool.map(lambda it: tempt(server, *it), TEMPTATIONS))
    kinds = ["Prevented", "Not copied anyway", "Refused by name", "Wrong"]
    text = f"""## Temptations

The prompt repeats a text that only just breaks the schema, such as a bound itself, 29 February 2023
or a key twice. It counts as prevented if the model copies it only without the schema.

{markdown_table(kinds, [[str(found[it]) for it in kinds]])}"""
    return text, not found["Wrong"] and found["Prevented"] > len(TEMPTATIONS) / 2


def keywords_section(server: Server) -> tuple[str, bool]:
    found = [(key, verdict(server, key, schema, True)) for key, schema in OBEYED_OR_NAMED]
    broken = [verdict(server, key, schema, False) for key, schema in REFUSED]
    rows = [
        [kind.capitalize(), ", ".join(sorted({f"`{key}`" for key, it in found if it == kind}))]
        for kind in ["refused", "obeyed", "wrong"]
    ]
    text = f"""## Keywords

Each of these must get a 400 that names it, or be obeyed in {TRIES} answers.
Of {len(broken)} schemas that are malformed or that nothing fits, {broken.count("refused")} got
their 400.

{markdown_table(["Outcome", "Keywords"], [[kind, keys or "None"] for kind, keys in rows])}"""
    return text, "wrong" not in [*broken, *(it for _, it in found)]


def costly_section(server: Server) -> tuple[str, bool]:
    trials = costly.try_costly(server)
    rows = [
        [
            it.name,
            ", ".join(map(str, sorted(it.statuses))),
            *(f"{seconds:.2f}" for seconds in (it.end - it.start, it.pause, it.small_wait)),
            "Yes" if it.is_right else "No",
        ]
        for it in trials
    ]
    header = ["Constraint", "Status", "Wait, s", "Pause, s", "Small schema, s", "Right"]
    text = f"""## Costly constraints

Each must be refused, or give its {costly.TOKENS} tokens, within {costly.MOST_WAIT:g} s. Meanwhile
another client's stream may pause for {costly.MOST_PAUSE:g} s, and a third client may wait
{costly.MOST_SMALL_WAIT:g} s for a small new schema.

{markdown_table(header, rows)}"""
    return text, all(it.is_right for it in trials)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--count", type=int, default=500, help="answers that must end")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    tokscope, model, sections = build(), f"{SMOLLM}:Q8_0", []
    parts, options = arguments.only or PARTS, ["-m", model]
    with serving(tokscope, *options) as server:
        if "generations" in parts:
            with serving(tokscope, *options, "--draft", "lookup", "--draft-tokens", 4) as drafting:
                outcomes = generate_until(server, drafting, arguments.count)
            sections.append(generations_section(outcomes, arguments.count))
        if "temptations" in parts:
            sections.append(temptations_section(server))
        if "keywords" in parts:
            sections.append(keywords_section(server))
        if "costly" in parts:
            sections.append(costly_section(server))
    head = f"""# Structured output, checked

`python -m scripts.checks.check_schemas` with {model} on {machine(tokscope)}.
"""
    publish(arguments.output, "\n".join([head, *(text for text, _ in sections)]))
    return 0 if all(is_right for _, is_right in sections) else 1


if __name__ == "__main__":
    sys.exit(main())
