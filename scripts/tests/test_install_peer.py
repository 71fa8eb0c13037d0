"""install_peer.sh takes the llama.cpp that it is given, and downloads none."""

import os
import subprocess

import pytest

from scripts.common import ROOT
from scripts.installing import write_script

SCRIPT = ROOT / "scripts/setup/install_peer.sh"


def install(*arguments, **variables):
    command = [SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_a_named_program_is_used_as_it_is(tmp_path):
    named = write_script(tmp_path / "my bench", "true")
    assert install("--llama-cpp", named).stdout == f"{named}\n"


def test_a_named_checkout_is_what_cmake_builds(tmp_path):
    write_script(tmp_path / "bin/cmake", f'echo "$@" >>{tmp_path}/calls')
    (tmp_path / "include").mkdir()
    (tmp_path / "include/llama.h").touch()
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    done = install("--llama-cpp", tmp_path, tmp_path / "out", "-DMINE=1", PATH=path)
    assert done.stdout == f"{tmp_path}/out/checkout-build/bin/llama-bench\n"
    first = (tmp_path / "calls").read_text().splitlines()[0]
    assert first.startswith(f"-S {tmp_path} ") and first.endswith("-DMINE=1")


def test_an_installed_binding_is_used_as_it_is(tmp_path):
    (tmp_path / "llama_cpp.py").touch()
    peer = install(tmp_path / "out", PYTHONPATH=str(tmp_path)).stdout.strip()
    assert "--n-gpu-layers" in subprocess.check_output([peer, "--help"], text=True)
    assert not (tmp_path / "out/venv").exists()


@pytest.mark.parametrize("arguments", [["--llama-cpp"], ["--llama-cpp", "."], ["--unknown"]])
def test_anything_else_is_refused(arguments):
    done = install(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
