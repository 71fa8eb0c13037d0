"""An empty folder outside the checkout, and the judge of what is installed there."""

import json
import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.common import ROOT, SMOLLM

PROMPT = "The capital of France is"
COUNT = 8
CPU = platform.machine().replace("arm64", "aarch64")
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
EXACT = ["-m", SMOLLM, "-p", PROMPT, "--exact"]
GREEDY = ["run", *EXACT, "--temp", 0, "-n", COUNT, "--json"]
# Through these, a program could reach the checkout or another installation.
HIDDEN = ["PYTHONPATH", "NODE_PATH", "TOKSCOPE", "TOKSCOPE_PYTHON"]


class Skipped(Exception):
    """This machine lacks a tool. The message says which."""


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise SystemExit(problem)


def only(folder: Path, pattern: str) -> Path:
    found = list(folder.glob(pattern))
    require(len(found) == 1, f"{folder} has {len(found)} files like {pattern}, expected one")
    return found[0]


@dataclass
class Place:
    folder: Path
    reference: Path
    """The command that everything is compared with."""
    files: Path | None
    """The folder of a release's files, if they are not to be built."""

    def run(
        self, *command: object, cwd: Path | None = None, env: dict[str, str] | None = None
    ) -> str:
        words = [str(word) for word in command]
        kept = {name: value for name, value in os.environ.items() if name not in HIDDEN}
        done = subprocess.run(
            words, cwd=cwd or self.folder, env=kept | (env or {}), capture_output=True, text=True
        )
        output = done.stdout[-2000:] + done.stderr[-4000:]
        require(done.returncode == 0, f"{' '.join(words)} gave {done.returncode}:\n{output}")
        return done.stdout

    def judge_answer(self, who: str, found: dict[str, Any]) -> None:
        expected = json.loads(self.run(self.reference, *GREEDY))
        require(len(expected["tokens"]) == COUNT, f"the command stopped early: {expected}")
        for field in ["tokens", "text"]:
            require(found[field] == expected[field], f"{who} gave {found}, expected {expected}")
        print(f"  {who}: the command's {COUNT} tokens, {found['text']!r}")

    def judge_trace(self, who: str, trace: Path) -> None:
        expected = self.folder / "expected.safetensors"
        self.run(self.reference, "trace", *EXACT, "-o", expected)
        # A trace that lacked hooks would be a partial pass.
        self.run(self.reference, "diff", expected, trace, "--strict")
        print(f"  {who}: the command's trace")

    def judge_command(self, *command: object) -> None:
        self.judge_answer("tokscope run", json.loads(self.run(*command, *GREEDY)))
        # The built-in model and its PyTorch trace are packaged through symbolic links.
        self.run(*command, "verify")
        print("  tokscope verify: passed")
