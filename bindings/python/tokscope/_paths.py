"""Paths for the command, from paths or from records in memory."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Union

from ._errors import ArgumentError

AnyPath = Union[str, os.PathLike[str]]


def paths_of(data: AnyPath | Iterable[object], scratch: Path) -> list[object]:
    """Records are written to `scratch`, one at a time."""
    if isinstance(data, (str, os.PathLike)):
        return [data]
    paths: list[object] = []
    with scratch.open("w", encoding="utf-8") as file:
        for item in data:
            if isinstance(item, Mapping):
                file.write(json.dumps(dict(item)) + "\n")
            elif isinstance(item, (str, os.PathLike)):
                paths.append(item)
            else:
                raise ArgumentError(f"found {type(item).__name__}, expected a path or a dict")
        paths += [scratch] if file.tell() else []
    if not paths:
        raise ArgumentError("found no data; give paths, or records such as {'text': ...}")
    return paths
