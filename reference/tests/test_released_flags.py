"""dump.py keeps the flags of release 0.1.0."""

import argparse
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

DUMP = Path(__file__).parents[1] / "dump.py"


class Parsed(Exception):
    pass


def parse(monkeypatch: pytest.MonkeyPatch, line: str) -> dict[str, object]:
    """Each flag's value, by its long name. The script stops before it does any work."""
    real = argparse.ArgumentParser.parse_args

    def stop(parser: argparse.ArgumentParser) -> None:
        found = real(parser, line.split())
        flags = [(name, it.dest) for it in parser._actions for name in it.option_strings]
        raise Parsed({name: getattr(found, dest, None) for name, dest in flags})

    with monkeypatch.context() as patch, pytest.raises(Parsed) as stopped:
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        runpy.run_path(str(DUMP), run_name="__main__")
    return dict(stopped.value.args[0])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "-m a -p b -o c",
            {
                "--model": "a",
                "--prompt": "b",
                "--output": Path("c"),
                "--tokens": None,
                "--last-positions": [],
                "--weights": None,
                "--tokenizer": None,
                "--precision": "f32",
            },
        ),
        (
            "--model a --tokens 1,2 --output c --last-positions 8,9 --weights d --tokenizer e",
            {
                "--tokens": [1, 2],
                "--last-positions": [8, 9],
                "--weights": Path("d"),
                "--tokenizer": Path("e"),
            },
        ),
        *[
            (f"-m a --prompt b -o c --precision {name}", {"--precision": name})
            for name in ["f64", "f32", "f16", "bf16"]
        ],
    ],
)
def test_flags(monkeypatch: pytest.MonkeyPatch, line: str, expected: dict[str, object]) -> None:
    found = parse(monkeypatch, line)
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("line", ["-m a -o c", "-m a -p b --tokens 1 -o c", "-m a --tokens x -o c"])
def test_a_mistake_is_status_2(line: str) -> None:
    assert (
        subprocess.run([sys.executable, DUMP, *line.split()], capture_output=True).returncode == 2
    )
