"""Has models that were trained on tools choose one, read its result, and answer from it.

The prompts must have as many tokens as transformers makes from the model's template.
"""

import argparse
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from scripts.api.answers import CHAT, RESPONSES, Answer, Body, Refusal, ask, expect
from scripts.api.bodies import asking, formatted, with_results, with_tools
from scripts.api.schemas import STRING, integer, record
from scripts.api.shapes import WrongAnswer
from scripts.api.validate import fault_in
from scripts.common import build, machine, markdown_table, publish
from scripts.server import Server, serving

TOKENS = 700
# Plausible, or a model that reasons doubts them and calls again.
DEGREES = {"Oslo": 13, "Lima": 26}
FUNCTIONS = [
    {"name": name, "description": description, "parameters": parameters}
    for name, description, parameters in [
        ("get_stock_price", "Get the price of a stock", record(ticker=STRING)),
        ("get_weather", "Get the current weather in a city", record(city=STRING)),
    ]
]
MARKUP = re.compile(r"</?(think|tool_call|tool_response)>|<\|")


@dataclass
class Model:
    name: str
    cities: list[str]
    reasons: bool

    def request(self, path: str, choice: str = "auto") -> Body:
        question = f"What is the temperature in {' and in '.join(self.cities)} right now?"
        tools = with_tools(path, FUNCTIONS, choice)
        return asking(path, question, TOKENS) | tools | {"temperature": 0}


MODELS = [
    Model("ibm-granite/granite-4.0-350m:Q8_0", ["Oslo", "Lima"], reasons=False),
    Model("HuggingFaceTB/SmolLM3-3B:Q4_K_M", ["Oslo"], reasons=True),
]


def check_parts(answer: Answer, finish: str) -> None:
    expect(answer.finish == finish, f"expected {finish}: {answer}")
    expect(not MARKUP.search(answer.text + answer.reasoning), f"markup is left in {answer}")


def round_trip(server: Server, model: Model, path: str, streams: bool) -> list[Answer]:
    body = model.request(path) | {"stream": streams}
    first = ask(server, path, body)
    check_parts(first, "tool_calls")
    expect(bool(first.reasoning.strip()) == model.reasons, f"wrong reasoning in {first}")
    called = [(it.name, json.loads(it.arguments)) for it in first.calls]
    expect(called == [("get_weather", {"city": it}) for it in model.cities], f"calls {called}")
    results = [json.dumps({"city": it, "celsius": DEGREES[it]}) for it in model.cities]
    second = ask(server, path, with_results(path, body, first, results))
    check_parts(second, "stop")
    expect(all(str(DEGREES[it]) in second.text for it in model.cities), f"unused result: {second}")
    if path == RESPONSES:
        usage = first.last["usage"]
        thought = usage["output_tokens_details"]["reasoning_tokens"]
        expect(bool(thought) == model.reasons and thought < usage["output_tokens"], f"{usage}")
    return [first, second]


def check_prompt(server: Server, model: Model) -> None:
    body = model.request(CHAT)
    found = ask(server, CHAT, body | {"max_completion_tokens": 1}).last["usage"]["prompt_tokens"]
    tokenizer = AutoTokenizer.from_pretrained(model.name.partition(":")[0])
    options: Body = {"tools": body["tools"], "add_generation_prompt": True}
    expected: Any = tokenizer.apply_chat_template(body["messages"], **options)
    expect(found == len(expected["input_ids"]), f"{found} tokens, not {len(expected['input_ids'])}")


def check_choices(server: Server, model: Model) -> None:
    """Each goes against what the model would do."""
    named = ask(server, CHAT, model.request(CHAT, "get_stock_price"))
    expect({it.name for it in named.calls} == {"get_stock_price"}, f"named: {named}")
    if len(model.cities) > 1:
        one = ask(server, CHAT, model.request(CHAT) | {"parallel_tool_calls": False})
        expect(len(one.calls) == 1, f"without parallel calls: {one}")
    none = ask(server, CHAT, model.request(CHAT, "none") | {"max_completion_tokens": 48})
    expect(not none.calls and "<tool_call>" not in none.text, f"none: {none}")


def check_schema(server: Server, model: Model) -> None:
    schema = record(sum=integer())
    body = asking(CHAT, "What is 2 + 3? Answer in JSON.", TOKENS) | formatted(CHAT, schema)
    answer = ask(server, CHAT, body | {"temperature": 0})
    check_parts(answer, "stop")
    expect(not fault_in(answer.text, schema), f"invalid: {answer}")
    expect(bool(answer.reasoning.strip()) == model.reasons, f"wrong reasoning in {answer}")


def check_model(server: Server, model: Model) -> tuple[dict[str, bool], list[Answer]]:
    trips: list[list[Answer]] = []

    def trip(path: str, streams: bool) -> None:
        trips.append(round_trip(server, model, path, streams))
        expect(trips[-1] == trips[0], f"{trips[-1]} differs from {trips[0]}")

    checks = {
        "The prompt is as long as transformers'": lambda: check_prompt(server, model),
        "A round trip in a chat": lambda: trip(CHAT, False),
        "The same, streamed": lambda: trip(CHAT, True),
        "The same in a response": lambda: trip(RESPONSES, False),
        "The same in a streamed response": lambda: trip(RESPONSES, True),
        "`tool_choice` and `parallel_tool_calls`": lambda: check_choices(server, model),
        "A schema, after any reasoning": lambda: check_schema(server, model),
    }
    passed = dict.fromkeys(checks, True)
    for name, check in checks.items():
        try:
            check()
        except (Refusal, WrongAnswer) as error:
            print(f"{model.name}: {name}: {str(error)[:1000]}", file=sys.stderr)
            passed[name] = False
    return passed, trips[0] if trips else []


def transcript(model: Model, answers: list[Answer]) -> str:
    lines = [f"user: {model.request(CHAT)['messages'][0]['content']}"]
    for answer in answers:
        words = answer.reasoning.split()
        lines += [f"reasoning, {len(words)} words: {' '.join(words[:16])} …"] * bool(words)
        lines += [f"call: {it.name} {it.arguments}" for it in answer.calls]
        lines += [f"answer: {answer.text}"] * bool(answer.text)
    return "\n".join([f"## {model.name}", "", "```text", *lines, "```", ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the models whose names match this")
    parser.add_argument("-o", "--output", type=Path, help="also write the report here")
    arguments = parser.parse_args()
    tokscope, columns, transcripts = build(), [], []
    models = [it for it in MODELS if re.search(arguments.k, it.name)]
    for model in models:
        with serving(tokscope, "-m", model.name, "-c", 4096) as server:
            passed, answers = check_model(server, model)
        columns.append(passed)
        transcripts.append(transcript(model, answers))
    rows = [[name, *("Yes" if it[name] else "No" for it in columns)] for name in columns[0]]
    numbers = ", ".join(f"{it} for {city}" for city, it in DEGREES.items())
    text = f"""# Tools, with real models

`python -m scripts.checks.check_tools` on {machine(tokscope)}.
In a round trip the model, decoding greedily, picks one of two tools by itself, and its answer must
hold the numbers that the tool gave: {numbers}.

{markdown_table(["Check", *(it.name for it in models)], rows)}"""
    publish(arguments.output, "\n".join([text, *transcripts]))
    return 0 if all(all(it.values()) for it in columns) else 1


if __name__ == "__main__":
    sys.exit(main())
