"""Writes a port's tensors in its porter's layouts and container, under meaningless names."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from scripts.porters import ops
from scripts.porters.ops import Ids
from scripts.porters.port import Tensor
from scripts.porters.styles import EXTRAS, Style


def invent_names(tensors: list[Tensor], style: Style, random: np.random.Generator) -> list[str]:
    words: dict[object, str] = {}
    names = []
    for tensor in tensors:
        key = tensor.role if style.naming else (tensor.role, tensor.layer)
        while key not in words:
            word = "".join(random.choice(list("bcdfghjkmnpqrstvwxz"), 6))
            if word not in words.values():
                words[key] = word
        if style.naming is None or tensor.layer is None:
            names.append(words[key])
        else:
            layer = tensor.layer
            names.append(style.naming.format(role=words[key], layer=layer, ordinal=layer + 1))
    return names


def arrange(tensor: Tensor, style: Style) -> NDArray[Any]:
    x = tensor.values
    if tensor.role in EXTRAS:
        whole = tensor.role in ("positions", "expert_ids")
        return np.ascontiguousarray(x, np.int32 if whole else np.float32)
    if tensor.head and style.heads == "first":
        x = ops.split_heads(x, tensor.head)
    if tensor.head and style.heads == "split":
        x = x.reshape(len(x), -1, tensor.head)
    if tensor.role == "logits" and style.last_logits:
        x = x[0]
    if style.batch_axis:
        x = x[None]
    return np.asfortranarray(x) if style.fortran else np.ascontiguousarray(x)


def as_stored(x: NDArray[Any], half: bool) -> torch.Tensor:
    """Safetensors has a type for bf16, which NumPy's files lack."""
    tensor = torch.tensor(x)
    exact = half and x.dtype == np.float32 and np.array_equal(ops.bf16(x), x)
    return tensor.bfloat16() if exact else tensor


def write(
    stem: Path, tensors: list[Tensor], ids: Ids, style: Style, half: bool, seed: int
) -> tuple[Path, list[str]]:
    """Returns the dump's path and each tensor's name."""
    random = np.random.default_rng(seed)
    names = invent_names(tensors, style, random)
    order = range(len(names)) if style.naming else random.permutation(len(names)).tolist()
    arrays: dict[str, Any] = {"tokens": ids}
    arrays |= {names[index]: arrange(tensors[index], style) for index in order}
    path = stem if style.container == "npy" else stem.with_name(f"{stem.name}.{style.container}")
    partial = path.with_name(f".partial-{path.name}")
    if style.container == "npy":
        for old in [partial, path]:
            shutil.rmtree(old, ignore_errors=True)
        partial.mkdir()
        for name, array in arrays.items():
            np.save(partial / f"{name}.npy", array)
    elif style.container == "npz":
        (np.savez_compressed if style.fortran else np.savez)(partial, **arrays)
    else:
        save_file({name: as_stored(array, half) for name, array in arrays.items()}, partial)
    partial.replace(path)
    return path, names
