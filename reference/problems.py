"""Errors that are the input's fault, and are shown without a traceback."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Says what was found, what was expected, and the fix."""


@contextmanager
def reading(name: object, expected: str) -> Iterator[None]:
    """The libraries' parsers raise all kinds of exception, and seldom name the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as cause:
        raise InputError(
            f"{name}: cannot read {expected} ({cause}); check the name, or download it again"
        ) from cause


def exit_status(job: Callable[[], None]) -> int:
    try:
        job()
    except ModuleNotFoundError as missing:
        print(f"error: {missing}; run `pip install torch transformers gguf`", file=sys.stderr)
        return 2
    except (InputError, OSError) as problem:
        print(f"error: {problem}", file=sys.stderr)
        return 2
    return 0
