"""A loaded model."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _native
from ._arrays import token_ids
from ._errors import ArgumentError, TokscopeWarning
from ._hooks import Dispatcher, Hook
from ._outputs import Completion, completion_of
from ._requests import (
    Messages,
    Prompt,
    Question,
    SamplingParams,
    batch_of,
    is_conversation,
    prompt_fields,
    questions_of,
    sampling_fields,
    to_json,
)
from ._rewards import Reward, Rewards
from ._solutions import Solution, solutions_of
from ._stream import Stream
from ._trace import Trace


class LLM:
    """A model with its threads and its KV cache. Threads may share it, and then share its batch.

    `model` is a GGUF file, a Hugging Face folder or a hub id, with `:Q4_K_M` or the like to
    quantize it. Each option means what the command's flag of that name does.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        exact: bool = False,
        threads: int | None = None,
        context: int | None = None,
        kv_type: str | None = None,
        kernels: str | None = None,
        device: str | None = None,
        gpu_memory: int | None = None,
        max_batch: int | None = None,
        lora: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        template: str | os.PathLike[str] | None = None,
        offline: bool = False,
    ) -> None:
        files = {"lora": lora, "draft": draft, "tokenizer": tokenizer, "template": template}
        self._options: dict[str, Any] = {
            "exact": exact,
            "threads": threads,
            "context": context,
            "kv_type": kv_type,
            "kernels": kernels,
            "device": device,
            "gpu_memory": gpu_memory,
            "max_batch": max_batch,
            "offline": offline,
        } | {name: os.fspath(file) for name, file in files.items() if file is not None}
        # `verify` opens the model again, from the same name in the same folder.
        self._source = os.fspath(model)
        self._folder = Path.cwd()
        self._native = _native.Model(self._source, to_json(self._options))
        self._warn(stacklevel=3)

        info = json.loads(self._native.info())
        self.name: str = info["name"]
        self.context: int = info["context"]
        """The most tokens in a prompt and its answer."""
        self.vocab_size: int = info["vocab_size"]
        self.threads: int = info["threads"]
        self.kernels: str = info["kernels"]
        self.kv_type: str = info["kv_type"]
        self.device: str = info["device"]
        self._widths: dict[str, int] = {hook["name"]: hook["width"] for hook in info["hooks"]}

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        hooks: Mapping[str, Hook] | None = None,
    ) -> list[Completion]:
        """Continues texts or lists of ids, as one batch. Each gets what it would alone."""
        return self._complete(batch_of(prompts), sampling_params, hooks, {})

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        hooks: Mapping[str, Hook] | None = None,
    ) -> list[Completion]:
        """Answers one conversation, or several. Messages and tools have OpenAI's form."""
        conversations = batch_of(messages)
        if not all(map(is_conversation, conversations)):
            raise ArgumentError(
                f'found {messages!r:.100}, expected a list of dicts with "role" and "content"'
            )
        settings = chat_fields(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        return self._complete(conversations, sampling_params, hooks, settings)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        hooks: Mapping[str, Hook] | None = None,
    ) -> Stream:
        """Continues a text or ids, or answers messages, a token at a time."""
        settings = chat_fields(tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        request = (
            prompt_fields(prompt) | sampling_fields(sampling_params or SamplingParams()) | settings
        )
        dispatcher = Dispatcher(self._native, hooks)
        native = self._start(request, dispatcher, 0)
        self._warn(stacklevel=3)
        return Stream(native, dispatcher)

    def solve(
        self,
        prompts: Question | Iterable[Question],
        sampling_params: SamplingParams | None = None,
        *,
        scorer: Reward | list[Reward] | None = None,
        step_scorer: str | os.PathLike[str] | None = None,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **method: object,
    ) -> list[Solution]:
        """Answers questions with more compute, as in `self_consistency=8`, all in one batch.

        A question is a text, messages, or a dict with `prompt` and a `context` or `choices`. A text
        is the user's message if the model has a template, unless `raw`. The other keywords are the
        flags of `tokscope run` that spend compute.
        """
        scorers = Rewards(scorer)
        params = sampling_params or (
            SamplingParams(temperature=0) if method.get("rlm") else SamplingParams()
        )
        files = {} if step_scorer is None else {"step_scorer": os.fspath(step_scorer)}
        request = {
            "questions": questions_of(prompts),
            "sampling": {k: v for k, v in sampling_fields(params).items() if v is not None},
            "method": method | files | {"scorer": scorers.names},
            "raw": raw,
            "chat_template_kwargs": chat_template_kwargs or {},
        }
        found = self._native.solve(to_json(request), scorers.score)
        self._warn(stacklevel=3)
        return solutions_of(found)

    def trace(
        self,
        prompt: Prompt,
        names: str | Iterable[str] = "*",
        *,
        hooks: Mapping[str, Hook] | None = None,
    ) -> Trace:
        """Runs a text, ids or messages, and keeps the hooks that `names` match.

        Each of `hooks` is called once, with all the tokens. The trace has what it left.
        """
        if isinstance(names, Mapping) and any(map(callable, names.values())):
            raise ArgumentError("found functions among the names to keep; give them as hooks=")
        tokens = self._native.prompt_tokens(to_json(prompt_fields(prompt)))
        self._warn(stacklevel=3)
        dispatcher = Dispatcher(self._native, hooks, len(tokens))
        calls = dispatcher.of_prompt(0, len(tokens))
        arrays = self._native.trace(tokens, list(self.hooks(names)), calls)
        precision, metadata = self._native.trace_origin()
        return Trace(arrays, tokens, precision, dict(metadata))

    def hooks(self, names: str | Iterable[str] = "*") -> dict[str, int]:
        """The hooks that names or globs match, in the order of execution, with their widths."""
        patterns = [names] if isinstance(names, str) else list(names)
        return {name: self._widths[name] for name in self._native.matching(patterns)}

    def tokenize(self, text: str | Messages, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that a text, or a conversation in its template, starts from."""
        if isinstance(text, str):
            return self._native.tokenize(text, add_special_tokens)
        if not (is_conversation(text) and add_special_tokens):
            raise ArgumentError(
                f"found {text!r:.100}, expected one text, or messages with their special tokens"
            )
        return self._native.prompt_tokens(to_json({"messages": text}))

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of some ids. Special tokens give none."""
        return self._native.detokenize(token_ids(tokens))

    def close(self) -> None:
        """Stops the threads and frees the KV cache. Dropping the model does so too."""
        self._native.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = self.kernels if self.device == "cpu" else self.device
        return f"<LLM {self.name}, {place}, threads={self.threads}>"

    def _complete(
        self,
        prompts: list[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None,
        hooks: Mapping[str, Hook] | None,
        settings: dict[str, Any],
    ) -> list[Completion]:
        if not isinstance(params, Sequence):
            each = [sampling_fields(params or SamplingParams())] * len(prompts)
        elif len(params) == len(prompts):
            each = [sampling_fields(own) for own in params]
        else:
            raise ArgumentError(f"found {len(params)} SamplingParams for {len(prompts)} prompts")
        dispatcher = Dispatcher(self._native, hooks)
        streams: list[_native.Stream] = []
        try:
            for index, (prompt, sampling) in enumerate(zip(prompts, each)):
                try:
                    request = prompt_fields(prompt) | sampling | settings
                    streams.append(self._start(request, dispatcher, index))
                except ArgumentError as error:
                    raise (
                        type(error)(f"prompt {index}: {error}") if prompts[1:] else error
                    ) from None
            self._warn(stacklevel=4)
            ends = [stream.advance(True) for stream in streams]
            return [completion_of(end) for end in ends if isinstance(end, str)]
        finally:
            # A traceback keeps this frame, and the requests would run on in later calls.
            # Reversed, each is dropped from the front of the queue.
            streams.reverse()
            streams.clear()

    def _start(self, request: dict[str, Any], hooks: Dispatcher, index: int) -> _native.Stream:
        text = to_json(request)
        calls = hooks.of_prompt(index, len(self._native.prompt_tokens(text))) if hooks else None
        return self._native.start(text, calls)

    def _warn(self, stacklevel: int) -> None:
        for text in self._native.take_warnings():
            warnings.warn(text, TokscopeWarning, stacklevel=stacklevel)


def chat_fields(*values: object) -> dict[str, Any]:
    return dict(
        zip(["tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"], values)
    )
