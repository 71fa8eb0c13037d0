"""LangChain, over both routes that it can use."""

from typing import Literal

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

from scripts.api.answers import EMBEDDINGS, ask_all

QUESTION = "What is the weather in Paris?"


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


@tool
def weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    return f"It is sunny in {city}."


@pytest.fixture(params=[None, True], ids=["chat", "responses"])
def model(request):
    return ChatOpenAI(model="any", temperature=0, use_responses_api=request.param)


def test_hi():
    assert ChatOpenAI(model="any").invoke("Hi").text


def test_a_stream_adds_up_to_the_answer(model):
    question = "What is the capital of France?"
    whole = model.invoke(question).text
    assert "Paris" in whole
    assert "".join(chunk.text for chunk in model.stream(question)) == whole


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(model, method):
    assert isinstance(model.with_structured_output(Place, method=method).invoke(QUESTION), Place)


def test_a_tool_round_trip(model):
    first, *rest = model.bind_tools([weather], tool_choice="weather").stream(QUESTION)
    said = sum(rest, first)
    [call] = said.tool_calls
    history = [HumanMessage(QUESTION), said, weather.invoke(call)]
    answer = model.bind_tools([weather], tool_choice="none").invoke(history, max_tokens=16)
    assert answer.text and not answer.tool_calls


def test_embeddings(server):
    # By default LangChain sends the token ids of OpenAI's own tokenizer, which fit no other model.
    embeddings = OpenAIEmbeddings(model="any", check_embedding_ctx_length=False)
    texts = ["A cat.", "A longer text, about a dog."]
    plain = ask_all(server, EMBEDDINGS, {"input": texts})
    for found, answer in zip(embeddings.embed_documents(texts), plain, strict=True):
        assert found == pytest.approx(answer.numbers[0], rel=2**-23)
