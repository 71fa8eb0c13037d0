import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import dump
from output_file import atomic_file

FIXTURES = Path(__file__).parents[2] / "fixtures"


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_input_is_replaced(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def run(line: str) -> int:
        monkeypatch.setattr(sys, "argv", ["dump.py", "--tokens", "1,2", *line.split()])
        return dump.main()

    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "llama-biased", "m")
    shutil.copytree(FIXTURES / "split", "s")
    shutil.copy(FIXTURES / "llama-mixed.gguf", "z.gguf")
    Path("m/tokenizer.model").write_text("unread")
    Path("words.json").write_text("unread")
    os.link("z.gguf", "hard")
    before = contents(tmp_path)
    for line in [
        "-m m -o m/config.json",
        "-m m -o m/chat_template.jinja",
        "-m m/model.safetensors -o absent/../m/tokenizer.model",
        "-m m --weights z.gguf -o hard",
        "-m m --tokenizer words.json -o words.json",
        "-m s/llama-mixed-00001-of-00002.gguf -o s/llama-mixed-00002-of-00002.gguf",
    ]:
        assert run(line) == 2, line
        assert contents(tmp_path) == before
    assert [run("-m m -o m/trace.safetensors") for _ in range(2)] == [0, 0]


def test_sigterm_leaves_the_old_file_and_no_partial_one(tmp_path: Path) -> None:
    (tmp_path / "t").write_text("old")
    with pytest.raises(SystemExit, match="143"), atomic_file(tmp_path / "t") as partial:
        partial.write_text("half")
        signal.raise_signal(signal.SIGTERM)
    assert contents(tmp_path) == {tmp_path / "t": b"old"} and len(list(tmp_path.iterdir())) == 1


def test_only_stale_partial_files_are_swept(tmp_path: Path) -> None:
    for name in [".partial-tokscope-0123456789ab", ".partial-99999999-t", ".partial-notes"]:
        (tmp_path / name).touch()
    with atomic_file(tmp_path / "live") as live:
        live.touch()
        with atomic_file(tmp_path / "t") as partial:
            partial.touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".partial-notes", "live", "t"]
