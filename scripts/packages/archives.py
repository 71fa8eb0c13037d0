"""Installs what scripts/release/build_archives.sh makes."""

import json
import shutil
import sys
from functools import cache
from pathlib import Path

from scripts.common import ROOT, SMOLLM, run
from scripts.packages import quick_build
from scripts.packages.place import COUNT, CPU, PROMPT, Place, Skipped, only

SYSTEM = "apple-darwin" if sys.platform == "darwin" else "unknown-linux-gnu"


@cache
def built() -> Path:
    if not shutil.which("npm"):
        raise Skipped("install Node.js")
    folder = quick_build.FOLDER / "dist"
    shutil.rmtree(folder, ignore_errors=True)
    script = ROOT / "scripts/release/build_archives.sh"
    run(script, CPU, quick_build.PROFILE, allowed=(0,), **quick_build.VARIABLES)
    return folder


def archive(place: Place, name: str) -> Path:
    return only(place.files or built(), f"{name}-v*-{CPU}-{SYSTEM}.t*gz")


def binary(place: Place) -> None:
    unpacked, prefix = place.folder / "unpacked", place.folder / "prefix"
    unpacked.mkdir()
    place.run("tar", "-xzf", archive(place, "tokscope"), "-C", unpacked)
    place.run(unpacked / "install.sh", "--prefix", prefix)
    shutil.rmtree(unpacked)
    place.judge_command(prefix / "bin/tokscope")


def c_library(place: Place) -> None:
    place.run("tar", "-xzf", archive(place, "libtokscope"))
    source = shutil.copy(Path(__file__).with_name("use_library.c"), place.folder)
    link = ["-Llib", "-ltokscope", f"-Wl,-rpath,{place.folder / 'lib'}"]
    place.run("cc", "-Wall", "-Werror", "-Iinclude", source, *link, "-o", "program")
    ids, text = place.run("./program", SMOLLM, PROMPT, COUNT).split("\n", 1)
    place.judge_answer("C", {"tokens": [int(word) for word in ids.split()], "text": text})


def npm(place: Place) -> None:
    tarball = archive(place, "tokscope-node")
    (place.folder / "package.json").write_text("{}")
    place.run("npm", "install", "--no-audit", "--no-fund", tarball)
    program = shutil.copy(Path(__file__).with_name("use_npm.mjs"), place.folder)
    place.judge_answer("Node.js", json.loads(place.run("node", program, SMOLLM, PROMPT, COUNT)))
