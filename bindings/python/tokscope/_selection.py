"""Some columns or positions: all, a slice, whole numbers or a mask."""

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

    def rows(self, positions: list[int], prompt_length: int) -> list[tuple[int, bool]]:
        """The rows whose positions it has, in a sequence that may grow past its prompt.

        With each comes whether it was counted back from the prompt's end.
        """
        import numpy as np

        def resolved(index: int) -> int:
            if index < -prompt_length:
                raise HookError(f"`{self.what}` has {index}, but the prompt has {prompt_length}")
            return index + prompt_length if index < 0 else index

        if isinstance(self.index, slice):
            start = self.index.start or 0
            stop = positions[-1] + 1 if self.index.stop is None else resolved(self.index.stop)
            span = range(resolved(start), stop, self.index.step or 1)
            return [(row, start < 0) for row, position in enumerate(positions) if position in span]
        indices = np.flatnonzero(self.index) if self.index.dtype == bool else self.index
        chosen = {resolved(index): index < 0 for index in indices.tolist()}
        return [(row, chosen[it]) for row, it in enumerate(positions) if it in chosen]
