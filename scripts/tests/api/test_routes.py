"""Plain requests to every route. `ask` holds each answer and event against OpenAI's schemas."""

import json
import re
from contextlib import closing

import pytest

from scripts.api.answers import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, Refusal, ask, ask_all
from scripts.api.bodies import asking, formatted, with_results, with_tools
from scripts.api.shapes import check_shape
from scripts.api.validate import fault_in
from scripts.server import HEADERS

QUESTION = "What is the weather in Paris?"
PLACE = {"type": "object", "properties": {"city": {"enum": ["Paris", 'Zü"rich\n', "東京"]}}}
PLACE |= {"required": ["city"], "additionalProperties": False}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
# One name starts the other.
FUNCTIONS = [{"name": "get", "parameters": NOTHING}, {"name": "get_weather", "parameters": PLACE}]
ONE_CALL = {"parallel_tool_calls": False}
each_chat_route = pytest.mark.parametrize("path", [CHAT, RESPONSES])


def greedy(path, most_tokens=64):
    return asking(path, QUESTION, most_tokens) | {"temperature": 0}


def both_ways(server, path, body):
    whole = ask(server, path, body)
    assert ask(server, path, body | {"stream": True}) == whole
    return whole


def test_models(server):
    with closing(server.connect()) as connection:
        connection.request("GET", "/v1/models", headers=HEADERS)
        check_shape("ListModelsResponse", json.load(connection.getresponse()))


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_log_probabilities_and_usage(server, path):
    body = greedy(path, 3) | {"n": 2, "ignore_eos": True, "logprobs": True if path == CHAT else 2}
    streamed = ask_all(
        server, path, body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    assert streamed == ask_all(server, path, body)
    assert streamed[0].last["usage"]["completion_tokens"] == 6


def test_a_response_is_the_chats_answer(server):
    response = both_ways(server, RESPONSES, greedy(RESPONSES, 16) | {"instructions": "Ramble."})
    body = greedy(CHAT, 16)
    body["messages"].insert(0, {"role": "system", "content": "Ramble."})
    chat = ask(server, CHAT, body)
    assert response == chat
    assert response.last["usage"]["total_tokens"] == chat.last["usage"]["total_tokens"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
def test_formats(server, path):
    answer = both_ways(server, path, greedy(path) | formatted(path, PLACE))
    assert (answer.finish, fault_in(answer.text, PLACE)) == ("stop", None)
    assert both_ways(server, path, greedy(path, 16) | formatted(path, None)).text.lstrip()[0] == "{"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[A-C]{2}-[0-9]{3}(é|東)"}, r"[A-C]{2}-[0-9]{3}(é|東)"),
        ({"choice": ["a.b", "(c|d)*", 'e"\\']}, r'a\.b|\(c\|d\)\*|e"\\'),
        ({"grammar": 'start: N ("+" N)? "=" N\nN: /[1-9]{1,2}/'}, r"\d\d?(\+\d\d?)?=\d\d?"),
        ({"json": {"type": "boolean"}}, r"\s*(true|false)\s*"),
    ],
    ids=["regex", "choice", "grammar", "json"],
)
def test_structured_outputs(server, path, constraint, pattern):
    body = asking(path, QUESTION, 32) | {"structured_outputs": constraint, "n": 4, "seed": 1}
    for answer in ask_all(server, path, body | {"temperature": 2}):
        assert answer.finish == "stop" and re.fullmatch(pattern, answer.text)


@each_chat_route
@pytest.mark.parametrize("choice", ["required", "get", "get_weather"])
def test_a_forced_call(server, path, choice):
    answer = both_ways(server, path, greedy(path) | with_tools(path, FUNCTIONS, choice) | ONE_CALL)
    [call] = answer.calls
    [function] = [it for it in FUNCTIONS if it["name"] == call.name]
    assert choice in ("required", call.name)
    assert answer.finish != "length" and not answer.text
    assert fault_in(call.arguments, function["parameters"]) is None


