"""Finds what each tensor of a forward pass is computed from, and which of its axes are tokens."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from listener import Listener, Site, is_in_place

# An axis that has the first size in one run and the second in another counts tokens.
LENGTHS = (5, 7)
# Code that runs more often in one call of a module is a loop, over tokens or experts.
MOST_REPEATS = 4
# These give the same values in another shape, or some of them.
VIEWS = {"input", "output", "__get__", "__getitem__", "narrow", "select", "split", "chunk"}
VIEWS |= {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "t"}
VIEWS |= {"unsqueeze", "transpose", "permute", "swapaxes", "movedim", "contiguous", "clone"}
VIEWS |= {"to", "type", "type_as", "float", "detach", "dropout", "unbind", "tensor_split"}
VIEWS |= {"expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "split_with_sizes"}
# After these, the order of values depends on a choice, which each engine lays out its own way.
CHOICES = {"topk", "sort", "argsort", "nonzero", "argmax"}


@dataclass(eq=False)
class Value:
    site: Site
    shape: tuple[int, ...]
    is_float: bool
    inputs: list["Value"]
    # The shapes of the parameters that it is computed with.
    weights: list[tuple[int, ...]]
    module: torch.nn.Module
    reads_ids: bool = False
    follows_choice: bool = False
    is_replaceable: bool = True
    # Empty also if another run cannot find this value again.
    token_axes: list[int] = field(default_factory=list)
    # The earliest value of which this is only a view.
    origin: "Value" = field(init=False)

    def __post_init__(self) -> None:
        self.origin = self

    @property
    def is_inside_leaf(self) -> bool:
        is_leaf = next(self.module.children(), None) is None
        return is_leaf and self.site.op not in ("input", "output")

    @property
    def is_part(self) -> bool:
        return self.site.op in VIEWS and self.origin is self and bool(self.inputs)


class Survey(Listener):
    def __init__(self, model: Any, ids: Tensor) -> None:
        super().__init__(model)
        self.ids = ids
        self.values: list[Value] = []
        # Holding the tensor keeps its id from being used again.
        self.latest: dict[int, tuple[Tensor, Value]] = {}
        self.stored = {id(it) for it in [*model.parameters(), *model.buffers()]}

    def value_of(self, tensor: Tensor) -> Value | None:
        return self.latest.get(id(tensor), (None, None))[1]

    def sources(self, tensors: list[Tensor]) -> list[Value]:
        found = []
        for tensor in tensors:
            if value := self.value_of(tensor):
                found.append(value)
            elif tensor.is_floating_point() and tensor.ndim > 1 and id(tensor) not in self.stored:
                # Compiled code made it, unheard, from what this module has at hand.
                found += [*filter(None, map(self.value_of, self.calls[-1].inputs)), self.values[-1]]
        return found

    def hear(self, site: Site, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        call = self.calls[-1]
        is_view = site.op in VIEWS and not (site.op == "__getitem__" and len(inputs) > 1)
        is_blank = site.op.endswith("_like") or site.op.startswith("new_")
        inputs = [] if is_blank else inputs[:1] if is_view else inputs
        if is_view and inputs and id(inputs[0]) in self.stored:
            # A transposed matrix is still a weight. The value only keeps the tensor alive.
            self.stored.add(id(tensor))
        sources = self.sources([it for it in inputs if id(it) not in self.stored])
        weights = [tuple(it.shape) for it in inputs if id(it) in self.stored]
        shape = tuple(tensor.shape)
        is_float = tensor.is_floating_point() or tensor.is_complex()
        value = Value(site, shape, is_float, sources, weights, call.module)
        value.reads_ids = tensor is self.ids or any(it.reads_ids for it in sources)
        value.follows_choice = any(it.follows_choice for it in sources) or (
            value.reads_ids and value.site.op in CHOICES and any(it.is_float for it in sources)
        )
        if site.op == "output" and call.inputs and call.inputs[0].shape == tensor.shape:
            # A block of experts puts its rows back in order.
            value.follows_choice &= any(it.follows_choice for it in self.sources(call.inputs[:1]))
        is_whole = is_view and len(sources) == 1 and tensor.numel() >= inputs[0].numel()
        if is_whole and sources[0].is_float == value.is_float:
            value.origin = sources[0].origin
        value.is_replaceable = not tensor.is_complex()
        self.values.append(value)
        self.latest[id(tensor)] = (tensor, value)
        base = tensor._base if is_in_place(site.op) else None
        if base is not None and (before := self.value_of(base)):
            # The write goes through a window, which another tensor could not replace.
            whole = replace(value, shape=tuple(base.shape), inputs=[before, value])
            whole.reads_ids |= before.reads_ids
            for it in [*sources[:1], value, whole]:
                it.is_replaceable = False
            self.values.append(whole)
            self.latest[id(base)] = (base, whole)
        return tensor


def survey(model: Any) -> list[Value]:
    """Every value of a short run, in the order of execution."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    runs = []
    for length in LENGTHS:
        ids = (torch.arange(1, length + 1)[None] * 7919 + length) % vocabulary
        listener = Survey(model, ids)
        listener.run(ids, None)
        runs.append(listener.values)
    replaceable = [[it for it in run if it.is_replaceable] for run in runs]
    repeats = [Counter(it.site._replace(repeat=0) for it in run) for run in replaceable]
    other_shapes = {it.site: it.shape for it in replaceable[1]}
    for value in replaceable[0]:
        code, other = value.site._replace(repeat=0), other_shapes.get(value.site, ())
        if repeats[0][code] == repeats[1][code] <= MOST_REPEATS and len(other) == len(value.shape):
            sizes = list(zip(value.shape, other, strict=True))
            if all(pair == LENGTHS or pair[0] == pair[1] for pair in sizes):
                value.token_axes = [axis for axis, pair in enumerate(sizes) if pair == LENGTHS]
    return runs[0]
