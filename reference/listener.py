"""Hears every tensor that a PyTorch model makes, and says where in its code it was made."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

NOT_THE_MODEL = (str(Path(torch.__file__).parent), str(Path(__file__).with_suffix("")))
IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class Site(NamedTuple):
    """Names one tensor of a forward pass. It stays the same when the tokens change."""

    module: str
    call: int
    # The function, or "input" or "output" where a tensor enters or leaves the module.
    op: str
    # The instruction in each frame, from the module's `forward` down.
    code: tuple[int, ...]
    # Which of several results, inputs or outputs.
    slot: int
    # How often the same code has run before, in this call of the module.
    repeat: int


@dataclass
class Call:
    """One call of a module."""

    path: str
    module: torch.nn.Module
    number: int
    inputs: list[Tensor]
    repeats: Counter[tuple[str, tuple[int, ...], int]] = field(default_factory=Counter)

    def site(self, op: str, code: tuple[int, ...], index: int) -> Site:
        self.repeats[op, code, index] += 1
        return Site(self.path, self.number, op, code, index, self.repeats[op, code, index] - 1)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def is_in_place(op: str) -> bool:
    return op in IN_PLACE or (op.endswith("_") and not op.endswith("__"))


def place_in_forward() -> tuple[int, ...]:
    frame: FrameType | None = sys._getframe(2)
    code = []
    while frame and frame.f_code.co_name != "_call_impl":
        if not frame.f_code.co_filename.startswith(NOT_THE_MODEL):
            code.append(frame.f_lasti)
            if frame.f_code.co_name == "forward":
                break
        frame = frame.f_back
    return tuple(reversed(code))


class Listener(TorchFunctionMode):
    """A subclass says what to do with each tensor, and may change how functions compute."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.calls: list[Call] = []
        self.counts: Counter[str] = Counter()

    def hear(self, site: Site, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        """Returns the tensor, or another to take its place."""
        raise NotImplementedError

    def compute(self, op: str, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        return function(*arguments, **keywords)

    def run(self, ids: Tensor, positions: list[int] | None) -> None:
        inputs = {"input_ids": ids, "use_cache": False}
        # Not every model takes positions.
        if positions is not None:
            inputs["position_ids"] = torch.tensor([positions])
            # Without a mask, a jump in the positions is taken for the start of another sequence.
            inputs["attention_mask"] = torch.ones_like(ids)
        with torch.no_grad(), ExitStack() as stack:
            for path, module in self.model.named_modules():
                self.attach(stack, path, module)
            with self:
                self.model(**inputs)

    def attach(self, stack: ExitStack, path: str, module: torch.nn.Module) -> None:
        def enter(_: Any, arguments: Any, keywords: Any) -> None:
            inputs = list(tensors_in((arguments, keywords)))
            self.calls.append(Call(path, module, self.counts[path], inputs))
            self.counts[path] += 1
            self.at_boundary("input", inputs)

        def leave(_: Any, __: Any, output: Any) -> None:
            self.at_boundary("output", list(tensors_in(getattr(output, "logits", output))))
            self.calls.pop()

        stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(leave))

    def at_boundary(self, side: str, tensors: list[Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for index, tensor in enumerate(tensors):
                heard = self.hear(self.calls[-1].site(side, (), index), tensor, [tensor])
                if heard is not tensor:
                    tensor.copy_(heard)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        op = getattr(function, "__name__", "call")
        result = self.compute(op, function, arguments, keywords or {})
        made = arguments[0] if op == "__setitem__" else result
        several = isinstance(made, tuple | list) and any(isinstance(it, Tensor) for it in made)
        if not self.calls or not (several or isinstance(made, Tensor)):
            return result
        code, inputs = place_in_forward(), list(tensors_in((arguments, keywords)))
        heard = [
            self.hear(self.calls[-1].site(op, code, index), it, inputs)
            if isinstance(it, Tensor)
            else it
            for index, it in enumerate(made if several else [made])
        ]
        if several:
            is_same = all(new is old for new, old in zip(heard, made, strict=True))
            return result if is_same else type(made)(heard)
        if not is_in_place(op):
            return heard[0]
        if heard[0] is not made:
            made.copy_(heard[0])
        return result
