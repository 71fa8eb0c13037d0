"""Generation, a token at a time."""

from __future__ import annotations

from . import _native
from ._outputs import Chunk, Completion, chunk_of, completion_of


class Stream:
    """An iterator of chunks. Dropping it, leaving its `with` block or an exception cancels it."""

    def __init__(self, native: _native.Stream) -> None:
        self._native = native
        self._has_ended = False
        self.completion: Completion | None = None
        """The whole answer, once the stream has ended or been cancelled."""

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Chunk:
        found = None if self._has_ended else self._native.advance(False)
        if found is not None:
            has_ended, text = found
            if not has_ended:
                return chunk_of(text)
            self.completion = completion_of(text)
        self._has_ended = True
        raise StopIteration

    def cancel(self) -> None:
        """Ends it with the chunks that have been read. Any thread may call this."""
        if text := self._native.cancel():
            self.completion = completion_of(text)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
