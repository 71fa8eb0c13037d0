"""Runs the command for `verify`, `train` and the like.

In a process of its own, a check is exactly the command's, and Ctrl-C ends it at once.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ._command import COMMAND
from ._errors import TokscopeError, TokscopeWarning, VerifyError

# Of the folders that hold a call's files. The command's notes on those mean nothing to the user.
SCRATCH_PREFIX = "tokscope-arrays-"
KEYWORDS = {"reference": "activations"}


def run(
    words: list[str],
    options: Mapping[str, object],
    folder: Path | None = None,
    score: Callable[[str, str], list[float]] | None = None,
) -> str:
    """Returns the output. `options` are by their Python names; a list repeats its flag.

    `score` answers the command when it asks for a function's rewards.
    """
    flags = [flag for name, value in options.items() for flag in flags_of(name, value)]
    error = ""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [*COMMAND, *words, *flags],
            cwd=folder,
            stdin=subprocess.PIPE if score else subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        try:
            for line in process.stderr or []:
                if error or line.startswith("error: "):
                    error += line.removeprefix("error: ")
                elif score and process.stdin and line.startswith("reward: "):
                    _, name, keywords = line.split(" ", 2)
                    print(json.dumps(score(name, keywords)), file=process.stdin, flush=True)
                elif line.startswith("warning: "):
                    # Level 4 is the user: a public function reaches this one through one other.
                    warnings.warn(line.removeprefix("warning: ").rstrip(), TokscopeWarning, 4)
                elif SCRATCH_PREFIX not in line:
                    # A first run may say that it installs PyTorch, which takes minutes.
                    print(line, end="", file=sys.stderr)
        except BaseException:
            process.terminate()
            raise
        finally:
            process.communicate()
        output.seek(0)
        text = output.read().decode()
    if process.returncode not in (0, 1) or not text:
        message = error.split("\n\nFor more information")[0].strip()
        raise VerifyError(
            in_python_words(message, options) or f"it ended with {process.returncode}"
        )
    return text


def result_of(
    words: list[str],
    options: Mapping[str, object],
    failure: type[TokscopeError],
    score: Callable[[str, str], list[float]] | None = None,
) -> dict[str, Any]:
    """`run`, for a command that prints JSON. Its error is raised as a `failure`."""
    try:
        result: dict[str, Any] = json.loads(run(words, options, score=score))
    except VerifyError as error:
        raise failure(*error.args) from None
    return result


def flags_of(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    values = value if isinstance(value, list) else [value]
    return [f"{flag}={os.fspath(it) if isinstance(it, os.PathLike) else it}" for it in values]


def in_python_words(message: str, options: Mapping[str, object]) -> str:
    """`--kv-type` becomes `kv_type=`, but not in a command that the message suggests."""

    def renamed(flag: re.Match[str]) -> str:
        name = "prompt" if flag[0] == "-p" else flag[0][2:].replace("-", "_")
        return f"{KEYWORDS.get(name, name)}=" if name in options else flag[0]

    advice, *command = re.split(r"(?=python \S+\.py|`tokscope )", message, maxsplit=1)
    return re.sub(r"(?<![\w-])(-p|--[a-z-]+)(?![\w-])", renamed, advice) + "".join(command)
