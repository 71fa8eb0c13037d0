"""Turns documents, code, tables and hub data sets into JSON Lines."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Literal

from . import _subprocess
from ._errors import ArgumentError, DataError
from ._paths import AnyPath


def ingest(
    sources: AnyPath | Iterable[AnyPath],
    output: AnyPath,
    *,
    format: Literal["text", "completion", "messages", "code", "keep"] = "text",
    max_chars: int | None = None,
    limit: int | None = None,
    keep_duplicates: bool = False,
    strict: bool = False,
    text_column: str | list[str] | None = None,
    prompt_column: str | list[str] | None = None,
    completion_column: str | None = None,
    messages_column: str | None = None,
    all_columns: bool = False,
    include: str | list[str] | None = None,
    exclude: str | list[str] | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> dict[str, Any]:
    """Writes `output` as `tokscope ingest` does, and returns the summary that `--json` prints.

    `sources` are files, folders or hub data sets. An unreadable file or a bad record is a
    `TokscopeWarning`, or with `strict` a `DataError`.
    """
    # Every argument but the first is the flag of its name.
    options = {name: value for name, value in locals().items() if name != "sources"}
    paths = [sources] if isinstance(sources, (str, os.PathLike)) else list(sources)
    if not paths:
        raise ArgumentError("found no sources; name a file, a folder or a hub data set")
    names = [os.fspath(path) for path in paths]
    words = [f"./{name}" if name.startswith("-") else name for name in names]
    return _subprocess.result_of(["ingest", "--json", *words], options, DataError)
