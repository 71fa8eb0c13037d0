"""The judges of the server's answers reject what is wrong."""

import pytest

from scripts.api.answers import last_response
from scripts.api.shapes import WrongAnswer, check_shape
from scripts.api.validate import fault_in


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({}, '{"a": 1, "b": 1}', '{"a": 1, "\\u0061": 1}'),
        ({}, "1e999999", "NaN"),
        ({}, '"\\n"', '"\n"'),
        ({"multipleOf": 0.1}, "0.3", "0.35"),
        ({"maximum": 1}, "1.0", "1.00000000000000000001"),
        ({"type": "integer"}, "2.0", "2.5"),
        ({"pattern": r"^\d$"}, '"1"', '"١"'),
        ({"items": {"pattern": "^a$"}}, '["a"]', '["a\\n"]'),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"format": "uri"}, '"a:b"', '"a b"'),
    ],
)
def test_the_validator(schema, right, wrong):
    assert fault_in(right, schema) is None
    assert fault_in(wrong, schema)


def test_a_chunk():
    choice = {"index": 0, "delta": {}, "finish_reason": None}
    chunk = {"id": "a", "created": 1, "model": "a", "object": "chat.completion.chunk"}
    check_shape("CreateChatCompletionStreamResponse", chunk | {"choices": [choice]})
    for change in [{"finish_reason": "eos"}, {"index": None}, {"delta": {"tool_calls": [{}]}}]:
        with pytest.raises(WrongAnswer):
            check_shape(
                "CreateChatCompletionStreamResponse", chunk | {"choices": [choice | change]}
            )


def test_a_stream_of_events_that_lacks_any_one():
    call = {"type": "function_call", "id": "a", "call_id": "b", "name": "f", "arguments": "{}"}
    response = dict.fromkeys(["error", "incomplete_details", "instructions", "metadata", "top_p"])
    response |= {"id": "c", "object": "response", "created_at": 1, "model": "a", "temperature": 1}
    response |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "output": [call]}
    events = {
        "created": {"response": response},
        "output_item.added": {"output_index": 0, "item": call | {"arguments": ""}},
        "function_call_arguments.delta": {"output_index": 0, "item_id": "a", "delta": "{}"},
        "output_item.done": {"output_index": 0, "item": call},
        "completed": {"response": response | {"status": "completed"}},
    }

    def without(left_out):
        kinds = enumerate(kind for kind in events if kind != left_out)
        return [events[it] | {"type": f"response.{it}", "sequence_number": at} for at, it in kinds]

    assert last_response(without(None))["output"] == [call]
    for kind in events:
        with pytest.raises(WrongAnswer):
            last_response(without(kind))
