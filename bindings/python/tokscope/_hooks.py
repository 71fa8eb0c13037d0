"""Functions that read and replace activations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Union

from . import _native
from ._arrays import Array, to_numpy
from ._errors import ArgumentError, HookError

Hook = Callable[..., Any]
"""`hook(name, x)`, where x is `[tokens, width]`. It reads x, changes it, or returns another.

It also gets `positions`, `tokens` and `prompt_index` if it has parameters of those names.
"""
Columns = Union[int, slice, Sequence[int], None]
Positions = Union[int, Iterable[int], None]
NativeHooks = tuple[list[str], Callable[[str, Array, list[int], list[int]], Array]]

EXTRAS = ("positions", "tokens", "prompt_index")


class Dispatcher:
    """Calls the hooks of one call to `trace` or `generate`."""

    def __init__(self, model: _native.Model, hooks: Mapping[str, Hook] | None) -> None:
        if hooks is not None and not isinstance(hooks, Mapping):
            raise ArgumentError(f"`hooks` is {hooks!r:.100}, expected a dict of names to functions")
        self._by_name: dict[str, list[tuple[Hook, list[str]]]] = {}
        self._failure: BaseException | None = None
        for pattern, hook in (hooks or {}).items():
            if not (isinstance(pattern, str) and callable(hook)):
                raise ArgumentError(
                    f"`hooks` has {pattern!r:.100}: {hook!r:.100}, expected a name and a function"
                )
            entry = (hook, extras_of(hook))
            for name in model.matching([pattern]):
                self._by_name.setdefault(name, []).append(entry)

    def of_prompt(self, index: int) -> NativeHooks | None:
        return (list(self._by_name), partial(self._call, index)) if self._by_name else None

    def _call(self, index: int, name: str, x: Array, positions: list[int], ids: list[int]) -> Array:
        # Ctrl-C may come in any prompt's hook, and must end the whole batch.
        if self._failure is not None:
            raise self._failure
        try:
            import numpy as np

            extras = dict(zip(EXTRAS, [np.array(positions), np.array(ids), index]))
            for hook, wanted in self._by_name[name]:
                returned = hook(name, x, **{key: extras[key] for key in wanted})
                x = x if returned is None else replacement(name, returned, x.shape)
            return x
        except BaseException as failure:
            self._failure = failure
            raise


def extras_of(hook: Hook) -> list[str]:
    try:
        parameters = list(inspect.signature(hook).parameters.values())[2:]
    except ValueError:
        # Some built-in functions have no signature.
        return []
    # One with another default is the user's own, as in `lambda name, x, positions=chosen: …`.
    unset = [it for it in parameters if it.default is it.empty or it.default is None]
    return [it.name for it in unset if it.name in EXTRAS]


def replacement(name: str, returned: object, shape: tuple[int, ...]) -> Array:
    import numpy as np

    array = to_numpy(returned)
    if array.shape != shape or array.dtype.kind not in "fiub":
        found = f"an array of shape {list(array.shape)}" if array.ndim else f"{returned!r:.100}"
        raise HookError(
            f"the hook at {name} returned {found}, expected None or numbers of shape {list(shape)}"
        )
    # A copy, since the next hook may change it.
    return np.array(array, dtype=np.float32, order="C")


def as_list(positions: Positions) -> list[int] | None:
    return (
        None
        if positions is None
        else to_numpy(list(positions) if isinstance(positions, Iterable) else [positions]).tolist()
    )


def index_of(rows: Any, columns: Columns) -> tuple[Any, Any]:
    """An index of those rows in those columns."""
    if columns is None or isinstance(columns, slice):
        return rows, columns or slice(None)
    return rows[:, None], to_numpy(columns).astype(int).reshape(-1)


def ablate(columns: Columns = None, *, positions: Positions = None, value: float = 0.0) -> Hook:
    """A hook that sets activations to `value`: all, or some columns at some positions.

    Head h of size d is the columns `slice(h * d, (h + 1) * d)` of `attn`.
    """
    chosen = as_list(positions)
    if chosen is not None and any(position < 0 for position in chosen):
        raise ArgumentError(
            "`positions` has a negative number, but the sequence's end is not known"
        )

    def hook(name: str, x: Array, positions: Any) -> None:
        import numpy as np

        rows = np.arange(len(x)) if chosen is None else np.flatnonzero(np.isin(positions, chosen))
        x[index_of(rows, columns)] = value

    return hook


def patch(
    source: Mapping[str, Any], columns: Columns = None, *, positions: Positions = None
) -> Hook:
    """A hook that takes activations from the trace of another run, at the positions that it has.

    A negative position counts from the end of `source`.
    """
    chosen = as_list(positions)

    def hook(name: str, x: Array, positions: Any) -> None:
        import numpy as np

        if name not in source:
            raise HookError(f"the source of the patch has no {name}")
        values = to_numpy(source[name])
        values = values[0] if values.shape[:-2] == (1,) else values
        if values.shape[1:] != x.shape[1:]:
            raise HookError(
                f"the patch for {name} is {list(values.shape)}, expected [tokens, {x.shape[1]}]"
            )
        known = np.arange(len(values))
        if chosen is not None and any(not -len(known) <= it < len(known) for it in chosen):
            raise HookError(f"the patch for {name} has {len(known)} rows, but positions {chosen}")
        rows = np.flatnonzero(np.isin(positions, known if chosen is None else known[chosen]))
        x[index_of(rows, columns)] = values[index_of(positions[rows], columns)]

    return hook


class Capture(Mapping[str, Array]):
    """A hook that keeps what it sees. `capture[name]` is then `[tokens, width]`."""

    def __init__(self) -> None:
        self._rows: dict[int, dict[str, list[tuple[int, Array]]]] = {}

    def __call__(self, name: str, x: Array, positions: Any, prompt_index: int) -> None:
        rows = self._rows.setdefault(prompt_index, {}).setdefault(name, [])
        # A token is computed again when memory runs short, or when the capture is used twice.
        while rows and rows[-1][0] >= positions[0]:
            rows.pop()
        rows += zip(positions, x.copy())

    def of_prompt(self, index: int) -> dict[str, Array]:
        """The arrays of one prompt of a batch. The capture itself stands for the first."""
        return {name: stacked(rows) for name, rows in self._rows.get(index, {}).items()}

    def __getitem__(self, name: str) -> Array:
        return stacked(self._rows.get(0, {})[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows.get(0, {}))

    def __len__(self) -> int:
        return len(self._rows.get(0, {}))


def stacked(rows: list[tuple[int, Array]]) -> Array:
    import numpy as np

    return np.stack([row for _, row in rows])
