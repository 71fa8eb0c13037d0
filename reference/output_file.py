"""Writes a file so that no input is replaced and nothing partial stays, as tokscope does."""

import os
import re
import secrets
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

from problems import InputError

# A file that appears under one of these names changes the model in its folder.
MODEL_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|(tokenizer|special_tokens_map)\.json"
    r"|chat_template\.(jinja|json)|(model\.safetensors|pytorch_model\.bin)(\.index\.json)?"
)
PARTIAL = ".partial-tokscope-"


def refuse_inputs(output: Path, files: Iterable[Path], folders: Iterable[Path]) -> None:
    """All that a model's folder holds is an input, read or not, but for earlier traces."""
    target = Path(os.path.realpath(output))
    if target.exists() and not target.is_file():
        raise InputError(f"{output}: found a folder or device; name a file")

    def is_output(path: Path) -> bool:
        return target.exists() and path.exists() and path.samefile(target)

    def is_part_of(folder: Path) -> bool:
        if target.parent == folder.resolve() and MODEL_FILE.fullmatch(target.name):
            return True
        is_inside = target.is_relative_to(folder.resolve()) or any(map(is_output, folder.iterdir()))
        return is_inside and target.exists() and not is_trace(target)

    is_download = re.search(r"/models--[^/]+/(blobs|snapshots|refs)/", target.as_posix())
    if (
        any(map(is_output, files))
        or any(map(is_part_of, folders))
        or (is_download and target.exists())
    ):
        raise InputError(f"{output}: this file is an input of the command; name another with -o")


def is_trace(path: Path) -> bool:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        return b'"tokscope-trace"' in file.read(min(header_bytes, 16 << 20))


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Gives a file to write, which gets the name `path` if all goes well."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    sweep(target)
    # A folder, since safetensors makes a temporary file of its own beside the one it is given.
    folder = target.with_name(PARTIAL + secrets.token_hex(6))
    with ExitStack() as stack:
        stack.enter_context(unwinding_on_signals())
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir()
        with suppress(OSError):
            stack.enter_context(locked(folder))
        yield folder / target.name
        with (folder / target.name).open("rb+") as file:
            os.fsync(file.fileno())
        (folder / target.name).replace(target)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Raises OSError if another process has the lock, or the system has none."""
    if sys.platform == "win32":
        raise OSError("no locks")
    import fcntl

    handle = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(handle)


def sweep(target: Path) -> None:
    """Removes what killed runs have left beside `target`."""
    for path in target.parent.glob(".partial-*"):
        # Version 0.1.0 takes no lock, and names the file after its process.
        unlocked = re.fullmatch(rf"\.partial-(\d+)-{re.escape(target.name)}", path.name)
        with suppress(OSError):
            if re.fullmatch(rf"{re.escape(PARTIAL)}[A-Za-z0-9]{{12}}", path.name):
                with locked(path):
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
            elif unlocked and has_ended(unlocked[1]):
                path.unlink()


def has_ended(process: str) -> bool:
    """False on a system that does not tell."""
    return Path("/proc/self").exists() and not Path("/proc", process).exists()


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Lets `finally` run on SIGTERM and SIGHUP, as it does on Ctrl-C."""

    def stop(number: int, _: FrameType | None) -> None:
        sys.exit(128 + number)

    ending = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    caught = [each for each in ending if signal.getsignal(each) == signal.SIG_DFL]
    for each in caught:
        signal.signal(each, stop)
    try:
        yield
    finally:
        for each in caught:
            signal.signal(each, signal.SIG_DFL)
