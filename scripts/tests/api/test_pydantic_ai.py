"""pydantic-ai, whose default is /v1/responses."""

from typing import Literal

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput

GREEDY = {"temperature": 0}
each_route = pytest.mark.parametrize("model", ["openai:any", "openai-chat:any"])


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


@each_route
def test_hi(model):
    assert Agent(model).run_sync("Hi").output


@each_route
def test_a_streamed_second_turn(model):
    agent = Agent(model, instructions="Answer in one sentence.", model_settings=GREEDY)
    first = agent.run_sync("What is the capital of France?")
    second = agent.run_stream_sync("And of Spain?", message_history=first.all_messages())
    assert "Madrid" in second.get_output()


@each_route
@pytest.mark.parametrize("output_type", [Place, NativeOutput(Place)], ids=["tool", "native"])
def test_an_output_type_needs_no_retry(model, output_type):
    agent = Agent(model, output_type=output_type, model_settings=GREEDY, retries=0)
    assert isinstance(agent.run_sync("What is the capital of France?").output, Place)


@each_route
def test_a_tool_round_trip(model):
    asked_for = []

    def weather(city: Literal["Paris", "Rome"]) -> str:
        """The weather in a city."""
        asked_for.append(city)
        return "sunny"

    def settings(_):
        """So small a model calls a tool only if it must."""
        if asked_for:
            return GREEDY | {"tool_choice": "none", "max_tokens": 16}
        return GREEDY | {"tool_choice": "required", "parallel_tool_calls": False}

    agent = Agent(model, tools=[weather], model_settings=settings, retries=0)
    assert agent.run_sync("What is the weather in Paris?").output
    assert len(asked_for) == 1
