"""The PyTorch recorder, against what the modules themselves return."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, DynamicCache

from adapters.torch_dump import Recorder

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]])


class Port(nn.Module):
    """It shares a module, changes a value in place, and has as many heads as a chunk has tokens."""

    def __init__(self):
        super().__init__()
        self.table, self.up = nn.Embedding(10, 8), nn.Linear(8, 8)
        self.act, self.by_head = nn.ReLU(inplace=True), nn.Identity()

    def forward(self, ids):
        x = self.act(self.up(self.table(ids)))
        self.by_head(x.view(1, -1, 4, 2).transpose(1, 2))
        return self.act(x - 0.5)


def saved(recorder, folder):
    recorder.save(folder / "dump.safetensors")
    assert [path.name for path in folder.iterdir()] == ["dump.safetensors"]
    with safe_open(folder / "dump.safetensors", "pt") as file:
        return load_file(folder / "dump.safetensors"), file.metadata()


@pytest.mark.parametrize("steps", [[12], [4, 4, 4], [7, 3, 1, 1], [1] * 12])
def test_steps_are_joined_along_the_tokens_in_execution_order(steps, tmp_path):
    model = Port().double()
    with Recorder(model) as recorder:
        for ids in IDS.split(steps, dim=1):
            model(ids)
    tensors, metadata = saved(recorder, tmp_path)
    up = model.up(model.table(IDS))
    assert tensors["tokens"].tolist() == IDS[0].tolist() and up.min() < 0
    torch.testing.assert_close(tensors["up"], up)
    torch.testing.assert_close(tensors["act.input"], up)
    torch.testing.assert_close(tensors["by_head"], up.relu().view(1, 12, 4, 2).transpose(1, 2))
    torch.testing.assert_close(tensors["act#2"], model(IDS))
    outputs = [name for name in json.loads(metadata["order"]) if ".input" not in name]
    assert outputs == ["table", "up", "act", "by_head", "act#2", "logits"]


@pytest.mark.parametrize("family", ["llama-biased", "gpt2", "gemma3"])
def test_chunks_and_decode_give_pytorchs_one_pass(family, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / family, dtype=torch.float32)
    expected = load_file(FIXTURES / f"traces/{family}.safetensors")
    positions, cache = (
        expected.get("positions", torch.arange(11)),
        DynamicCache(config=model.config),
    )
    with torch.no_grad(), Recorder(model) as recorder:
        for step in torch.arange(11).split([4, 3, 2, 1, 1]):
            ids, places = expected["tokens"][None, step], positions[None, step]
            model(ids, position_ids=places, past_key_values=cache, use_cache=True)
    tensors, _ = saved(recorder, tmp_path)
    assert tensors["positions"].tolist() == positions.tolist()
    attn = "transformer.h.1.attn.c_proj" if family == "gpt2" else "model.layers.1.self_attn.o_proj"
    for theirs, ours in [(f"{attn}.input", "layers.1.attn"), ("logits", "logits")]:
        torch.testing.assert_close(tensors[theirs][0], expected[ours], atol=1e-4, rtol=1e-4)


def test_generation_keeps_bf16_and_the_logits_that_chose_its_tokens(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "llama-biased", dtype=torch.bfloat16)
    with Recorder(model) as recorder:
        text = model.generate(IDS, min_new_tokens=3, max_new_tokens=3, do_sample=False)[0]
    tensors, _ = saved(recorder, tmp_path)
    assert tensors["tokens"].tolist() == text[:-1].tolist()
    assert tensors["model.norm"].dtype == torch.bfloat16 and tensors["model.norm"].shape[1] == 14
    assert tensors["logits"][0].argmax(-1).tolist() == text[-3:].tolist()


def test_a_model_that_is_not_called_itself_announces_its_steps(tmp_path):
    model = Port()
    with Recorder(model) as recorder:
        with pytest.raises(ValueError, match="recorder.step"):
            model.forward(IDS)
        for end, ids in [(8, IDS[:, :8]), (12, IDS[:, 8:])]:
            recorder.step(ids)
            model.forward(ids)
            recorder.add("cache", torch.arange(end * 2.0).view(end, 2))
            recorder.add("mask", torch.zeros(ids.shape[1], end))
    tensors, metadata = saved(recorder, tmp_path)
    assert tensors["cache"].flatten().tolist() == list(range(24))
    assert tensors["up"].shape == (1, 12, 8) and json.loads(metadata["left_out"]) == ["mask"]


def test_a_batch_is_refused_and_the_hooks_are_removed():
    model = Port()
    with pytest.raises(ValueError, match="one sequence"), Recorder(model):
        model(IDS.view(2, 6))
    assert model(IDS.view(2, 6)).shape == (2, 6, 8)
