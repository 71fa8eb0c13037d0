"""What generation gives."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class TopLogprob:
    """One of the likeliest tokens at some place."""

    token: int
    text: str
    logprob: float


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before any penalty, temperature or filter."""

    token: int
    text: str
    logprob: float
    top: list[TopLogprob]


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made."""

    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


@dataclass(frozen=True)
class Chunk:
    """One generated token. Its `text` is whole characters, and may be empty."""

    token: int
    text: str
    reasoning: str
    logprob: Logprob | None


@dataclass(frozen=True)
class Completion:
    """The outcome for one prompt."""

    text: str
    """The continuation, or a chat's answer without its reasoning and calls."""
    finish_reason: Literal["stop", "length", "tool_calls", "cancelled"]
    reasoning: str = field(repr=False)
    tool_calls: list[ToolCall]
    message: dict[str, Any] = field(repr=False)
    """The assistant's turn, to add to a conversation."""
    tokens: list[int] = field(repr=False)
    prompt_tokens: list[int] = field(repr=False)
    logprobs: list[Logprob] | None = field(repr=False)
    """One for each of `tokens`."""
    prompt_logprobs: list[Logprob] | None = field(repr=False)
    """One for each prompt token but the first."""
    seed: int = field(repr=False)
    cached_tokens: int = field(repr=False)
    prefill_tok_s: float = field(repr=False, compare=False)
    decode_tok_s: float = field(repr=False, compare=False)


def logprob_of(fields: dict[str, Any]) -> Logprob:
    fields["top"] = [TopLogprob(**top) for top in fields["top"]]
    return Logprob(**fields)


def chunk_of(token: int, text: str, reasoning: str, logprob: str | None) -> Chunk:
    return Chunk(token, text, reasoning, logprob_of(json.loads(logprob)) if logprob else None)


def completion_of(text: str) -> Completion:
    fields = json.loads(text)
    fields["tool_calls"] = [ToolCall(**call) for call in fields["tool_calls"]]
    for name in ["logprobs", "prompt_logprobs"]:
        fields[name] = fields[name] and [logprob_of(entry) for entry in fields[name]]
    return Completion(**fields)
