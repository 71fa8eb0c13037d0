"""Installs the Python package with pip."""

import json
import os
import shutil
import sys
from pathlib import Path

from scripts.common import ROOT, SMOLLM
from scripts.packages import quick_build
from scripts.packages.place import COUNT, CPU, PROMPT, TARGET, Place, Skipped, only, require

OLDEST = "3.9"
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
# The libraries of Debian's cross compiler.
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")


def released_file(place: Place, pattern: str, script: str, *arguments: str) -> Path:
    if place.files is None:
        for stale in TARGET.glob(f"wheels/{pattern}"):
            stale.unlink()
        place.run(ROOT / "scripts/release" / script, *arguments)
    return only(place.files or TARGET / "wheels", pattern)


def wheel_for(place: Place, cpu: str) -> Path:
    system = "macosx" if sys.platform == "darwin" else "manylinux2014"
    tag = "arm64" if (system, cpu) == ("macosx", "aarch64") else cpu
    return released_file(place, f"tokscope-*-abi3-*{system}_*{tag}.whl", "build_wheel.sh", cpu)


def oldest_python(place: Place, subdir: str) -> Path:
    """conda-forge's, for one of its platforms."""
    prefix = TOOLS / f"tokscope-python-{OLDEST}-{subdir}"
    if not (prefix / "bin/python").exists():
        if not shutil.which("micromamba"):
            raise Skipped(f"install micromamba, which fetches Python {OLDEST} for {subdir}")
        options = ["-y", "-p", prefix, "-c", "conda-forge", "--platform", subdir, "--no-pyc"]
        # It cannot see the glibc of another CPU.
        glibc = {"CONDA_OVERRIDE_GLIBC": "2.28"}
        place.run("micromamba", "create", *options, f"python={OLDEST}", env=glibc)
    return prefix / "bin/python"


def judge_package(place: Place, *python: object, env: dict[str, str] | None = None) -> None:
    program = shutil.copy(Path(__file__).with_name("use_wheel.py"), place.folder)
    trace = place.folder / "found.safetensors"
    found = json.loads(place.run(*python, program, SMOLLM, PROMPT, COUNT, trace, env=env))
    is_installed = Path(found["package"]).resolve().is_relative_to(place.folder)
    require(is_installed, f"imported {found['package']}, which is not the installed package")
    require(not found["has_torch"], "installing the package brought torch")
    place.judge_answer(found["python"], found)
    place.judge_trace(found["python"], trace)


def install_and_judge(
    place: Place, python: object, source: object, env: dict[str, str] | None = None
) -> None:
    programs = place.folder / "venv/bin"
    place.run(python, "-m", "venv", programs.parent)
    # pip would keep the wheel of a commit, and not build it again.
    place.run(programs / "pip", "install", "--no-cache-dir", source, env=env)
    judge_package(place, programs / "python")
    place.judge_command(programs / "tokscope")


def wheel(place: Place) -> None:
    install_and_judge(place, sys.executable, wheel_for(place, CPU))
    # A sweep starts the command again for each measurement, and here it is not a binary.
    place.run(place.folder / "venv/bin/tokscope", "bench", "-p", 1, "-n", 1, "-r", 1, "-o", "sweep")


def oldest_wheel(place: Place) -> None:
    subdir = "linux-64" if CPU == "x86_64" else "linux-aarch64"
    install_and_judge(place, oldest_python(place, subdir), wheel_for(place, CPU))


def arm_wheel(place: Place) -> None:
    if not shutil.which("qemu-aarch64") or not ARM_LIBRARIES.exists():
        raise Skipped("run scripts/setup/setup_pi.sh --emulator, on x86-64")
    python, packages = oldest_python(place, "linux-aarch64"), place.folder / "packages"
    # This machine's pip checks the wheel's tags for the other, and fetches its NumPy.
    options = [
        "--platform=manylinux2014_aarch64",
        "--python-version",
        OLDEST,
        "--only-binary=:all:",
    ]
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--target", packages]
    place.run(*pip, *options, wheel_for(place, "aarch64"))
    # The oldest core of a 64-bit Pi: a newer instruction would end the program.
    qemu = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", ARM_LIBRARIES]
    judge_package(place, *qemu, python, env={"PYTHONPATH": str(packages)})


def sdist(place: Place) -> None:
    archive = released_file(place, "tokscope-[0-9]*.tar.gz", "build_sdist.sh")
    install_and_judge(place, sys.executable, archive, env=quick_build.fresh_variables(place))


def pip_git(place: Place) -> None:
    url = f"git+{ROOT.as_uri()}@{quick_build.head(place)}"
    install_and_judge(place, sys.executable, url, env=quick_build.fresh_variables(place))
