"""Writes a user's arrays, or what a PyTorch module computes, as a file for the command."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._arrays import to_numpy
from ._errors import ArgumentError
from ._trace import Trace


def write(arrays: Mapping[str, Any], tokens: list[int] | None, stem: Path) -> Path:
    """`stem` gets the ending of its format. `tokens` are added unless the arrays have their own."""
    import numpy as np

    if isinstance(arrays, Trace):
        arrays.save(stem.with_suffix(".safetensors"))
        return stem.with_suffix(".safetensors")
    if not arrays:
        raise ArgumentError(f"`{stem.name}` is empty; expected some arrays")
    if tokens is not None and "tokens" not in arrays:
        arrays = {**arrays, "tokens": tokens}
    # Not numpy.savez, which takes names such as "file" for its own arguments.
    with zipfile.ZipFile(stem.with_suffix(".npz"), "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, numbers(name, value))
    return stem.with_suffix(".npz")


def numbers(name: object, value: object) -> Any:
    try:
        array = to_numpy(value)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if not isinstance(name, str) or array is None or array.dtype.kind not in "fiub":
        raise ArgumentError(
            f"found {name!r:.100}: {type(value).__name__}, expected a name and one array of numbers"
        )
    return array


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
