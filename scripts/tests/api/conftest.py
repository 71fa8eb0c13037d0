"""The servers that the clients talk to, and transformers' side of the comparisons."""

import os
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.common import SMOLLM, build
from scripts.server import KEY, serving

# The clients read these as they are imported. None of them may report to its makers.
os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
}


@pytest.fixture(scope="session")
def server():
    with serving(build(), "-m", f"{SMOLLM}:Q8_0", "-c", 1024) as running:
        yield running


@pytest.fixture(scope="session")
def exact_server():
    with serving(build(), "-m", SMOLLM, "--exact", "-c", 512, "--name", SMOLLM) as running:
        yield running


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    """All that a client is told."""
    for name in ["OPENAI_BASE_URL", "OPENAI_API_BASE"]:
        monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@dataclass
class Reference:
    single: torch.nn.Module
    double: torch.nn.Module

    @torch.no_grad()
    def compute(self, function):
        """`function(model)` in float64, and the tolerance for each of its values.

        Exact mode is float32 with its sums in another order than PyTorch's, so its error should be
        of the size of PyTorch's own. It is allowed ten times the largest error of transformers in
        float32 on the same input.
        """
        expected = function(self.double)
        return expected, 10 * (function(self.single) - expected).abs().max().item()

    def log_probabilities(self, tokens):
        """Row i is for the token after tokens[i]."""
        return self.compute(lambda model: model(torch.tensor([tokens])).logits[0].log_softmax(1))

    def greedy(self, tokens, count, **options):
        tokens = torch.tensor([tokens])
        options |= {"attention_mask": torch.ones_like(tokens), "do_sample": False}
        found = self.single.generate(tokens, max_new_tokens=count, **options)
        return found[0, tokens.shape[1] :].tolist()


@pytest.fixture(scope="session")
def reference():
    types = [torch.float32, torch.float64]
    return Reference(*(AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=it) for it in types))
