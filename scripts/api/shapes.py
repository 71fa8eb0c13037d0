"""Holds what the server sends against the schemas of OpenAI's OpenAPI file."""

import json
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from scripts.common import FIXTURES

SCHEMAS_FILE = FIXTURES / "openai/schemas.json"
REFERENCE = "#/components/schemas/"


class WrongAnswer(AssertionError):
    """The server broke the protocol."""


def with_nulls(node: Any) -> Any:
    """The file is OpenAPI 3.1, but still has 3.0's `nullable`, which JSON Schema lacks."""
    return {"anyOf": [node, {"type": "null"}]} if node.pop("nullable", False) else node


@cache
def schemas() -> dict[str, Any]:
    """The published schemas, and a variant for each answer that they cannot describe."""
    text = SCHEMAS_FILE.read_text()
    found: dict[str, Any] = json.loads(text, object_hook=with_nulls)

    def variant(name: str, of: str) -> Any:
        found[name] = json.loads(json.dumps(found[of]))
        return found[name]["properties"]

    def allow_null(parent: Any, key: str) -> None:
        parent[key] = {"anyOf": [parent[key], {"type": "null"}]}

    # Nothing predicts the first token of an echoed prompt.
    choice = variant("EchoedCompletion", "CreateCompletionResponse")["choices"]["items"]
    for key in ["token_logprobs", "top_logprobs"]:
        allow_null(choice["properties"]["logprobs"]["anyOf"][0]["properties"][key], "items")
    # The file gives a completion's chunks the schema of a finished one.
    for name, of in [("Completion", "CreateCompletionResponse"), ("Echoed", "EchoedCompletion")]:
        chunk = variant(f"{name}Chunk", of)
        allow_null(chunk["choices"]["items"]["properties"], "finish_reason")
        allow_null(chunk, "usage")
    # It describes only embeddings in floats.
    variant("Base64Embedding", "Embedding")["embedding"] = {"type": "string"}
    encoded = variant("Base64Embeddings", "CreateEmbeddingResponse")
    encoded["data"]["items"] = {"$ref": f"{REFERENCE}Base64Embedding"}
    # Its own example of `response.created` has a null here.
    allow_null(found["Response"]["allOf"][-1]["properties"], "usage")
    return found


@cache
def validator(name: str) -> Draft202012Validator:
    return Draft202012Validator({"$ref": REFERENCE + name, "components": {"schemas": schemas()}})


@cache
def event_schemas() -> dict[str, str]:
    names = [it["$ref"].removeprefix(REFERENCE) for it in schemas()["ResponseStreamEvent"]["anyOf"]]
    return {schemas()[name]["properties"]["type"]["enum"][0]: name for name in names}


def check_shape(name: str, value: Any) -> None:
    if name == "ResponseStreamEvent":
        # The one member with this type gives a clearer error than the union does.
        name = event_schemas().get(value.get("type"), name)
    if error := best_match(validator(name).iter_errors(value)):
        sent = json.dumps(value)[:600]
        raise WrongAnswer(f"not a {name}: at {error.json_path}, {error.message[:300]}, in {sent}")
