"""Saves the inputs and outputs of every submodule of a PyTorch model, for `tokscope verify`.

    with Recorder(model) as recorder:
        model(ids)  # Or several calls: chunks of a prompt, decode steps, or model.generate.
    recorder.save("dump.safetensors")

    tokscope verify -m MODEL --reference dump.safetensors --names auto

It is `tokscope.torch_dump`, or a copy of this file. It needs torch, and safetensors to save.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

KEPT_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ID_TYPES = (torch.int64, torch.int32)


@dataclass
class Piece:
    """What one step computed under one name."""

    values: Tensor
    # As the model held it. A view of [tokens, heads, d] as [heads, tokens, d] shows in them.
    strides: tuple[int, ...]


class Recorder:
    """Records one sequence. A submodule's output has its name, and its input NAME.input."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._steps: list[list[int]] = []
        self._positions: list[int] = []
        self._pieces: dict[str, dict[int, Piece]] = {}
        self._calls: Counter[str] = Counter()
        self._is_announced = False
        self._handles: list[RemovableHandle] = []

    def __enter__(self) -> Recorder:
        for name, module in self.model.named_modules():
            before = partial(self._before, name) if name else self._before_model
            after = partial(self._after, name) if name else self._after_model
            self._handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
            self._handles.append(module.register_forward_hook(after))
        return self

    def __exit__(self, *exception: object) -> None:
        while self._handles:
            self._handles.pop().remove()

    def step(self, ids: Tensor | Sequence[int]) -> None:
        """Announces the next tokens. Needed only if they are not passed to `model(...)` itself."""
        ids = torch.as_tensor(ids)
        if ids.numel() == 0 or ids.numel() != max(ids.shape, default=1):
            raise ValueError(f"the ids have shape {list(ids.shape)}; record one sequence at a time")
        self._steps.append(ids.flatten().tolist())
        self._calls.clear()
        self._is_announced = True

    def add(self, name: str, tensor: Tensor) -> None:
        """Records a tensor of this step that no module sees, such as the rotated queries."""
        if not self._steps:
            raise ValueError(f"{name} ran before any tokens were seen; call recorder.step(ids)")
        self._calls[name] += 1
        if self._calls[name] > 1:
            name = f"{name}#{self._calls[name]}"
        is_other_float = tensor.is_floating_point() and tensor.dtype not in KEPT_FLOATS
        # A copy, since the model may go on to change it in place.
        copy = tensor.detach().to("cpu", torch.float32 if is_other_float else None, copy=True)
        self._pieces.setdefault(name, {})[len(self._steps) - 1] = Piece(copy, tensor.stride())

    def tensors(self) -> dict[str, Tensor]:
        """What was recorded, in the order of execution, and then `tokens` and any `positions`."""
        if not self._steps:
            raise ValueError("nothing was recorded; run the model inside the `with` block")
        counts = [len(ids) for ids in self._steps]
        joined = {name: join(pieces, counts) for name, pieces in self._pieces.items()}
        tensors = {name: it.contiguous() for name, it in joined.items() if it is not None}
        tensors["tokens"] = torch.tensor([token for ids in self._steps for token in ids])
        if len(self._positions) == sum(counts):
            tensors["positions"] = torch.tensor(self._positions)
        return tensors

    def save(self, path: str | os.PathLike[str], precision: str | None = None) -> None:
        """`precision` is the model's arithmetic, such as "tf32", if its types do not tell it."""
        from safetensors.torch import save_file

        tensors = self.tensors()
        order = [name for name in self._pieces if name in tensors]
        metadata = {"producer": f"torch {torch.__version__}", "order": json.dumps(order)}
        if left_out := [name for name in self._pieces if name not in tensors]:
            metadata["left_out"] = json.dumps(left_out)
        if precision is not None:
            metadata["precision"] = precision
        target = Path(path)
        unfinished = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            save_file(tensors, unfinished, metadata)
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)

    def _before_model(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_announced:
            named = [kwargs[key] for key in ("input_ids", "tokens", "idx") if key in kwargs]
            ids = [it for it in [*named, *args] if isinstance(it, Tensor) and it.dtype in ID_TYPES]
            if not ids:
                raise ValueError("found no token ids among the arguments; call recorder.step(ids)")
            self.step(ids[0])
        self._is_announced = False
        if isinstance(positions := kwargs.get("position_ids"), Tensor):
            self._positions += positions.flatten().tolist()

    def _after_model(self, _: nn.Module, __: object, output: object) -> None:
        logits = getattr(output, "logits", output)
        if isinstance(logits, Mapping):
            logits = logits.get("logits", logits)
        # A loss may come before them.
        if found := [it for _, it in activations(logits) if it.dim() > 0]:
            self.add("logits", found[0])

    def _before(
        self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._add_all(f"{name}.input", f"{name}.input", [*activations(args), *activations(kwargs)])

    def _after(self, name: str, _: nn.Module, __: object, output: object) -> None:
        self._add_all(name, f"{name}.output", activations(output))

    def _add_all(self, first_name: str, stem: str, found: Iterable[tuple[str, Tensor]]) -> None:
        for index, (place, tensor) in enumerate(found):
            self.add(stem + place if index else first_name, tensor)


def activations(value: object, place: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors of floats in nested tuples, lists and dictionaries, each after its keys."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.numel() and not isinstance(value, nn.Parameter):
            yield place, value
    elif isinstance(value, (Mapping, tuple, list)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from activations(item, f"{place}_{key}")


def join(by_step: dict[int, Piece], counts: list[int]) -> Tensor | None:
    """One tensor for all steps, or None if it has no row for each token, as a mask has none."""
    pieces = list(by_step.values())
    tensors = [piece.values for piece in pieces]
    if len(pieces) < len(counts) or len({(it.dim(), it.dtype) for it in tensors}) > 1:
        return None
    if len(tensors) == 1:
        return tensors[0]

    def axis_of(sizes: list[int]) -> int | None:
        """The axis that has these sizes, in tensors whose other axes agree."""
        axes = [
            axis
            for axis in range(tensors[0].dim())
            if [it.shape[axis] for it in tensors] == sizes
            and len({it.shape[:axis] + it.shape[axis + 1 :] for it in tensors}) == 1
        ]
        if max(sizes) == 1:
            # The batch's axis comes first.
            return axes[1] if len(axes) > 1 and axes[0] == 0 else next(iter(axes), None)
        return max(axes, key=lambda axis: pieces[0].strides[axis], default=None)

    if (axis := axis_of(counts)) is not None:
        return torch.cat(tensors, axis)
    # The keys and values of a cache grow, so the last step has them all.
    if axis_of([sum(counts[: step + 1]) for step in range(len(counts))]) is not None:
        return tensors[-1]
    # Generation computes logits for each step's last token. Those of the sequence's end are kept.
    if (axis := axis_of([1] * len(counts))) is not None:
        last_chunk = max(step for step, count in enumerate(counts) if count > 1)
        return torch.cat(tensors[last_chunk:], axis)
    return None
