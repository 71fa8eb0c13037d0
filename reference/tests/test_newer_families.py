"""The hooks that are derived and not heard, and the text model inside a checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from family_fixtures import family_model, save
from fixture_configs import CONFIGS
from loading import UnknownFamily, open_model
from recording import record
from text_model import text_settings
from trace_file import settings

FIXTURES = Path(__file__).parents[2] / "fixtures"
close = torch.testing.assert_close


def load(path):
    return open_model(str(FIXTURES / path)).load()


def layer_of(name, layer):
    hooks, prefix = load_file(FIXTURES / f"traces/{name}.safetensors"), f"layers.{layer}."
    return {key.removeprefix(prefix): it for key, it in hooks.items() if key.startswith(prefix)}


@pytest.mark.parametrize("name", CONFIGS)
def test_each_precision_has_the_same_hooks(name):
    exact = record(load(name), [5, 6, 7])
    for precision, limit in [("f64", 1e-4), ("bf16", 0.5)]:
        hooks = record(load(name), [5, 6, 7], precision=precision)
        assert hooks.keys() == exact.keys()
        assert (hooks["logits"] - exact["logits"]).norm() < limit * exact["logits"].norm()


@pytest.mark.parametrize("name", ["deepseek2-lite", "deepseek3"])
def test_the_absorbed_form_gives_what_transformers_computes(name):
    hooks, attention = layer_of(name, 0), load(name).model.layers[0].self_attn
    queries = hooks["query"].unflatten(1, (3, -1)).transpose(0, 1)
    scores = queries @ hooks["key"].T * attention.scaling
    weights = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
    mixed = (weights @ hooks["kv_norm"]).transpose(0, 1)
    close(mixed.flatten(1), hooks["attn"])
    to_values = attention.kv_b_proj.weight.unflatten(0, (3, -1))[:, attention.qk_nope_head_dim :]
    close(torch.einsum("thc,hvc->thv", mixed, to_values).flatten(1), hooks["attn_values"])
    # Position 0 turns nothing, so this shows where each channel is.
    close(hooks["q_rope"][0], hooks["q_pe"][0])


def test_qwens_derived_hooks_lead_to_those_that_are_heard():
    hooks = layer_of("qwen35-moe", 0)
    close(hooks["ssm_norm"] * torch.nn.functional.silu(hooks["ssm_gate"]), hooks["ssm_gated"])
    close(hooks["expert_sum"] + hooks["shared_weighted"], hooks["ffn_out"])
    hooks = layer_of("qwen35", 0)
    heads = hooks["ssm_gated"].unflatten(1, (6, -1))
    assert torch.equal(heads[:, [0, 3, 1, 4, 2, 5]].flatten(1), hooks["ssm_tiled"])


def test_granites_scaled_branches_add_up_to_the_residual():
    before, hooks = layer_of("granite-hybrid", 1), layer_of("granite-hybrid", 2)
    close(before["resid_post"] + hooks["mixer_scaled"], hooks["resid_mid"])
    close(hooks["resid_mid"] + hooks["ffn_scaled"], hooks["resid_post"])


def test_deepseek_4s_entries_choices_and_mixing():
    hashed, hooks = layer_of("deepseek4", 0), layer_of("deepseek4", 1)
    tokens = load_file(FIXTURES / "traces/deepseek4.safetensors")["tokens"]
    table = load("deepseek4").model.layers[0].mlp.gate.tid2eid
    assert torch.equal(hashed["experts"], table[tokens].float())
    outputs = hashed["expert_out"].unflatten(1, (3, -1))
    close((outputs * hashed["expert_weights"][..., None]).sum(1), hashed["expert_sum"])
    assert hooks["entry_rope"].any(1).tolist() == [token % 2 == 1 for token in range(37)]
    assert hooks["selected"][:4].tolist() == [[-1, -1], [0, -1], [0, -1], [0, 1]]
    streams = hashed["resid_post"].unflatten(1, (3, -1))
    close((streams * hooks["attn_mix_weights"][:, :3, None]).sum(1), hooks["attn_in"])
    assert hooks["shared_up"].abs().max() > CONFIGS["deepseek4"]["swiglu_limit"]


@pytest.mark.parametrize(
    ("name", "changes", "family", "absent"),
    [
        ("granite-hybrid", {"layer_types": ["attention"] * 3}, "granitemoe", "q_rope"),
        ("granite-moe", {"model_type": "granitemoeshared"}, "granitemoe", "expert_sum"),
        ("granite-moe", {"model_type": "granite", "logits_scaling": 1}, "granite", "final_scaled"),
        ("gemma4-moe", {"model_type": "gemma4_unified_text"}, "gemma4", "router"),
        ("nemotron-h-moe", {"moe_latent_size": None}, "nemotron_h_moe", "latent_in"),
        ("ministral3", {"rope_parameters": {"rope_theta": 700.0}}, "mistral3", "q_scaled"),
    ],
)
def test_forms_that_no_fixture_has(tmp_path, name, changes, family, absent):
    save(family_model(name, **changes), name, tmp_path, **changes)
    model = load(tmp_path)
    assert settings(model.config)["family"] == family
    assert not any(hook.endswith(absent) for hook in record(model, [5, 6]))


def test_a_config_that_transformers_saved_is_read(tmp_path):
    for name in ["nemotron-h", "gemma4", "deepseek4"]:
        (model := load(name)).save_pretrained(tmp_path / name)
        close(record(load(tmp_path / name), [5, 6, 7]), record(model, [5, 6, 7]))


def test_a_wrapper_runs_its_text_model_if_that_is_known(tmp_path):
    assert text_settings({"model_type": "mistral3", "text_config": {}})["model_type"] == "mistral"
    wrapped = {"model_type": "llava", "text_config": {"model_type": "llama"}}
    assert text_settings(wrapped)["model_type"] == "llama"
    shutil.copy(FIXTURES / "ministral3/model.safetensors", tmp_path)
    wrapped = {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}
    (tmp_path / "config.json").write_text(json.dumps(wrapped))
    with pytest.raises(UnknownFamily, match="'mistral3'"):
        load(tmp_path)
