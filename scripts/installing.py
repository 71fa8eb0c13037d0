"""What the tests and the check of install.sh and of bundles share."""

import hashlib
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from scripts.common import ROOT

INSTALLER = ROOT / "install.sh"
# All that a bundle may ask of a board.
BOARD_TOOLS = (
    "sh tar cat chmod cut df dirname head mkdir mv rm rmdir sha256sum sort tail tr uname wc"
)


@dataclass
class Home:
    """A user's home folder, and the whole environment of their commands."""

    path: Path
    variables: dict[str, str] = field(default_factory=lambda: {"PATH": "/usr/bin:/bin"})

    def __post_init__(self) -> None:
        self.path.mkdir(parents=True)
        self.variables["HOME"] = str(self.path)

    @property
    def prefix(self) -> Path:
        return self.path / ".local"

    def attempt(self, *command: object) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [str(word) for word in command],
            cwd=self.path,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )

    def run(self, *command: object) -> str:
        done = self.attempt(*command)
        assert done.returncode == 0, f"{command} gave {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def refuses(self, reason: str, *command: object) -> None:
        """The command ends with status 2, and changes nothing here."""
        before = self.contents()
        done = self.attempt(*command)
        assert done.returncode == 2 and reason in done.stderr, (done.returncode, done.stderr)
        assert self.contents() == before

    def contents(self) -> dict[str, str]:
        """The hash of each file, and an empty text for each folder."""

        def digest(path: Path) -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        paths = self.path.rglob("*")
        return {str(it.relative_to(self.path)): digest(it) if it.is_file() else "" for it in paths}


def board_tools(folder: Path, busybox: bool = False) -> str:
    """Fills a folder with BOARD_TOOLS, to be the whole PATH."""
    folder.mkdir(parents=True)
    for name in BOARD_TOOLS.split():
        program = shutil.which("busybox" if busybox else name)
        assert program, f"found no {name}"
        (folder / name).symlink_to(program)
    return str(folder)


def write_script(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path
