"""OpenAI's Python client with its default settings: schemas, tools and /v1/responses."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel

ASKED = [{"role": "user", "content": "What is the weather in Paris?"}]
CHAT = {"model": "any", "messages": ASKED, "temperature": 0}
RESPONSE = {"model": "any", "input": ASKED, "temperature": 0}


class Weather(BaseModel):
    city: Literal["Paris", "Zürich"]
    is_warm: bool


TOOLS = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}


@pytest.fixture
def client():
    return openai.OpenAI()


def finished(client, route, streams, **options):
    """Through the helper that parses, or the one that builds an answer from its stream."""
    api = client.chat.completions if route == "chat" else client.responses
    if not streams:
        return api.parse(**options)
    with api.stream(**options) as stream:
        return stream.get_final_completion() if route == "chat" else stream.get_final_response()


def test_hi(client):
    assert client.responses.create(model="any", input="Hi").output_text
    assert len(client.embeddings.create(model="any", input="Hi").data[0].embedding) == 576


@pytest.mark.parametrize("streams", [False, True])
def test_a_class_as_the_format(client, streams):
    message = finished(client, "chat", streams, **CHAT, response_format=Weather).choices[0].message
    response = finished(client, "responses", streams, **RESPONSE, text_format=Weather)
    assert isinstance(message.parsed, Weather)
    assert response.output_parsed == message.parsed


@pytest.mark.parametrize("streams", [False, True])
def test_a_chats_tool_call_goes_back_as_it_came(client, streams):
    [choice] = finished(client, "chat", streams, **CHAT, **TOOLS, tool_choice="required").choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Weather)

    def prompt_tokens(message, result):
        reply = {"role": "tool", "tool_call_id": call.id, "content": result}
        options = CHAT | TOOLS | {"messages": [*ASKED, message, reply], "max_tokens": 1}
        return client.chat.completions.create(**options).usage.prompt_tokens

    plain = prompt_tokens(choice.message, "sunny")
    assert prompt_tokens(choice.message.model_dump(), "sunny") == plain
    assert prompt_tokens(choice.message, "sunny and warm") == plain + 2


@pytest.mark.parametrize("streams", [False, True])
def test_a_responses_output_goes_back_as_input(client, streams):
    first = finished(client, "responses", streams, **RESPONSE, **TOOLS, tool_choice="required")
    [call] = first.output
    assert isinstance(call.parsed_arguments, Weather)

    def input_tokens(output, result):
        reply = {"type": "function_call_output", "call_id": call.call_id, "output": result}
        options = RESPONSE | TOOLS | {"input": [*ASKED, *output, reply], "max_output_tokens": 16}
        return client.responses.create(**options).usage.input_tokens

    plain = input_tokens(first.output, "sunny")
    assert input_tokens([call.model_dump()], "sunny") == plain
    assert input_tokens(first.output, "sunny and warm") == plain + 2


def test_a_second_turn_needs_the_first_as_input(client):
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    first = client.responses.create(**RESPONSE | {"input": asked})
    more = [*asked, *first.output, {"role": "user", "content": "And of Spain?"}]
    assert "Madrid" in client.responses.create(**RESPONSE | {"input": more}).output_text
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(**RESPONSE, previous_response_id=first.id)
    assert refusal.value.param == "previous_response_id"
