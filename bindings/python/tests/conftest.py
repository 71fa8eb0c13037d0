import os
from pathlib import Path

import pytest

import tokscope

ROOT = Path(__file__).resolve().parents[3]


@pytest.fixture(scope="session")
def fixtures():
    return ROOT / "fixtures"


@pytest.fixture(scope="session")
def builtin(fixtures):
    return str(fixtures / "builtin/model.gguf")


@pytest.fixture(scope="session")
def llm(builtin):
    return tokscope.LLM(builtin, exact=True, threads=2)


@pytest.fixture(scope="session")
def torch_model(fixtures):
    import torch
    from transformers import AutoModelForCausalLM

    folder = fixtures / "llama-biased"
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def environment():
    """For a Python in another process, which finds the package where this one did."""
    return os.environ | {"PYTHONPATH": str(Path(tokscope.__file__).parent.parent)}
