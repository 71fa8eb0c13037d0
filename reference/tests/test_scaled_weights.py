"""The dump's decoder of quantized checkpoints, against the packages that wrote the fixtures."""

import json
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from any_model import AnyModel
from loading import open_model
from problems import InputError
from scaled_weights import decoded

FOLDER = Path(__file__).parents[2] / "fixtures/scaled"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def assert_logits(folder, form):
    with torch.no_grad():
        logits = open_model(str(folder)).load()(torch.tensor([[3, 1, 4, 1, 5]])).logits[0, -1]
    assert logits.tolist() == pytest.approx(EXPECTED[form]["logits"], abs=1e-4)


@pytest.mark.parametrize("form", [it for it in EXPECTED if not it.endswith(".gguf")])
def test_each_form_decodes_to_the_same_bits(form):
    stored = load_file(FOLDER / form / "model.safetensors")
    state = decoded(stored, json.loads((FOLDER / form / "config.json").read_text()), dict)
    matrices = [it for name, it in state.items() if it is not stored.get(name)]
    rows = (row for matrix in matrices for row in matrix.flatten(0, -2))
    assert sum(zlib.crc32(row.numpy().tobytes()) for row in rows) == EXPECTED[form]["row_crcs"]
    assert_logits(FOLDER / form, form)


def test_an_early_gptq_checkpoint_has_its_own_settings_and_biases_of_zero(tmp_path):
    folder = Path(shutil.copytree(FOLDER / "gptq-4", tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    state = load_file(FOLDER / "gptq-4/model.safetensors")
    bias = {"model.layers.0.mlp.up_proj.bias": torch.zeros(96)}
    save_file(state | bias, folder / "model.safetensors")
    assert_logits(folder, "gptq-4")


def test_transformers_alone_is_not_given_a_quantized_checkpoint():
    with pytest.raises(InputError, match="found a quantized checkpoint"):
        AnyModel.named(str(FOLDER / "awq")).load()
