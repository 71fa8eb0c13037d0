"""Errors that are the input's fault, and are shown without a traceback."""

from collections.abc import Iterator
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
