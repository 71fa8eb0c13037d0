"""Judges generated JSON with the jsonschema package, more strictly than Python's defaults would."""

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match

FORMATS = "date date-time duration email hostname ipv4 ipv6 time uri uuid".split()  # noqa: SIM905
# jsonschema silently passes a format whose package is missing. This raises instead.
FORMAT_CHECKER = FormatChecker([])
FORMAT_CHECKER.checkers = {it: Draft202012Validator.FORMAT_CHECKER.checkers[it] for it in FORMATS}


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("an object has a key twice")
    return found


def exact_number(text: str) -> Fraction | int | float:
    """In floats, 0.3 is no multiple of 0.1, and 0.99999999999999999 is not below 1."""
    if re.search(r"[eE][-+]?0*[1-9]\d{3}", text):
        return float(text)
    number = Fraction(text)
    return int(number) if number.denominator == 1 else number


def no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def parse(text: str) -> Any:
    return json.loads(
        text,
        object_pairs_hook=without_duplicates,
        parse_float=exact_number,
        parse_constant=no_constant,
    )


def ecma_pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    r"""In JSON Schema, \d and \w are ASCII, and $ does not match before a last newline."""
    if isinstance(value, str) and not re.search(re.sub(r"\$$", r"\\Z", pattern), value, re.ASCII):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def fault_in(text: str, schema: Any) -> str | None:
    """Why the text is not JSON that fits the schema."""
    try:
        value = parse(text)
    except ValueError as error:
        return str(error)
    draft = validators.validator_for(schema, Draft202012Validator)
    judge = validators.extend(draft, {"pattern": ecma_pattern})
    exact = parse(json.dumps(schema))
    found = best_match(judge(exact, format_checker=FORMAT_CHECKER).iter_errors(value))
    return f"at {found.json_path}, {found.message[:200]}" if found else None
