"""Reads any route's answer, whole or streamed, and checks its shape and the order of its parts."""

import json
from dataclasses import dataclass, field
from typing import Any

from scripts.api.shapes import WrongAnswer, check_shape
from scripts.server import Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, EMBEDDINGS = "/v1/responses", "/v1/embeddings"
Body = dict[str, Any]


@dataclass
class Call:
    id: str = field(compare=False)
    name: str
    arguments: str


@dataclass
class Answer:
    """One choice. Two are equal if they say the same, whatever their route or ids."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: str | None = None
    # A completion's log-probabilities, or an embedding.
    numbers: list[Any] = field(default_factory=list)
    # The whole body, or a stream's last chunk or response.
    last: Any = field(default=None, compare=False, repr=False)


class Refusal(Exception):
    def __init__(self, status: int, body: Any) -> None:
        check_shape("ErrorResponse", body)
        self.status, self.message = status, str(body["error"]["message"])
        self.param = body["error"]["param"]
        super().__init__(f"{status} {self.message[:300]}")


def expect(is_right: object, what: str) -> None:
    if not is_right:
        raise WrongAnswer(what)


def events_in(text: str, are_named: bool) -> list[Any]:
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.partition(": ")[::2] for line in block.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            if are_named:
                expect(fields.get("event") == events[-1].get("type"), f"misnamed: {block[:200]}")
            elif "error" in events[-1]:
                raise Refusal(200, events[-1])
    expect(are_named or text.endswith("data: [DONE]\n\n"), "the stream lacks its [DONE]")
    return events


def add_message(answer: Answer, message: Any) -> None:
    answer.text += message.get("content") or ""
    answer.reasoning += message.get("reasoning_content") or ""
    for call in message.get("tool_calls") or []:
        index, function = call.get("index", len(answer.calls)), call.get("function", {})
        if index == len(answer.calls):
            expect(call.get("id") and call.get("type") and function.get("name"), f"begins {call}")
            answer.calls.append(Call(call["id"], function["name"], ""))
        else:
            expect(index < len(answer.calls) and not function.get("name"), f"goes on with {call}")
        answer.calls[index].arguments += function.get("arguments", "")


def from_choices(shape: str, chunks: list[Any]) -> list[Answer]:
    answers: dict[int, Answer] = {}
    for chunk in chunks:
        check_shape(shape, chunk)
        expect(chunk["id"] == chunks[0]["id"], "the id changes in a stream")
        for choice in chunk["choices"]:
            answer = answers.setdefault(choice["index"], Answer(last=chunks[-1]))
            expect(answer.finish is None, "a choice goes on after its finish_reason")
            add_message(answer, choice.get("message", choice.get("delta", {})))
            answer.text += choice.get("text", "")
            answer.numbers += (choice.get("logprobs") or {}).get("token_logprobs", [])
            answer.finish = choice["finish_reason"]
    expect(sorted(answers) == list(range(len(answers))), "a choice is missing")
    expect(all(it.finish for it in answers.values()), "a choice has no finish_reason")
    return [answers[index] for index in range(len(answers))]


def text_of(item: Any) -> str:
    parts = item.get("content") or []
    return str(item.get("arguments", "")) + "".join(part["text"] for part in parts)


def last_response(events: list[Any]) -> Any:
    """Every item must be opened, built up by its deltas and closed, in that order."""
    texts: dict[str, str] = {}
    open_parts: set[tuple[str, int]] = set()
    closed: dict[str, Any] = {}
    for number, event in enumerate(events):
        check_shape("ResponseStreamEvent", event)
        kind = event["type"].removeprefix("response.")
        if kind in ("error", "failed"):
            error = event.get("response", {}).get("error", event)
            raise Refusal(200, {"error": {"type": kind, "param": None} | error})
        expect(event["sequence_number"] == events[0]["sequence_number"] + number, "misnumbered")
        if "output_index" not in event:
            continue
        item = event.get("item_id") or event["item"]["id"]
        if kind == "output_item.added":
            texts[item] = text_of(event["item"])
        expect(item in texts and item not in closed, f"{kind} for an item that is not open")
        expect(list(texts).index(item) == event["output_index"], f"{kind} has a wrong index")
        part = (item, event.get("content_index", 0))
        if kind == "content_part.added":
            open_parts.add(part)
        elif kind == "content_part.done":
            open_parts.discard(part)
        elif kind in ("output_text.delta", "reasoning_text.delta", "function_call_arguments.delta"):
            expect(kind != "output_text.delta" or part in open_parts, "text outside a part")
            texts[item] += event["delta"]
        elif kind in ("output_text.done", "reasoning_text.done", "function_call_arguments.done"):
            expect(event.get("text", event.get("arguments")) == texts[item], f"{kind} differs")
        elif kind == "output_item.done":
            expect(text_of(event["item"]) == texts[item], "an item is not the sum of its deltas")
            closed[item] = event["item"]
    response = events[-1].get("response", {})
    expect(events[0]["type"] == "response.created", "the first event is not response.created")
    expect(events[-1]["type"] == f"response.{response.get('status')}", "the last event is wrong")
    expect(not open_parts and response["output"] == list(closed.values()), "the output differs")
    return response


def from_response(response: Any) -> Answer:
    check_shape("Response", response)
    expect(response.get("usage"), "a response ends without its usage")
    answer = Answer(last=response)
    for item in response["output"]:
        if item["type"] == "function_call":
            answer.calls.append(Call(item["call_id"], item["name"], item["arguments"]))
        elif item["type"] == "reasoning":
            answer.reasoning += text_of(item)
        else:
            answer.text += text_of(item)
    if response["status"] == "completed":
        answer.finish = "tool_calls" if answer.calls else "stop"
    else:
        why = response["status"], response["incomplete_details"]
        expect(why == ("incomplete", {"reason": "max_output_tokens"}), f"a response ends as {why}")
        answer.finish = "length"
    return answer


def ask_all(server: Server, path: str, body: Body) -> list[Answer]:
    """Every choice. Raises `Refusal` for a well-formed error, and `WrongAnswer`."""
    status, text = server.post(path, body)
    if status != 200:
        raise Refusal(status, json.loads(text))
    streams = bool(body.get("stream"))
    chunks = events_in(text, path == RESPONSES) if streams else [json.loads(text)]
    if path == EMBEDDINGS:
        is_encoded = body.get("encoding_format") == "base64"
        check_shape("Base64Embeddings" if is_encoded else "CreateEmbeddingResponse", chunks[0])
        return [Answer(numbers=[it["embedding"]], last=chunks[0]) for it in chunks[0]["data"]]
    if path == RESPONSES:
        answers = [from_response(last_response(chunks) if streams else chunks[0])]
    elif path == CHAT:
        answers = from_choices(f"CreateChatCompletion{'Stream' * streams}Response", chunks)
    elif body.get("echo"):
        answers = from_choices("EchoedChunk" if streams else "EchoedCompletion", chunks)
    else:
        answers = from_choices("CompletionChunk" if streams else "CreateCompletionResponse", chunks)
    for answer in answers:
        expect(len({it.id for it in answer.calls}) == len(answer.calls), "two calls share an id")
    return answers


def ask(server: Server, path: str, body: Body) -> Answer:
    [answer] = ask_all(server, path, body)
    return answer
