"""The results of `tokscope bench`."""

from __future__ import annotations

import json
import os
from typing import Any

from . import _native


def load_sweep(*paths: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A dict for each row of sweeps' folders or files, or of llama-bench's output.

    `pandas.DataFrame(rows)` takes the list.
    """
    return [row for path in paths for row in json.loads(_native.sweep_rows(path))]
