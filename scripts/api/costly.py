"""Sends constraints that are huge, deep or slow, while two other clients note every delay."""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import count, pairwise
from threading import Event
from typing import Any

from scripts.api.answers import CHAT, COMPLETIONS, Body, Refusal, ask, expect
from scripts.api.bodies import asking, formatted, with_tools
from scripts.api.schemas import DIGIT, NULL, STRING, array, integer, matching, record, ref
from scripts.api.shapes import check_shape
from scripts.server import HEADERS, Server

# In seconds: the wait for the answer, for another client's next token, and for a small schema.
MOST_WAIT, MOST_PAUSE, MOST_SMALL_WAIT = 5.0, 1.0, 3.0
TOKENS, FLOOD = 24, 8


def doubling(join: Callable[[Any], Any], levels: int = 40) -> Any:
    """Each definition uses the one before it twice."""
    definitions = {f"d{it + 1}": join(ref(f"d{it}")) for it in range(levels)}
    return ref(f"d{levels}") | {"$defs": definitions | {"d0": DIGIT}}


def constraint(**kind: Any) -> Body:
    return {"structured_outputs": kind}


def schema(value: Any) -> Body:
    return formatted(CHAT, value)


# Python cannot write JSON this deep, so `encoded` puts it in place of its name.
DEEP = '{"items":' * 20_000 + "{}" + "}" * 20_000
PRIMES = [101, 103, 107, 109, 113, 127, 131, 137]
CHAIN = {f"d{it}": array(ref(f"d{it + 1}"), 1) for it in range(15_000)} | {"d15000": NULL}
EITHER = [{"anyOf": [{"required": [f"{key}{it}"]} for key in "ab"]} for it in range(30)]
WORDS = [f"{it * 2654435761 % 2**32:x}" for it in range(140_000)]


MUST_BE_REFUSED: dict[str, Body] = {
    "enum of 140,000": schema({"enum": WORDS}),
    "40,000 properties": schema(record(**dict.fromkeys(WORDS[:40_000], NULL))),
    "20,000 levels": schema("DEEP"),
    "chain of 15,000 $refs": schema(ref("d0") | {"$defs": CHAIN}),
    "allOf of 30 anyOfs": schema({"type": "object", "allOf": EITHER}),
    "the same as a tool": with_tools(CHAT, [{"name": "f", "parameters": {"allOf": EITHER}}], "f"),
    "regex of 50,000 levels": constraint(regex="(" * 50_000 + "a" + ")" * 50_000),
    "grammar of 50,000 levels": constraint(grammar="start: " + "(" * 50_000 + '"a"' + ")" * 50_000),
    "grammar of 60,000 rules": constraint(
        grammar="start: r0\nr60000: /a/\n"
        + "".join(f'r{it}: "a" r{it + 1}\n' for it in range(60_000))
    ),
}
# A clever compiler can serve these, but it must be as quick as a refusal.
MAY_BE_SERVED: dict[str, Body] = {
    "doubling $refs": schema(doubling(lambda it: record(a=it, b=it))),
    "doubling allOf": schema(doubling(lambda it: {"allOf": [it, it]})),
    "doubling anyOf": schema(doubling(lambda it: {"anyOf": [array(it, 1), array(it, 2)]})),
    "oneOf of 2,000": schema({"oneOf": [record(tag={"const": it}) for it in WORDS[:2000]]}),
    "two enums of 4,000": schema({"allOf": [{"enum": WORDS[it:][:4000]} for it in (0, 3999)]}),
    "3,000 optional keys": schema({"properties": dict.fromkeys(WORDS[:3000], True)}),
    "a billion items": schema(array(DIGIT, 10**9, 2 * 10**9)),
    "a billion characters": schema(STRING | {"minLength": 10**9, "maxLength": 2 * 10**9}),
    "bounds of 1e308": schema({"type": "number", "minimum": 1e-308, "maximum": 1e308}),
    "multiple of a large prime": schema(integer(multipleOf=2**31 - 1, minimum=1, maximum=10**12)),
    "coprime patterns": schema({"allOf": [matching(f"^(a{{{it}}})+$") for it in PRIMES]}),
    "patterns that exclude each other": schema(
        {"allOf": [matching(f"^[ab]*{it}[ab]{{40}}$") for it in "ab"]}
    ),
    "nested repeats": constraint(regex="(((a{1,999}){1,999}){1,999}){999}b"),
    "exponential automaton": constraint(regex="(.*[a-m].{40}){20}"),
    "20,000 unicode classes": constraint(regex=r"\w?\p{L}?" * 10_000),
    "choice of 100,000": constraint(choice=WORDS[:100_000]),
    "ambiguous grammar": constraint(grammar='start: s "\\u0001"\ns: s s s | s s | /[a-z ]/ |'),
    "200 ambiguous rules": constraint(
        grammar='start: r0 "\\u0001"\n'
        + "".join(f"r{it}: r{(it + 1) % 200} r{it * 7 % 200} | /./\n" for it in range(200))
    ),
    "doubling terminals": constraint(
        grammar='start: T40\nT0: "a"\n' + "".join(f"T{it + 1}: T{it} T{it}\n" for it in range(40))
    ),
    "repeated rule": constraint(grammar='start: (("a" | "b"){1,99999}){99999}'),
    "a schema inside a grammar": constraint(
        grammar=f"start: %json {json.dumps({'allOf': EITHER})}"
    ),
}


