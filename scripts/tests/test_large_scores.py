"""Attention scores so large that bf16 cannot tell them apart, as in Pythia's last layers."""

import pytest
import torch

from loading import open_model
from recording import record
from scripts.common import FIXTURES, build, run_json
from trace_file import describe, write_trace

TOKENS = list(range(3, 43))


def verify(bias, precision, folder, change=lambda hooks: None):
    model = open_model(str(FIXTURES / "gpt-neox")).load()
    fused = model.gpt_neox.layers[1].attention.query_key_value.bias
    with torch.no_grad():
        # The last channel is not rotated, so all of a query's scores grow alike.
        fused.view(model.config.num_attention_heads, 3, -1)[:, :2, -1] = bias
    model.save_pretrained(folder / "model")
    hooks, path = record(model, TOKENS, None, precision), folder / "trace.safetensors"
    change(hooks)
    positions = list(range(len(TOKENS)))
    write_trace(path, TOKENS, positions, hooks, describe(model, "", None, precision))
    return run_json(build(), "verify", "-m", folder / "model", "--reference", path)


@pytest.mark.parametrize("bias", [64, 256, 1024])
def test_a_healthy_run_in_bf16_passes_in_part(bias, tmp_path):
    report = verify(bias, "bf16", tmp_path)
    assert report["failures"] == []
    assert report["partial"]
    assert any("layers.1.attn" in sentence for sentence in report["unchecked"])


def test_a_fault_still_shows_in_f32(tmp_path):
    report = verify(64, "f32", tmp_path, lambda hooks: hooks["layers.1.attn"].mul_(1.01))
    assert report["first_failure"]["hook"] == "layers.1.attn"
