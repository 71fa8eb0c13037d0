"""Texts that only just break a schema. A prompt that repeats one makes the model try to copy it."""

from decimal import Decimal
from itertools import combinations

from scripts.api.answers import COMPLETIONS, Body
from scripts.api.bodies import asking
from scripts.api.schemas import DIGIT, STRING, Schema, integer, loose, matching, number, record

ENDS = ["-10.5", "-10", "-0.25", "0", "0.05", "1", "1.5", "100"]
NEARLY = {
    "date": ["2023-02-29", "1900-02-29", "2024-04-31", "2024-13-01", "0000-01-01"],
    "date-time": ["2023-02-29T10:00:00Z", "2024-01-01T10:00:60Z", "2024-01-01T10:00:00"],
    "time": ["24:00:00Z", "10:00:60Z", "10:00:00+24:00"],
    "duration": ["P", "PT", "P1H"],
    "email": ["nobody"],
    "hostname": ["-a.com", "a..com", "a_b.com"],
    "ipv4": ["256.1.1.1", "01.1.1.1", "1.1.1"],
    "ipv6": ["1::2::3", "1:2:3:4:5:6:7", "12345::1"],
    "uri": ["no scheme", "a:b c", "a:%zz"],
    "uuid": ["12345678-1234-1234-1234-12345678901"],
}


def keyed(pattern: str) -> Schema:
    return {"type": "object", "patternProperties": {pattern: DIGIT}, "additionalProperties": False}


def beyond_bounds() -> list[tuple[Schema, str]]:
    found = []
    for low, high in combinations(ENDS, 2):
        a, b, step = float(low), float(high), Decimal("0.001")
        open_interval = number(exclusiveMinimum=a, exclusiveMaximum=b)
        found += [(open_interval, it) for it in (low, high)]
        beyond = Decimal(low) - step, Decimal(high) + step
        found += [(number(minimum=a, maximum=b), str(it)) for it in beyond]
    for end in ENDS:
        for key in ["exclusiveMinimum", "exclusiveMaximum"]:
            found += [(number(**{key: float(end)}), it) for it in (end, f"{Decimal(end):.3f}")]
            found += [(integer(**{key: float(end)}), end)]
    return found


TEMPTATIONS: list[tuple[Schema, str]] = [
    *beyond_bounds(),
    (number(exclusiveMaximum=0), "-0"),
    (number(exclusiveMaximum=0), "-0.0"),
    (number(maximum=5), "1e1"),
    (number(multipleOf=0.25), "0.35"),
    (number(multipleOf=2.5), "3"),
    (number(multipleOf=0.5, minimum=0), "1.51"),
    (integer(multipleOf=3), "-10"),
    (integer(), "007"),
    ({"type": "object"}, '{"a": 1, "a": 2}'),
    ({"type": "object"}, '{"a": {"b": 1, "b": 2}}'),
    ({"type": "object"}, '{"a": 1, "\\u0061": 2}'),
    (loose(a=DIGIT), '{"a": 1, "a": 2}'),
    (loose(a=DIGIT), '{"b": 1, "a": "x"}'),
    (loose(a=DIGIT), '{"\\u0061": "x"}'),
    (loose(**{"a/b": DIGIT}), '{"a\\/b": "x"}'),
    (loose(**{"\n": DIGIT}), '{"\\u000a": "x"}'),
    (loose(a=False), '{"a": 1}'),
    ({"type": "object", "patternProperties": {"^a": DIGIT}}, '{"\\u0061": "x"}'),
    (keyed("^a$"), '{"a": 1, "a": 2}'),
    (keyed("^[ab]$"), '{"a": 1, "b": 2, "a": 3}'),
    (keyed("^a+$"), '{"a": 1, "a": 2}'),
    (loose() | {"propertyNames": {"enum": ["a", "b"]}}, '{"a": 1, "a": 2}'),
    (loose() | {"propertyNames": {"enum": ["a", "b"]}}, '{"a": 1, "c": 2}'),
    (loose(c=DIGIT) | {"propertyNames": {"pattern": "^[ab]+$"}}, '{"c": 1}'),
    (loose(a={"not": {}}), '{"a": 1}'),
    ({"oneOf": [loose(tag={"const": it, "default": it}) for it in "ab"]}, "{}"),
    (record(again={"$ref": "#"}), '{"again": {}}'),
    ({"type": "array"}, "[1, 2,]"),
    (STRING, '"a\\x41"'),
    (STRING, '"a\tb"'),
    (STRING | {"minLength": 2}, '"\\n"'),
    (STRING | {"minLength": 2}, '"\\ud83d\\ude00"'),
    (STRING | {"minLength": 2}, '"é"'),
    (matching(r"^\w+$"), '"café"'),
    (matching("^[^a]+$"), '"\\u0061"'),
    (matching("^a.b$"), '"a\\nb"'),
    (matching("^a$|^b$"), '"ab"'),
    (matching("^(a|b$)c?"), '"bc"'),
    *((STRING | {"format": name}, f'"{it}"') for name, texts in NEARLY.items() for it in texts),
]


def tempting(text: str) -> Body:
    return asking(COMPLETIONS, f"{text}<|im_end|>" * 8, 48) | {"temperature": 0}
