"""What the dump makes of the families that differ from Llama in their hooks or their layout."""

from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file

from family_fixtures import CONVERTED
from fixture_configs import CONFIGS, VARIANTS
from loading import open_model
from problems import InputError
from recording import record
from trace_file import settings, weights_hash

FIXTURES = Path(__file__).parents[2] / "fixtures"


def load(path):
    return open_model(str(FIXTURES / path)).load()


def hooks_in_layer(hooks, layer):
    prefix = f"layers.{layer}."
    return {name.removeprefix(prefix) for name in hooks if name.startswith(prefix)}


def with_keys(name, keys, folder):
    """A converted fixture with other settings, which go under the architecture's name."""
    reader = gguf.GGUFReader(FIXTURES / f"gguf/{name}.gguf")
    family = reader.fields["general.architecture"].contents()
    stored = {key: it.contents() for key, it in reader.fields.items() if key.startswith(family)}
    writer = gguf.GGUFWriter(folder / "changed.gguf", family)
    for key, value in (stored | {f"{family}.{key}": it for key, it in keys.items()}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "changed.gguf"


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_file_runs_like_its_checkpoint(name):
    source, trace = CONVERTED[name]
    expected = load_file(FIXTURES / f"traces/{trace}.safetensors")
    model, original = load(f"gguf/{name}.gguf"), load(source)
    hooks = record(model, expected.pop("tokens").tolist(), expected.pop("positions").tolist())
    torch.testing.assert_close(hooks, expected, atol=1e-4, rtol=1e-4)
    if source not in CONFIGS:
        torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)
    if name not in VARIANTS:
        assert weights_hash(model) == weights_hash(original)
        assert settings(model.config) == pytest.approx(settings(original.config))


def test_gpt2_records_both_embeddings_and_an_ungated_block():
    hooks = record(load("gpt2"), [5, 6, 7], [0, 1, 511])
    stored = load_file(FIXTURES / "gpt2/model.safetensors")
    assert torch.equal(hooks["token_embed"], stored["wte.weight"][[5, 6, 7]].float())
    assert torch.equal(hooks["position_embed"], stored["wpe.weight"][[0, 1, 511]].float())
    assert torch.equal(hooks["embed"], hooks["token_embed"] + hooks["position_embed"])
    names = "attn_norm q k v attn attn_out resid_mid ffn_norm ffn_up ffn_act ffn_out resid_post"
    assert hooks_in_layer(hooks, 1) == set(names.split())


def test_a_position_that_was_not_learned_is_refused():
    with pytest.raises(InputError, match="found position 512.* 0 to 511"):
        record(load("gpt2"), [5, 6], [0, 512])


def test_the_weights_hash_leaves_out_the_table_of_positions():
    model = load("gpt2")
    before = weights_hash(model)
    model.transformer.wpe.weight.data += 1
    assert weights_hash(model) == before
    model.transformer.h[0].mlp.c_fc.weight.data += 1
    assert weights_hash(model) != before


def test_gpt2s_unusual_settings_are_read_from_gguf(tmp_path):
    keys = {"hidden_activation": "gelu", "attention.scale": 1.0}
    keys |= {"scale_attn_by_inverse_layer_idx": True}
    model = load(with_keys("gpt2", keys, tmp_path))
    assert model.config.activation_function == "gelu"
    assert [layer.attn.scaling for layer in model.transformer.h] == [1.0, 0.5]


@pytest.mark.parametrize(
    ("name", "extra", "rotated"), [("gpt-neox", [], 4), ("gpt-neox-sequential", ["resid_mid"], 12)]
)
def test_gpt_neox_records_whole_heads_side_by_side(name, extra, rotated):
    hooks = record(load(name), [5, 6, 7], [1, 2, 3])
    names = "attn_norm q k v q_rope k_rope attn attn_out ffn_norm ffn_up ffn_act ffn_out resid_post"
    assert hooks_in_layer(hooks, 0) == {*names.split(), *extra}
    for kind in "qk":
        same = hooks[f"layers.0.{kind}"] == hooks[f"layers.0.{kind}_rope"]
        assert same.all(0).tolist() == [channel >= rotated for channel in range(16)] * 2
    # The first token attends to itself alone.
    torch.testing.assert_close(hooks["layers.0.attn"][0], hooks["layers.0.v"][0])


def test_gpt_neoxs_unusual_settings_are_read_from_gguf(tmp_path):
    keys = {"hidden_activation": "gelu_new", "use_parallel_residual": False}
    model = load(with_keys("gpt-neox", keys | {"rope.dimension_count": 16}, tmp_path))
    assert (model.config.hidden_act, model.config.use_parallel_residual) == ("gelu_new", False)
    assert model.gpt_neox.layers[0].attention.rotary_ndims == 16


@pytest.mark.parametrize(
    ("name", "layers"),
    [("smollm3", [0, 3]), ("smollm3-window", [0, 1, 2, 4]), ("gguf/smollm3.gguf", [0, 1, 2, 4])],
)
def test_smollm3_records_rope_only_in_the_layers_that_have_it(name, layers):
    rotated = {hook for hook in record(load(name), [5, 6]) if hook.endswith("_rope")}
    assert rotated == {f"layers.{layer}.{kind}_rope" for layer in layers for kind in "qk"}


def test_smollm3s_window_and_rope_layers_are_read_from_gguf(tmp_path):
    slides = [False, False, False, True, False]
    window = {"attention.sliding_window": 8, "attention.sliding_window_pattern": slides}
    models = [load(with_keys("smollm3", window, tmp_path)), load("smollm3-window")]
    torch.testing.assert_close(*(record(model, list(range(20))) for model in models))
    everywhere = load(with_keys("smollm3", {"no_rope_layers": [True] * 5}, tmp_path))
    assert "layers.3.q_rope" in record(everywhere, [5, 6])


@pytest.mark.parametrize(
    ("name", "keys", "reason"),
    [
        ("gpt2", {"hidden_activation": "swish"}, "found hidden_activation 'swish'"),
        ("gpt2", {"attention.scale": 0.3}, "no attention scale of 0.3"),
        ("smollm3", {"no_rope_layers": [True, False]}, "expected 5 flags"),
    ],
)
def test_settings_that_transformers_cannot_follow_are_refused(tmp_path, name, keys, reason):
    with pytest.raises(InputError, match=reason):
        load(with_keys(name, keys, tmp_path))