def test_parallel_calls_in_the_generic_format(server, tokenizer):
    """With its end token held down, the model goes on calling until the limit."""
    body = greedy(CHAT, 80) | with_tools(CHAT, FUNCTIONS[:1], "required")
    body |= {"parallel_tool_calls": True, "logit_bias": {tokenizer.eos_token_id: -100}}
    first, second, *_ = both_ways(server, CHAT, body).calls
    assert first.name == second.name == "get"
    assert fault_in(first.arguments, NOTHING) is None


@each_chat_route
def test_a_call_that_is_cut_short_says_so(server, path):
    long = PLACE | {"properties": {"city": {"type": "string", "minLength": 2000}}}
    tools = with_tools(path, [{"name": "f", "parameters": long}], "f")
    assert both_ways(server, path, greedy(path, 32) | tools).finish == "length"


def test_both_routes_put_calls_and_results_in_the_same_prompt(server):
    answers = []
    for path in [CHAT, RESPONSES]:
        first = ask(server, path, greedy(path) | with_tools(path, FUNCTIONS, "get_weather"))
        body = greedy(path, 16) | with_tools(path, FUNCTIONS, "none")
        answers.append(ask(server, path, with_results(path, body, first, ["It is sunny."])))
    chat, response = answers
    assert chat == response and chat.text and not chat.calls
    assert chat.last["usage"]["prompt_tokens"] == response.last["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("path", "hints"),
    [
        (CHAT, {"reasoning_effort": "low", "verbosity": "low", "service_tier": "auto"}),
        (CHAT, {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "store": False}),
        (CHAT, {"prompt_cache_options": {"mode": "implicit"}, "safety_identifier": "a"}),
        (CHAT, {"response_format": {"type": "text"}, "tools": [], "logit_bias": {}}),
        (RESPONSES, {"reasoning": {"effort": "low", "summary": "auto"}, "store": True}),
        (RESPONSES, {"text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"]}),
        (RESPONSES, {"prompt_cache_key": "a", "metadata": {"a": "b"}, "truncation": "disabled"}),
    ],
)
def test_hints_change_nothing(server, path, hints):
    assert ask(server, path, greedy(path, 16) | hints) == ask(server, path, greedy(path, 16))


@pytest.mark.parametrize("said", [{"content": None}, {"content": "Hi", "reasoning_content": "Hm"}])
def test_an_assistants_message(server, said):
    body = greedy(CHAT, 2)
    body["messages"] += [{"role": "assistant"} | said, {"role": "user", "content": "Well?"}]
    assert ask(server, CHAT, body).text


def test_minus_one_is_no_limit(server):
    body = {"prompt": "1, 2, 3,", "temperature": 0, "stop": "12", "max_tokens": -1}
    answer = ask(server, COMPLETIONS, body)
    assert answer.finish == "stop" and answer.last["usage"]["completion_tokens"] > 16


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"logit_bias": {"49152": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
        (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"structured_outputs": {"regex": "(a"}}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs"),
        (
            CHAT,
            {"structured_outputs": {"regex": "a"}} | formatted(CHAT, PLACE),
            "structured_outputs",
        ),
        (CHAT, {"tool_choice": "required"}, "tool"),
        (CHAT, with_tools(CHAT, FUNCTIONS, "other"), "tool_choice"),
        (CHAT, with_tools(CHAT, FUNCTIONS * 2, "auto"), "tools"),
        (CHAT, with_tools(CHAT, [{"name": 'a"b'}], "auto"), "tools"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": ""}, "input"),
        (EMBEDDINGS, {"input": [[100000]]}, "input"),
        (EMBEDDINGS, {"input": "word " * 2000}, "input"),
        (EMBEDDINGS, {"input": "a", "dimensions": 577}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_a_refusal_names_the_field(server, path, fields, named):
    with pytest.raises(Refusal) as refusal:
        ask(server, path, fields if path == EMBEDDINGS else greedy(path, 16) | fields)
    assert refusal.value.status == 400
    assert named in f"{refusal.value.param} {refusal.value.message}"
