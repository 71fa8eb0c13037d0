"""Generation, a token at a time."""

from __future__ import annotations

from . import _native
from ._hooks import Dispatcher
from ._outputs import Chunk, Completion, chunk_of, completion_of


class Stream:
    """An iterator of chunks. Dropping it, leaving its `with` block or an exception cancels it."""

    def __init__(self, native: _native.Stream, hooks: Dispatcher) -> None:
        self._native = native
        self._hooks = hooks
        self.completion: Completion | None = None
        """The whole answer, once the stream has ended or been cancelled."""

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Chunk:
        try:
            found = self._native.advance(False)
        except StopIteration as cause:
            # As in a generator: it would pass for the stream's own end.
            raise RuntimeError("a hook raised StopIteration") from cause
        if isinstance(found, tuple):
            return chunk_of(*found)
        if found:
            self.completion = completion_of(found)
        raise StopIteration

    def cancel(self) -> None:
        """Ends it with the chunks that have been read. Any thread may call this."""
        if text := self._native.cancel():
            self.completion = completion_of(text)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
