"""The scripts that version 0.1.0 told its users to run are still where it said."""

import shutil
import subprocess
import sys

import pytest

from scripts.common import ROOT


@pytest.mark.parametrize("name", ["setup_pi.sh", "install_peer.sh"])
def test_an_installer_gets_the_arguments_and_gives_the_status(tmp_path, name):
    # The real ones install packages, so a stand-in takes their place.
    assert (ROOT / "scripts/setup" / name).exists()
    (tmp_path / "setup").mkdir()
    (tmp_path / "setup" / name).write_text('#!/bin/sh\necho "$2"\nexit 3\n')
    (tmp_path / "setup" / name).chmod(0o755)
    released = shutil.copy(ROOT / "scripts" / name, tmp_path)
    done = subprocess.run([released, "--flag", "a b"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "a b\n")


def test_an_installed_peer_still_finds_its_script(tmp_path):
    command = [sys.executable, ROOT / "scripts/llama_bench.py", "--help"]
    assert "--n-gpu-layers" in subprocess.check_output(command, text=True, cwd=tmp_path)
