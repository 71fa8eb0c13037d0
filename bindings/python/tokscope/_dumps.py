"""Writes a user's arrays, or what a PyTorch module computes, as a file for the command."""

from __future__ import annotations

import itertools
import statistics
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._arrays import numbers_in
from ._errors import ArgumentError
from ._trace import Trace

# The names under which the command looks for a dump's ids.
ID_NAMES = ("tokens", "input_ids", "inp_tokens", "token_ids", "ids")


def own_tokens(arrays: Mapping[str, Any]) -> Any:
    if isinstance(arrays, Trace):
        return arrays.tokens
    return next((arrays[name] for name in ID_NAMES if name in arrays), None)


def write(arrays: Mapping[str, Any], tokens: list[int] | None, stem: Path) -> Path:
    """`stem` gets the ending of its format. `tokens` are added unless the arrays have their own."""
    import numpy as np

    if isinstance(arrays, Trace):
        arrays.save(stem.with_suffix(".safetensors"))
        return stem.with_suffix(".safetensors")
    if not arrays:
        raise ArgumentError(f"`{stem.name}` is empty; expected some arrays")
    if tokens is not None and own_tokens(arrays) is None:
        arrays = {**arrays, "tokens": tokens}
    # Not numpy.savez, which takes names such as "file" for its own arguments.
    with zipfile.ZipFile(stem.with_suffix(".npz"), "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, numbers(name, value))
    return stem.with_suffix(".npz")


def numbers(name: object, value: object) -> Any:
    array = numbers_in(value)
    if not isinstance(name, str) or array is None:
        raise ArgumentError(
            f"found {name!r:.100}: {type(value).__name__}, expected a name and one array of numbers"
        )
    return array


def token_count(arrays: Mapping[str, Any]) -> int:
    """The commonest size of the axis before the last, as in `[tokens, width]`."""
    shapes = [numbers(name, value).shape for name, value in arrays.items()]
    return int(statistics.mode([shape[-2] for shape in shapes if len(shape) > 1] or [1]))


def record(module: Any, tokens: list[int]) -> dict[str, Any]:
    """Every submodule's inputs and outputs, in `module(ids)` with ids of shape `[1, tokens]`."""
    import torch

    from .torch_dump import Recorder

    tensors = itertools.chain(module.parameters(), module.buffers())
    device = next((tensor.device for tensor in tensors), None)
    modes = [(part, part.training) for part in module.modules()]
    try:
        with torch.no_grad(), Recorder(module.eval()) as recorder:
            module(torch.tensor([tokens], device=device))
    finally:
        for part, was_training in modes:
            part.training = was_training
    return recorder.tensors()
