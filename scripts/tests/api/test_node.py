"""Runs the tests of OpenAI's Node client and of the Vercel AI SDK."""

import shutil
import subprocess

import pytest

from scripts.common import ROOT

FOLDER = ROOT / "scripts/api/node"


@pytest.mark.parametrize("file", ["openai.test.js", "vercel.test.js"])
def test_node_client(file):
    if not (shutil.which("node") and (FOLDER / "node_modules").exists()):
        pytest.skip("the Node clients: install Node.js 20, and run `npm ci` in scripts/api/node")
    subprocess.run(["node", "--test", file], cwd=FOLDER, check=True, timeout=600)
