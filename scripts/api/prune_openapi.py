"""Makes fixtures/openai/schemas.json from the openapi.json of github.com/openai/openai-openapi."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from scripts.api.shapes import REFERENCE, SCHEMAS_FILE

ROOTS = [
    "CreateChatCompletionResponse",
    "CreateChatCompletionStreamResponse",
    "CreateCompletionResponse",
    "CreateEmbeddingResponse",
    "ErrorResponse",
    "ListModelsResponse",
    "ResponseStreamEvent",
]
# Members of unions that the server never sends. Without them, a union accepts less.
NOT_SERVED = re.compile(
    "ApplyPatch|Audio|CodeInterpreter|Compaction|Computer|Custom|FileSearch|ImageGen|MCP|Namespace"
    "|Program|Shell|ToolSearch|WebSearch|AdditionalTools"
)
PROSE = re.compile("description|title|examples?|default|deprecated|discriminator|x-.*")


def pruned(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if not PROSE.fullmatch(key)}
    for key, value in kept.items():
        if key == "properties":
            kept[key] = {name: pruned(it) for name, it in value.items()}
        elif key in ("anyOf", "oneOf"):
            kept[key] = [pruned(it) for it in value if not NOT_SERVED.search(it.get("$ref", ""))]
        elif key == "allOf":
            kept[key] = [pruned(it) for it in value]
        elif key in ("items", "additionalProperties", "propertyNames"):
            kept[key] = pruned(value)
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    published = json.loads(parser.parse_args().file.read_text())["components"]["schemas"]
    kept: dict[str, str] = {}
    wanted = set(ROOTS)
    while wanted := wanted - set(kept):
        name = wanted.pop()
        kept[name] = json.dumps(pruned(published[name]))
        wanted.update(re.findall(f'"{REFERENCE}([^"]+)"', kept[name]))
    lines = ",\n".join(f'"{name}": {kept[name]}' for name in sorted(kept))
    SCHEMAS_FILE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
