"""Scores a model on tasks."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import _subprocess
from ._errors import ArgumentError
from ._paths import AnyPath, paths_of
from ._rewards import Reward, Rewards


def evaluate(
    model: AnyPath,
    tasks: AnyPath | Iterable[Mapping[str, Any]],
    *,
    scorer: Reward | list[Reward] | None = None,
    against: AnyPath | Mapping[str, Any] | None = None,
    **flags: object,
) -> dict[str, Any]:
    """Returns what `tokscope eval --tasks --json` prints.

    `tasks` is a file, or records such as `{"prompt": ..., "answer": ...}`. `against` may be an
    earlier result. Each other flag of the command is a keyword, as in `self_consistency=8`.
    """
    if not isinstance(model, (str, os.PathLike)):
        raise ArgumentError(f"found {model!r:.100}, expected a model's path or name")
    scorers = Rewards(scorer)
    with tempfile.TemporaryDirectory(prefix=_subprocess.SCRATCH_PREFIX) as scratch:
        if isinstance(against, Mapping):
            earlier = Path(scratch, "earlier.json")
            earlier.write_text(json.dumps(dict(against)))
            against = earlier
        options = flags | {
            "model": model,
            "tasks": paths_of(tasks, Path(scratch, "tasks.jsonl")),
            "scorer": scorers.names,
            "against": against,
        }
        return _subprocess.result_of(["eval", "--json"], options, ArgumentError, scorers.score)
