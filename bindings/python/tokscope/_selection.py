"""Some places along one axis: all, a slice, whole numbers or a mask."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Union

from ._arrays import numbers_in, to_list
from ._errors import ArgumentError, HookError

Selection = Union[int, slice, Iterable[int], None]


class Chosen:
    def __init__(self, what: str, selection: Selection) -> None:
        self.what = what
        self.index: Any = slice(None) if selection is None else selection
        """A slice, or an array of integers or of bools."""
        if isinstance(self.index, slice):
            is_valid = (self.index.step or 1) > 0
        else:
            listed = to_list(selection)
            self.index = numbers_in(list(listed) if isinstance(listed, Iterable) else [listed])
            is_list = self.index is not None and self.index.ndim == 1
            is_valid = is_list and self.index.size > 0 and self.index.dtype.kind != "f"
        if not is_valid:
            raise ArgumentError(
                f"`{what}` is {selection!r:.100}, expected whole numbers, a mask or a rising slice"
            )

    def within(self, size: int) -> Any:
        """Its indices in an axis of this size. None at all, or one outside, is an error."""
        import numpy as np

        try:
            indices = np.arange(size)[self.index]
        except IndexError:
            indices = np.arange(0)
        if indices.size == 0 or (isinstance(self.index, slice) and (self.index.stop or 0) > size):
            raise HookError(f"`{self.what}` is {self.index}, expected some of the {size} there are")
        return indices

    def is_from_end(self) -> Any:
        """Whether it is counted from the end: for all its indices, or for each."""
        if isinstance(self.index, slice):
            return (self.index.start or 0) < 0
        return self.index.dtype != bool and self.index < 0

    def among(self, positions: Any, prompt_length: int) -> Any:
        """The rows whose positions it has, in a sequence that may grow past its prompt."""
        import numpy as np

        def from_start(index: Any) -> Any:
            return None if index is None else index + prompt_length * (index < 0)

        if isinstance(self.index, slice):
            ends = [from_start(it) for it in (self.index.start, self.index.stop)]
            start, stop = (it and max(it, 0) for it in ends)
            chosen = np.arange(positions.max() + 1)[start : stop : self.index.step]
        else:
            is_mask = self.index.dtype == bool
            chosen = np.flatnonzero(self.index) if is_mask else from_start(self.index)
        return np.flatnonzero(np.isin(positions, chosen))
