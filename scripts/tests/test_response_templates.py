"""A checkpoint's response_template makes the server read an answer as transformers reads it."""

import json
from pathlib import Path

import openai
import pytest
from huggingface_hub import hf_hub_download
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from scripts.common import SMOLLM, build
from scripts.server import KEY, serving

ANCHOR = "<|im_start|>assistant\n"
CONTENT = {"close": "<|im_end|>"}
PROPERTIES = {
    "city": {"type": "string", "enum": ["Paris", "New York"]},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "hours": {"type": "array", "items": {"enum": [6, 12]}, "maxItems": 2},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


def with_calls(name="{name}", arguments="{arguments}", **field):
    transform = {"type": "function", "function": {"name": name, "arguments": arguments}}
    calls = field | {"transform": transform}
    return {"start_anchor": ANCHOR, "fields": {"tool_calls": calls, "content": CONTENT}}


LISTED = {"open": "<calls>", "close": "</calls>", "transform_each": True}
TEMPLATES = {kinds[0]: template for kinds, template in _RESPONSE_TEMPLATE_FALLBACKS.items()} | {
    "python": with_calls(content="python-call-list", **LISTED),
    "list": with_calls("{tool}", "{input}", content="json", **LISTED),
    "lines": with_calls(
        arguments="{content}",
        open_pattern=r"CALL (?P<name>\w+)\n",
        close="\nEND",
        repeats=True,
        content="kv-lines",
        content_args={"value_parser": {"name": "json"}},
    ),
}


def answer(folder, template, **request):
    """The server's message, and transformers' from the same tokens."""
    for name in ["config.json", "model.safetensors", "tokenizer.json"]:
        (folder / name).symlink_to(hf_hub_download(SMOLLM, name))
    config = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer_config.json")).read_text())
    config["response_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with serving(build(), "-m", folder, "-c", 1024) as server:
        client = openai.OpenAI(base_url=server.url, api_key=KEY)
        request |= {"model": "any", "logprobs": True, "temperature": 0}
        [choice] = client.chat.completions.create(**request).choices
    text = b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode()
    return choice.message, parse_response(text, template, prefix="", tools=TOOLS)


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls(tmp_path, name):
    ours, theirs = answer(
        tmp_path,
        TEMPLATES[name],
        messages=[{"role": "user", "content": "What is the weather in Paris?"}],
        tools=TOOLS,
        tool_choice="required",
        parallel_tool_calls=False,
    )
    [call] = ours.tool_calls
    found = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
    assert [found] == [it["function"] for it in theirs["tool_calls"]]


def test_reasoning(tmp_path):
    # Delimiters that this model does write.
    thinking = {"open_pattern": r"[Cc]apital\s+", "close": [" is", " was"]}
    template = {"start_anchor": ANCHOR, "fields": {"thinking": thinking, "content": CONTENT}}
    template["fields"]["content"] = CONTENT | {"repeats": True, "join": ""}
    question = [{"role": "user", "content": "What is the capital of France?"}]
    ours, theirs = answer(tmp_path, template, messages=question, max_tokens=30)
    assert (ours.reasoning_content, ours.content) == (theirs["thinking"], theirs["content"])