@dataclass
class Trial:
    name: str
    statuses: set[int]
    allowed: set[int]
    start: float
    end: float
    pause: float = 0
    small_wait: float = 0

    @property
    def is_right(self) -> bool:
        is_quick = self.end - self.start <= MOST_WAIT
        stalls = self.pause > MOST_PAUSE or self.small_wait > MOST_SMALL_WAIT
        return self.statuses <= self.allowed and is_quick and not stalls


def encoded(fields: Body) -> bytes:
    body = asking(CHAT, "Write something.", TOKENS) | {"seed": 1} | fields
    return json.dumps(body, separators=(",", ":")).replace('"DEEP"', DEEP).encode()


def streamed_tokens(server: Server) -> Iterator[object]:
    body = asking(COMPLETIONS, "Once", 500) | {"ignore_eos": True, "stream": True}
    while True:
        with closing(server.connect()) as connection:
            connection.request("POST", COMPLETIONS, json.dumps(body), HEADERS)
            response = connection.getresponse()
            expect(response.status == 200, f"another client's stream got {response.status}")
            yield from response


def small_answers(server: Server) -> Iterator[object]:
    """Each schema is new, so that no cache can answer for the compiler."""
    for value in count():
        body = asking(COMPLETIONS, "N:", TOKENS) | formatted(COMPLETIONS, {"const": value})
        try:
            text = ask(server, COMPLETIONS, body).text
        except Refusal as refusal:
            text = str(refusal)
        expect(text.strip() == str(value), f"another client's small schema got {text}")
        yield text


def times_of(events: Iterator[object], done: Event) -> list[float]:
    times = [time.monotonic()]
    for _ in events:
        times.append(time.monotonic())
        if done.is_set():
            break
    return times


def longest_gap(times: list[float], trial: Trial) -> float:
    return max(b - a for a, b in pairwise(times) if b >= trial.start and a <= trial.end)


def trial(server: Server, name: str, bodies: list[bytes], allowed: set[int]) -> Trial:
    start = time.monotonic()
    with ThreadPoolExecutor(len(bodies)) as pool:
        answers = list(pool.map(lambda body: server.post(CHAT, body), bodies))
    found = Trial(name, {status for status, _ in answers}, allowed, start, time.monotonic())
    for status, text in answers:
        shape = "CreateChatCompletionResponse" if status == 200 else "ErrorResponse"
        check_shape(shape, json.loads(text))
    return found


def try_costly(server: Server) -> list[Trial]:
    """The first trial has nothing costly, and shows the delays that the machine itself causes."""
    plan = [("none", [encoded({"ignore_eos": True})], {200})]
    plan += [(name, [encoded(it)], {400}) for name, it in MUST_BE_REFUSED.items()]
    plan += [(name, [encoded(it)], {200, 400}) for name, it in MAY_BE_SERVED.items()]
    flood = [encoded(schema({"allOf": EITHER[it:]})) for it in range(FLOOD)]
    plan += [(f"{FLOOD} allOfs of anyOfs at once", flood, {400, 429})]
    done = Event()
    with ThreadPoolExecutor(2) as pool:
        others = [
            pool.submit(times_of, it(server), done) for it in (streamed_tokens, small_answers)
        ]
        try:
            time.sleep(1)
            trials = [trial(server, *it) for it in plan]
        finally:
            done.set()
    tokens, smalls = (it.result() for it in others)
    for it in trials:
        it.pause, it.small_wait = longest_gap(tokens, it), longest_gap(smalls, it)
    return trials
