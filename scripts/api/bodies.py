"""The same request in each route's own words."""

from typing import Any

from scripts.api.answers import CHAT, COMPLETIONS, RESPONSES, Answer, Body


def asking(path: str, prompt: str, most_tokens: int) -> Body:
    if path == COMPLETIONS:
        return {"prompt": prompt, "max_tokens": most_tokens}
    messages = [{"role": "user", "content": prompt}]
    if path == CHAT:
        return {"messages": messages, "max_completion_tokens": most_tokens}
    return {"input": messages, "max_output_tokens": most_tokens}


def formatted(path: str, schema: Any) -> Body:
    """JSON mode if there is no schema."""
    kind = {"type": "json_object" if schema is None else "json_schema"}
    details = {} if schema is None else {"name": "answer", "schema": schema}
    if path == RESPONSES:
        return {"text": {"format": kind | details}}
    return {"response_format": kind | ({"json_schema": details} if details else {})}


def with_tools(path: str, functions: list[Body], choice: str) -> Body:
    """`choice` is none, auto, required, or a function's name."""

    def wrapped(function: Body) -> Body:
        return {"type": "function"} | (function if path == RESPONSES else {"function": function})

    is_named = choice not in ("none", "auto", "required")
    return {
        "tools": [wrapped(function) for function in functions],
        "tool_choice": wrapped({"name": choice}) if is_named else choice,
    }


def with_results(path: str, body: Body, answer: Answer, results: list[str]) -> Body:
    """The next turn: the answer's calls, and a result for each."""
    pairs = list(zip(answer.calls, results, strict=True))
    if path == RESPONSES:
        outputs = [
            {"type": "function_call_output", "call_id": call.id, "output": result}
            for call, result in pairs
        ]
        return body | {"input": [*body["input"], *answer.last["output"], *outputs]}
    calls = [
        {"id": it.id, "type": "function", "function": {"name": it.name, "arguments": it.arguments}}
        for it in answer.calls
    ]
    said = {"role": "assistant", "content": answer.text or None, "tool_calls": calls}
    said |= {"reasoning_content": answer.reasoning or None}
    replies = [{"role": "tool", "tool_call_id": call.id, "content": it} for call, it in pairs]
    return body | {"messages": [*body["messages"], said, *replies]}
