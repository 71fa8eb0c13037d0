"""Calls the functions that read and replace activations."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from . import _native
from ._arrays import Array, numbers_in
from ._errors import ArgumentError, HookError
from ._ready_hooks import ReadyHook

Hook = Callable[..., Any]
"""`hook(name, x)`, where x is `[tokens, width]`. It reads x, changes it, or returns another.

It also gets any of `positions`, `tokens`, `prompt_index` and `prompt_length` that it has a
parameter for.
"""
NativeHooks = tuple[list[str], Callable[[str, Array, list[int], list[int]], Array]]

EXTRAS = ("positions", "tokens", "prompt_index", "prompt_length")


class Dispatcher:
    """The hooks of one call to `trace` or `generate`. Its caller must keep it until the end."""

    def __init__(
        self, model: _native.Model, hooks: Mapping[str, Hook] | None, length: int | None = None
    ) -> None:
        if hooks is not None and not isinstance(hooks, Mapping):
            raise ArgumentError(f"`hooks` is {hooks!r:.100}, expected a dict of names to functions")
        self._by_name: dict[str, list[tuple[Hook, list[str]]]] = {}
        self._failure: BaseException | None = None
        # Once for each hook, even if it has several names.
        ready = {id(it): it for it in (hooks or {}).values() if isinstance(it, ReadyHook)}
        begun = {key: hook.begin(length) for key, hook in ready.items()}
        for pattern, hook in (hooks or {}).items():
            if not (isinstance(pattern, str) and callable(hook)):
                raise ArgumentError(
                    f"`hooks` has {pattern!r:.100}: {hook!r:.100}, expected a name and a function"
                )
            entry = (begun.get(id(hook), hook), extras_of(hook))
            for name in model.matching([pattern]):
                self._by_name.setdefault(name, []).append(entry)

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def of_prompt(self, index: int, length: int) -> NativeHooks:
        # Weakly, since the garbage collector cannot see a cycle that passes through the extension.
        this = weakref.proxy(self)

        def call(name: str, x: Array, positions: list[int], tokens: list[int]) -> Array:
            import numpy as np

            extras = [np.array(positions), np.array(tokens), index, length]
            return Dispatcher._call(this, name, x, dict(zip(EXTRAS, extras)))

        return list(self._by_name), call

    def _call(self, name: str, x: Array, extras: dict[str, object]) -> Array:
        # One prompt's exception ends the whole batch.
        if self._failure is not None:
            raise self._failure
        try:
            for place, (hook, wanted) in enumerate(self._by_name[name]):
                # The hook before may have kept its array.
                x = x.copy() if place > 0 else x
                returned = hook(name, x, **{key: extras[key] for key in wanted})
                x = x if returned is None else replacement(name, returned, x.shape)
            return x
        except Exception as failure:
            self._failure = failure
            raise


def extras_of(hook: Hook) -> list[str]:
    try:
        parameters = list(inspect.signature(hook).parameters.values())[2:]
    except ValueError:
        # Some built-in functions have no signature.
        return []
    extras = [it for it in parameters if it.name in EXTRAS]
    for it in extras:
        # As in `lambda name, x, positions=chosen: …`, where passing ours would hide the user's.
        if it.default is not it.empty and it.default is not None:
            raise ArgumentError(
                f"a hook's parameter `{it.name}` has a default, but tokscope passes that name; "
                "remove the default, or rename the parameter"
            )
    return [it.name for it in extras]


def replacement(name: str, returned: object, shape: tuple[int, ...]) -> Array:
    import numpy as np

    array = numbers_in(returned)
    if array is None or array.shape != shape:
        sizes = [] if array is None else list(array.shape)
        found = f"an array of shape {sizes}" if sizes else f"{returned!r:.100}"
        raise HookError(
            f"the hook at {name} returned {found}, expected None or numbers of shape "
            f"{list(shape)}; it is called as hook(name, x)"
        )
    return np.ascontiguousarray(array, dtype=np.float32)
