"""The activations of one run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from . import _native
from ._arrays import Array, to_numpy
from ._errors import ArgumentError


class Trace(dict[str, Array]):
    """Hooks' names and their `[tokens, width]` arrays, in the order of execution."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        tokens: list[int],
        precision: str,
        metadata: Mapping[str, str],
    ) -> None:
        super().__init__(arrays)
        self.tokens = tokens
        self.precision = precision
        """How the engine rounded, which decides the limits of `verify` and `diff`."""
        self.metadata = dict(metadata)

    def copy(self) -> Trace:
        """It shares the arrays, and keeps the tokens."""
        return Trace(self, self.tokens, self.precision, self.metadata)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace file, which the command reads."""
        import numpy as np

        if Path(path).suffix in (".npz", ".npy", ".pt"):
            raise ArgumentError(f"{path}: a trace is a safetensors file; give it that ending")
        arrays = [(name, np.ascontiguousarray(to_numpy(x), np.float32)) for name, x in self.items()]
        for name, array in arrays:
            if array.ndim != 2 or len(array) != len(self.tokens):
                raise ArgumentError(
                    f"{name} has shape {list(array.shape)}, expected [{len(self.tokens)}, width]"
                )
        _native.write_trace(path, self.tokens, self.precision, list(self.metadata.items()), arrays)

    def __repr__(self) -> str:
        names = list(self)
        shown = ", ".join(names if len(names) <= 6 else [*names[:3], "…", *names[-2:]])
        return f"<Trace of {len(self.tokens)} tokens at {len(names)} hooks: {shown}>"
