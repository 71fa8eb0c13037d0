"""Fine-tunes a model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from . import _subprocess
from ._errors import TrainError
from ._paths import AnyPath, paths_of
from ._rewards import Reward, Rewards


def train(
    model: AnyPath,
    data: AnyPath | Iterable[AnyPath] | Iterable[Mapping[str, Any]],
    output: AnyPath,
    *,
    method: Literal["lora", "full", "grpo", "step-scorer", "reward-model"] = "lora",
    reward: Reward | list[Reward] | None = None,
    targets: str | Iterable[str] | None = None,
    validation_data: AnyPath | Iterable[AnyPath] | Iterable[Mapping[str, Any]] | None = None,
    **flags: object,
) -> dict[str, Any]:
    """Writes the folder `output` as `tokscope train` does, and returns what `--json` prints.

    `data` is files, folders or hub data sets, or else records such as `{"text": ...}`. Each other
    flag of the command is a keyword, as in `steps=100, lr=1e-3, pack=True`. After Ctrl-C, the same
    call resumes. A run that cannot start, or whose loss is not finite, is a `TrainError`.

    For `grpo`, a reward is a name, a function in TRL's form, or such a function and its weight.
    """
    rewards = Rewards(reward)
    with tempfile.TemporaryDirectory(prefix=_subprocess.SCRATCH_PREFIX) as scratch:
        options = flags | {
            "model": model,
            "output": output,
            "method": method,
            "reward": rewards.names,
            "targets": targets if targets is None or isinstance(targets, str) else list(targets),
            "data": paths_of(data, Path(scratch, "data.jsonl")),
        }
        if validation_data is not None:
            options["validation_data"] = paths_of(validation_data, Path(scratch, "held.jsonl"))
        return _subprocess.result_of(["train", "--json"], options, TrainError, rewards.score)
