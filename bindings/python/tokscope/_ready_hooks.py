"""Hooks for the usual jobs: ablating, patching and keeping activations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ._arrays import Array, numbers_in
from ._errors import ArgumentError, HookError
from ._selection import Chosen, Selection


class ReadyHook(ABC):
    """What `ablate`, `patch` and `Capture` give."""

    @abstractmethod
    def begin(self, length: int | None) -> Callable[..., None]:
        """Returns what to call during one run. A trace knows its length."""

    @abstractmethod
    def __call__(
        self, name: str, x: Array, positions: Any, prompt_index: int, prompt_length: int
    ) -> None: ...


@dataclass
class Edit(ReadyHook):
    columns: Chosen
    positions: Chosen

    def begin(self, length: int | None) -> Callable[..., None]:
        if length is not None:
            self.positions.within(length)
        return self


@dataclass
class Ablation(Edit):
    value: Any

    def __call__(
        self, name: str, x: Array, positions: Any, prompt_index: int, prompt_length: int
    ) -> None:
        columns = self.columns.within(x.shape[1])
        if self.value.size not in (1, len(columns)):
            raise HookError(f"`value` has {self.value.size} numbers for {len(columns)} of {name}")
        for row, _ in self.positions.rows(positions.tolist(), prompt_length):
            x[row, columns] = self.value


def ablate(
    columns: Selection = None, *, positions: Selection = None, value: Any = 0.0
) -> ReadyHook:
    """A hook that sets activations to `value`, a number or one for each chosen column.

    `columns` and `positions` are whole numbers, a mask or a slice; by default, all. A negative
    position counts from the prompt's end. Head h of size d is `slice(h * d, (h + 1) * d)`.
    """
    numbers = numbers_in(value)
    if numbers is None or numbers.ndim > 1:
        raise ArgumentError(f"`value` is {value!r:.100}, expected a number or a vector")
    return Ablation(Chosen("columns", columns), Chosen("positions", positions), numbers)


@dataclass
class Kept:
    """One prompt's rows, by name and position."""

    prompt_length: int
    rows: dict[str, dict[int, Array]] = field(default_factory=dict)


@dataclass
class Patch(Edit):
    source: Mapping[str, Any]

    def __call__(
        self, name: str, x: Array, positions: Any, prompt_index: int, prompt_length: int
    ) -> None:
        columns = self.columns.within(x.shape[1])
        source, source_length = self._rows_of(name, prompt_index)
        for row, is_from_end in self.positions.rows(positions.tolist(), prompt_length):
            position = positions[row] + (source_length - prompt_length if is_from_end else 0)
            if position in source:
                if source[position].shape != x[row].shape:
                    found, width = list(source[position].shape), x.shape[1]
                    raise HookError(f"the patch for {name} has rows of {found}, expected [{width}]")
                x[row, columns] = source[position][columns]
            # A slice takes what there is, but numbers ask for just those rows.
            elif not isinstance(self.positions.index, slice):
                raise HookError(
                    f"`positions` needs row {position} of {name}, which the patch lacks"
                )

    def _rows_of(self, name: str, prompt_index: int) -> tuple[Mapping[int, Array], int]:
        """The source's rows by position, and its prompt's length."""
        if name not in self.source:
            raise HookError(f"the source of the patch has no {name}")
        if isinstance(self.source, Capture):
            kept = self.source._of(prompt_index if len(self.source._prompts) > 1 else 0)
            return kept.rows[name], kept.prompt_length
        values = numbers_in(self.source[name])
        if values is None or values.ndim < 2:
            raise HookError(f"the patch for {name} is not an array of [tokens, width]")
        values = values[0] if values.shape[:-2] == (1,) else values
        return Rows(values), len(values)


@dataclass
class Rows(Mapping[int, Array]):
    """An array as its rows by position."""

    array: Any

    def __getitem__(self, position: int) -> Any:
        if not 0 <= position < len(self.array):
            raise KeyError(position)
        return self.array[position]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.array)


def patch(
    source: Mapping[str, Any], columns: Selection = None, *, positions: Selection = None
) -> ReadyHook:
    """A hook that takes activations from another run's trace or capture, at the same positions.

    `columns` and `positions` are as for `ablate`. Position -1 takes the last token of the source's
    prompt to that of this one, whatever their lengths. A batch's capture patches prompt by prompt.
    """
    if not isinstance(source, Mapping):
        raise ArgumentError(f"`source` is {type(source).__name__}, expected a dict of arrays")
    return Patch(Chosen("columns", columns), Chosen("positions", positions), source)


class Capture(ReadyHook, Mapping[str, Array]):
    """A hook that keeps what it sees in its latest run. `capture[name]` is `[rows, width]`."""

    def __init__(self) -> None:
        self._prompts: dict[int, Kept] = {}

    def begin(self, length: int | None) -> Callable[..., None]:
        # An earlier stream that is still open goes on filling its own.
        run = Capture()
        self._prompts = run._prompts
        return run

    def __call__(
        self, name: str, x: Array, positions: Any, prompt_index: int, prompt_length: int
    ) -> None:
        kept = self._prompts.setdefault(prompt_index, Kept(prompt_length))
        # A token comes twice if it is computed again.
        kept.rows.setdefault(name, {}).update(zip(positions.tolist(), x.copy()))

    def positions(self, name: str) -> Any:
        """The position of each row. At the logits, generation starts from the prompt's last."""
        import numpy as np

        return np.array(list(self._first[name]))

    def of_prompt(self, index: int) -> Capture:
        """That of one prompt of a batch. The capture itself stands for the first."""
        part = Capture()
        part._prompts[0] = self._of(index)
        return part

    def _of(self, index: int) -> Kept:
        if index not in self._prompts:
            raise ArgumentError(f"found prompt {index}, but the capture has {len(self._prompts)}")
        return self._prompts[index]

    @property
    def _first(self) -> dict[str, dict[int, Array]]:
        return self._prompts[0].rows if 0 in self._prompts else {}

    def __getitem__(self, name: str) -> Array:
        import numpy as np

        return np.stack(list(self._first[name].values()))

    def __contains__(self, name: object) -> bool:
        return name in self._first

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)
