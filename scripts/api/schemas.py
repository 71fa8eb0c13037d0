"""Schemas that the server must serve, and ones that it must either obey or refuse by name."""

import json
from datetime import date, datetime
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field

from scripts.api.validate import FORMATS

Schema = dict[str, Any]
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
BOOLEAN, NULL, STRING = {"type": "boolean"}, {"type": "null"}, {"type": "string"}
WORD = STRING | {"maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties: Any) -> Schema:
    """An object with exactly these keys."""
    return loose(**properties) | {"required": list(properties), "additionalProperties": False}


def loose(**properties: Any) -> Schema:
    return {"type": "object", "properties": properties}


def array(items: Any, least: int = 0, most: int = 3) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def integer(**bounds: float) -> Schema:
    return {"type": "integer"} | bounds


def number(**bounds: float) -> Schema:
    return {"type": "number"} | bounds


def matching(pattern: str) -> Schema:
    return STRING | {"pattern": pattern}


def ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


class Priority(IntEnum):
    LOW = 1
    HIGH = 10


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    tricks: list[Annotated[str, Field(max_length=8)]] = Field(max_length=2)


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    priority: Priority = Priority.LOW


class Event(BaseModel):
    id: UUID
    when: datetime | date
    place: tuple[Annotated[float, Field(ge=-90, le=90)], bool] | None


class Folder(BaseModel):
    name: str = Field(pattern=r"^\w{1,8}$", description="A name", examples=["src"])
    parent: "Folder | None" = None
    sizes: dict[str, int] = {}


ZOD = json.loads((Path(__file__).parent / "node/zod_schemas.json").read_text())
# The keyword for which each of these may be refused.
ZOD_KEYWORDS = {"zod record": "propertyNames", "zod map": "propertyNames", "zod affixes": "format"}
NESTED = record(a=record(b=array(record(c=array(array(DIGIT, 1, 2), 1, 2), d=WORD), 1, 2)))
SERVED: dict[str, Schema] = {
    "anything": {},
    "any object": {"type": "object"},
    "empty object": record(),
    "free text": record(name=STRING, age=integer(), height=number()),
    "nested": NESTED,
    "optional keys": loose(a=DIGIT, b=BOOLEAN, c=NULL) | {"additionalProperties": False},
    "open object": loose(name=WORD, age=DIGIT) | {"required": ["age"]},
    "typed extra keys": loose(id=WORD) | {"required": ["id"], "additionalProperties": DIGIT},
    "map": {"type": "object", "additionalProperties": BOOLEAN},
    "required without properties": {"type": "object", "required": ["x", "y"]},
    "required extra key": {"type": "object", "required": ["x"], "additionalProperties": DIGIT},
    "forbidden key": loose(name=False, age=True) | {"required": ["age"]},
    "no type": {"properties": {"a": DIGIT}, "required": ["a"], "maxLength": 3, "maxItems": 1},
    "keys that are keywords": record(**{"not": DIGIT, "$ref": BOOLEAN, "x-guidance": NULL}),
    "odd keys": record(**{"": DIGIT, 'a"b\\': NULL, "名前": WORD, "🙂\n": BOOLEAN, "a/~b": DIGIT}),
    "keys that start alike": loose(a=DIGIT, ab=NULL, abc=BOOLEAN) | {"required": ["abc"]},
    "annotations": record(a=DIGIT | {"default": {"not": 1}, "deprecated": True, "$comment": "if"}),
    "list of types": array({"type": ["integer", "null", "string"], "maximum": 5, "maxLength": 2}),
    "mixed enum": array({"enum": [1, -2.5, "1", None, True, [1, "a"], {"a": {}}, ""]}, 3),
    "enum and type": array({"type": "string", "enum": ["a", 1, "abcd"], "maxLength": 2}, 2),
    "unicode enum": record(a={"enum": ["Zürich", "東京", "🙂🙃", "\x00\t", "\u2028", "\x7f"]}),
    "special tokens' names": record(a={"enum": ["<|im_end|>", "</tool_call>", "<think>"]}),
    "long enum": record(a={"enum": [f"item {it}" for it in range(300)]}),
    "const": record(a={"const": {"not": [1.5, None, "é"], "$ref": "#"}}, b={"const": 2**53 - 1}),
    "string lengths": array(STRING | {"minLength": 2, "maxLength": 3}, 2),
    "one character": array(STRING | {"minLength": 1, "maxLength": 1}, 4, 4),
    "pattern": record(a=matching(r"^[A-Z]{2}-\d{3}$"), b=matching(r"^(\w{1,3}\.){2}$")),
    "unanchored pattern": record(a=matching("[0-9]x") | {"maxLength": 6}),
    "half-anchored pattern": array(matching("^a|b$") | {"maxLength": 3}, 2),
    "pattern that needs escapes": record(a=matching(r'^"\\[\n\t]{1,2}[^a-z]{2}$')),
    "unicode pattern": record(a=matching("^[α-ω]{2}[一-龥].$")),
    "integer bounds": record(a=integer(minimum=-105, maximum=-17), b=integer(minimum=999)),
    "exclusive bounds": array(integer(exclusiveMinimum=-1, exclusiveMaximum=2), 3),
    "fractional bounds of an integer": array(integer(minimum=-2.5, maximum=-0.5), 3),
    "number bounds": array(number(minimum=-0.25, maximum=0.125), 2),
    "open interval": array(number(exclusiveMinimum=0, exclusiveMaximum=1), 2),
    "narrow interval": array(number(exclusiveMinimum=1.5, maximum=1.51), 2),
    "negative interval": array(number(minimum=-10.5, exclusiveMaximum=-10), 2),
    "large bounds": array(integer(minimum=10**15 - 1, maximum=10**15 + 1), 1, 1),
    "multiple": array(integer(multipleOf=7, minimum=-50, maximum=500), 3),
    "fractional multiple": array(number(multipleOf=0.25, minimum=0, maximum=10), 3),
    "cents": record(price=number(multipleOf=0.01, exclusiveMinimum=0, maximum=100)),
    "tuple": {"type": "array", "prefixItems": [WORD, DIGIT, BOOLEAN], "items": False},
    "tuple with a tail": array(NULL, 3, 4) | {"prefixItems": [DIGIT, {"const": "x"}]},
    "empty array": record(a=array(DIGIT, 0, 0)),
    "$ref": record(a=ref("b"), c=array(ref("b"))) | {"$defs": {"b": ref("d"), "d": DIGIT}},
    "$ref with siblings": record(a=ref("b") | {"minimum": 7}) | {"$defs": {"b": DIGIT}},
    "escaped $ref": record(a=ref("b~1c%20d")) | {"$defs": {"b/c d": DIGIT}},
    "$ref to a property": record(a=DIGIT, b={"$ref": "#/properties/a"}),
    "linked list": record(value=DIGIT, next={"$ref": "#"}) | {"required": ["value"]},
    "mutual recursion": ref("a")
    | {"$defs": {"a": record(b=array(ref("b"), 0, 2)), "b": {"anyOf": [DIGIT, ref("a")]}}},
    "anyOf": array({"anyOf": [record(a=DIGIT), record(a=WORD, b=NULL), DIGIT]}, 2),
    "anyOf with siblings": record(a=DIGIT | {"anyOf": [{"maximum": 0}, {"minimum": 8}]}),
    "oneOf of types": array({"oneOf": [WORD, DIGIT, NULL]}, 2),
    "oneOf with a tag": {"oneOf": [record(tag={"const": it}, value=DIGIT) for it in "ab"]},
    "allOf of objects": {
        "allOf": [loose(a=DIGIT) | {"required": ["a"]}, record(a={"minimum": 5}, b=NULL)]
    },
    "allOf of multiples": array({"allOf": [integer(multipleOf=it) for it in (4, 6)]}, 1, 2),
    "allOf of patterns": record(a={"allOf": [matching("^[a-c]{3}$"), matching("cb")]}),
    "draft-07 definitions": DRAFT_7
    | record(a={"$ref": "#/definitions/b"})
    | {"definitions": {"b": array(DIGIT, 1)}},
    "draft-07 tuple": DRAFT_7
    | record(a={"type": "array", "items": [DIGIT, NULL], "additionalItems": False, "minItems": 2}),
    **{f"format {it}": record(value=STRING | {"format": it}) for it in FORMATS},
    **{f"pydantic {it.__name__}": it.model_json_schema() for it in (Owner, Event, Folder)},
    **{name: it for name, it in ZOD.items() if name.split(",")[0] not in ZOD_KEYWORDS},
}

# Each is written so that a server that ignored the keyword would soon break it.
ONE = {"const": 1}
OBEYED_OR_NAMED: list[tuple[str, Schema]] = [
    ("const", {"const": 2**53 + 1}),
    ("not", {"enum": [1, 2, 3], "not": {"enum": [1, 2]}}),
    ("if", DIGIT | {"if": {"maximum": 8}, "then": False}),
    ("uniqueItems", array({"enum": [1, 2, 3]}, 3) | {"uniqueItems": True}),
    ("contains", array(DIGIT, 1, 1) | {"contains": {"const": 7}}),
    ("unevaluatedItems", {"type": "array", "minItems": 1, "unevaluatedItems": {"const": 7}}),
    ("unevaluatedProperties", {"type": "object", "unevaluatedProperties": False}),
    ("dependentRequired", loose() | {"required": ["a"], "dependentRequired": {"a": ["zq"]}}),
    ("dependentSchemas", record(a=DIGIT) | {"dependentSchemas": {"a": record(a={"const": 7})}}),
    ("dependencies", DRAFT_7 | loose() | {"required": ["a"], "dependencies": {"a": ["zq"]}}),
    ("propertyNames", {"type": "object", "propertyNames": {"pattern": "^zq$"}}),
    ("patternProperties", {"type": "object", "patternProperties": {"": {"const": 7}}}),
    ("minProperties", loose(a=ONE, b=ONE) | {"additionalProperties": False, "minProperties": 2}),
    ("minProperties", {"type": "object", "additionalProperties": ONE, "minProperties": 4}),
    ("maxProperties", loose(a=ONE, b=ONE) | {"additionalProperties": False, "maxProperties": 1}),
    ("oneOf", {"oneOf": [DIGIT, integer(minimum=0, maximum=8)]}),
    ("oneOf", {"oneOf": [number(minimum=1, maximum=2), integer(minimum=1, maximum=2)]}),
    ("pattern", matching("^(?=.*7)[0-9]{2}$")),
    ("pattern", matching(r"^([a-z])\1$")),
    ("pattern", matching(r"^a\b.$")),
    ("$dynamicRef", {"$dynamicRef": "#a", "$defs": {"a": ONE | {"$dynamicAnchor": "a"}}}),
    ("uniqueItems", record(a={"anyOf": [array({"enum": [1, 2, 3]}, 3) | {"uniqueItems": True}]})),
    *((key, ZOD[f"{name}, draft-7"]) for name, key in ZOD_KEYWORDS.items()),
]
# These are malformed, or nothing fits them, so only a refusal is right. It names the key, if any.
REFUSED: list[tuple[str, Any]] = [
    ("type", {"type": "text"}),
    ("minLength", STRING | {"minLength": "3"}),
    ("pattern", matching("(a")),
    ("multipleOf", integer(multipleOf=0)),
    ("$ref", ref("missing")),
    ("$ref", {"$ref": "another.json"}),
    ("", {"$ref": "#"}),
    ("", {"enum": []}),
    ("", record(a=False)),
    ("", integer(minimum=2, maximum=1)),
    ("", integer(minimum=1, maximum=6, multipleOf=7)),
    ("", matching("^a{5}$") | {"maxLength": 2}),
    ("", {"allOf": [STRING, NULL]}),
]
