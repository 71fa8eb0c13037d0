"""Hooks for the usual jobs: ablating, patching and keeping activations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from ._arrays import Array, numbers_in
from ._errors import ArgumentError, HookError
from ._selection import Chosen, Selection


class ReadyHook(ABC):
    """What `ablate`, `patch` and `Capture` give."""

    def begin(self, length: int | None) -> None:  # noqa: B027
        """Called before each run. A trace knows its length."""

    @abstractmethod
    def __call__(
        self, name: str, x: Array, positions: Any, prompt_index: int, prompt_length: int
    ) -> None: ...


class Ablation(ReadyHook):
    def __init__(self, columns: Chosen, positions: Chosen, value: Any) -> None:
        self.columns, self.positions, self.value = columns, positions, value

    def begin(self, length: int | None) -> None:
        if length is not None:
            self.positions.within(length)

    def __call__(
        self, name: str, x: Array, positions: Any, prompt_index: int, prompt_length: int
    ) -> None:
        rows = self.positions.among(positions, prompt_length)
        columns = self.columns.within(x.shape[1])
        if self.value.size not in (1, len(columns)):
            raise HookError(f"`value` has {self.value.size} numbers for {len(columns)} of {name}")
        x[rows[:, None], columns] = self.value


def ablate(
    columns: Selection = None, *, positions: Selection = None, value: Any = 0.0
) -> ReadyHook:
    """A hook that sets activations to `value`, a number or one for each chosen column.

    `columns` and `positions` are whole numbers, a mask or a slice; by default, all. A negative
    position counts from the prompt's end. Head h of size d is
    `slice(h * d, (h + 1) * d)` of `attn`.
    """
    numbers = numbers_in(value)
    if numbers is None or numbers.ndim > 1:
        raise ArgumentError(f"`value` is {value!r:.100}, expected a number or a vector")
    return Ablation(Chosen("columns", columns), Chosen("positions", positions), numbers)


class Patch(ReadyHook):
    def __init__(self, source: Mapping[str, Any], columns: Chosen, positions: Chosen) -> None:
        self.source, self.columns, self.positions = source, columns, positions

    def begin(self, length: int | None) -> None:
        if length is not None:
            self.positions.within(length)

    def __call__(
        self, name: str, x: Array, positions: Any, prompt_index: int, prompt_length: int
    ) -> None:
        import numpy as np

        values = numbers_in(self.source.get(name))
        if values is None:
            raise HookError(f"the source of the patch has no {name}")
        values = values[0] if values.shape[:-2] == (1,) else values
        if values.shape[1:] != x.shape[1:]:
            found, width = list(values.shape), x.shape[1]
            raise HookError(f"the patch for {name} is {found}, expected [tokens, {width}]")
        source = self.source
        known = source.positions(name) if isinstance(source, Capture) else np.arange(len(values))
        theirs = self.positions.within(known[-1] + 1)
        # What is counted from the source's end goes as far from this prompt's end.
        ours = theirs + self.positions.is_from_end() * (prompt_length - known[-1] - 1)
        is_held = np.isin(theirs, known)
        _, rows, picked = np.intersect1d(positions, ours[is_held], return_indices=True)
        source_rows = np.searchsorted(known, theirs[is_held][picked])
        columns = self.columns.within(x.shape[1])
        x[rows[:, None], columns] = values[source_rows[:, None], columns]


def patch(
    source: Mapping[str, Any], columns: Selection = None, *, positions: Selection = None
) -> ReadyHook:
    """A hook that takes activations from another run's trace or capture, at the same positions.

    `columns` and `positions` are as for `ablate`. Position -1 takes the source's last token to this
    prompt's last, whatever their lengths.
    """
    if not isinstance(source, Mapping):
        raise ArgumentError(f"`source` is {type(source).__name__}, expected a dict of arrays")
    return Patch(source, Chosen("columns", columns), Chosen("positions", positions))


class Capture(ReadyHook, Mapping[str, Array]):
    """A hook that keeps what it sees in its latest run. `capture[name]` is `[rows, width]`."""

    def __init__(self) -> None:
        # By prompt, name and position. A token comes twice if it is computed again.
        self._rows: dict[int, dict[str, dict[int, Array]]] = {}

    def begin(self, length: int | None) -> None:
        self._rows = {}

    def __call__(
        self, name: str, x: Array, positions: Any, prompt_index: int, prompt_length: int
    ) -> None:
        rows = self._rows.setdefault(prompt_index, {}).setdefault(name, {})
        rows.update(zip(positions.tolist(), x.copy()))

    def positions(self, name: str) -> Any:
        """The position of each row. At the logits, generation starts from the prompt's last."""
        import numpy as np

        return np.array(list(self._rows.get(0, {})[name]))

    def of_prompt(self, index: int) -> Capture:
        """That of one prompt of a batch. The capture itself stands for the first."""
        if index not in self._rows:
            raise ArgumentError(f"found prompt {index}, but the capture has {len(self._rows)}")
        part = Capture()
        part._rows[0] = self._rows[index]
        return part

    def __getitem__(self, name: str) -> Array:
        import numpy as np

        return np.stack(list(self._rows.get(0, {})[name].values()))

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows.get(0, {}))

    def __len__(self) -> int:
        return len(self._rows.get(0, {}))
