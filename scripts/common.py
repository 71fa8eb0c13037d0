"""What the scripts share."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "fixtures"
SAMPLE_TEXT = ROOT / "harness/embedded/sample.txt"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A file, a text that it has once, and its replacement.
Edit = tuple[str, str, str]

os.environ.setdefault("TOKSCOPE_PYTHON", sys.executable)


def build(root: Path = ROOT, *flags: str) -> Path:
    """The release binary of the source tree at `root`. For this tree, $TOKSCOPE replaces it."""
    if root == ROOT and not flags and os.environ.get("TOKSCOPE"):
        return Path(os.environ["TOKSCOPE"]).resolve()
    command = ["cargo", "build", "--release", "--quiet", "--message-format=json", *flags]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    programs = [json.loads(line).get("executable") for line in output.splitlines()]
    return Path(next(program for program in programs if program))


def seeded(target: Path) -> Path:
    """Starts a new target folder from this tree's, whose dependencies take minutes to build."""
    if (ROOT / "target/release").exists() and not target.exists():
        shutil.copytree(ROOT / "target/release", target / "release")
    return target


def apply_edits(folder: Path, edits: list[Edit]) -> None:
    for file, old, new in edits:
        text = (folder / file).read_text()
        if text.count(old) != 1:
            raise SystemExit(f"{file} no longer has `{old}` once; update the script")
        (folder / file).write_text(text.replace(old, new))


def build_patched(edits: list[Edit]) -> Path:
    """Builds a copy of the source, with these edits in engine/src."""
    copy = ROOT / "target/planted"
    for name in ["engine", "harness", "bindings"]:
        built = shutil.ignore_patterns("node_modules", ".build", "*.so", "*.node")
        # A module that has moved since the last copy would be found twice.
        shutil.rmtree(copy / name, ignore_errors=True)
        shutil.copytree(ROOT / name, copy / name, ignore=built)
    for name in ["Cargo.toml", "Cargo.lock", "README.md"]:
        shutil.copy2(ROOT / name, copy / name)
    source = copy / "engine/src"
    # A file that the last build patched has its old date again, so cargo would miss the change.
    (source / "lib.rs").touch()
    apply_edits(source, edits)
    return build(copy, "--no-default-features", "--target-dir", str(seeded(copy / "target")))


def run(*command: object, allowed: tuple[int, ...] = (0,), **variables: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode not in allowed:
        raise SystemExit(f"{' '.join(words)[:300]} gave {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def run_json(*command: object, **variables: str) -> Any:
    return json.loads(run(*command, "--json", allowed=(0, 1), **variables))


def listed(numbers: Iterable[int]) -> str:
    """As --tokens and --last-positions take them."""
    return ",".join(map(str, numbers))


def model_file(tokscope: Path, model: str) -> Path:
    """The first weights file of anything that -m takes."""
    return Path(run_json(tokscope, "inspect", "-m", model)["files"][0])


def machine(tokscope: Path) -> str:
    """This machine, in the words of a sweep's report."""
    with tempfile.TemporaryDirectory() as folder:
        run(tokscope, "bench", "-p", 1, "-n", 0, "-r", 1, "-o", folder)
        return str(json.loads(Path(folder, "results.json").read_text())["machine"])


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def publish(path: Path | None, text: str) -> None:
    print(text)
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".partial-{path.name}")
        partial.write_text(text)
        partial.replace(path)
