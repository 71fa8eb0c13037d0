"""GGUF files that the converter does not write: older forms, and those with tokscope's own keys."""

import pytest
import torch
from safetensors.torch import load_file

from converter import Type, write
from converter_keys import keys_of
from converter_tensors import tensors_of
from families import FAMILIES, architecture_of
from family_fixtures import family_model, save
from fixture_configs import CONFIGS, YARN
from loading import open_model
from problems import InputError
from recording import record

TOKENS = [index * index * 7 % 101 for index in range(1, 14)]
POSITIONS = [*range(12), 3000]


def converted(folder, name, changes):
    """The model, and the keys and tensors that the converter would write for it."""
    torch.manual_seed(0)
    # The converter has no names for this family's dense layers.
    changes = changes | ({"mlp_only_layers": []} if name == "qwen3-next" else {})
    save(model := family_model(name, **changes), name, folder, **changes)
    tensors = tensors_of(load_file(folder / "model.safetensors"), model.config, False)
    return model, keys_of(model.config, False), tensors


def read(folder, model, keys, tensors):
    write(folder / "model.gguf", architecture_of(model.config), keys, tensors, Type.F32)
    return open_model(str(folder / "model.gguf")).load()


def assert_same(first, second):
    hooks = [record(model, TOKENS, POSITIONS) for model in [first, second]]
    torch.testing.assert_close(*hooks, atol=1e-3, rtol=1e-3)


ODD_YARN = YARN | {"type": "yarn", "mscale_all_dim": 0.5, "attention_factor": 1.3}
OWN_KEYS = [
    ("mamba2", {}, {"ssm.time_step_min": 0.05, "ssm.time_step_max": 0.4}),
    ("lfm2", {}, {}),
    (
        "lfm2-moe",
        {"norm_topk_prob": False},
        {"expert_weights_scale": 1.5, "expert_weights_norm": False},
    ),
    ("deepseek2", {}, {}),
    ("deepseek3", {"rope_interleave": False}, {"rope.neighbours": False}),
    ("deepseek3", {"n_shared_experts": 0}, {}),
    (
        "deepseek3",
        {"rope_scaling": ODD_YARN},
        {
            "rope.scaling.yarn_log_multiplier": None,
            "rope.scaling.yarn_attn_factor": 1.3,
            "attention.scale": 1.1039721**2 / 4,
        },
    ),
    ("deepseek4", {}, {"attention.indexer.layers": [False, True, False]}),
    (
        "qwen3-next",
        {"layer_types": ["full_attention"] + ["linear_attention"] * 2, "norm_topk_prob": False},
        {"attention.recurrent_layers": [False, True, True], "expert_weights_norm": False},
    ),
]


@pytest.mark.parametrize(("name", "changes", "own"), OWN_KEYS)
def test_tokscopes_own_keys_restore_what_the_converter_drops(tmp_path, name, changes, own):
    model, keys, tensors = converted(tmp_path, name, changes)
    tensors = {name: it for name, it in tensors.items() if it.numel()}
    assert_same(read(tmp_path, model, keys | own, tensors), model)


@pytest.mark.parametrize(
    ("name", "own", "reason"),
    [
        ("deepseek4", {}, "one ratio for each kind"),
        ("qwen35-moe", {"expert_weights_scale": 2.0}, "unscaled weights"),
        ("qwen35", {"nextn_predict_layers": 4}, "nextn_predict_layers 4 in 4 blocks"),
        ("lfm2", {"attention.head_count_kv": [0, 2]}, "found 2 values .* expected 3"),
    ],
)
def test_what_transformers_cannot_follow_is_refused(tmp_path, name, own, reason):
    model, keys, tensors = converted(tmp_path, name, {})
    with pytest.raises(InputError, match=reason):
        read(tmp_path, model, keys | own, tensors)


def test_an_old_qwen3_next_file_has_one_input_matrix(tmp_path):
    model, keys, tensors = converted(tmp_path, "qwen3-next", {})
    for layer in range(2):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        stored = model.model.layers[layer].linear_attn.in_proj_qkvz.weight
        tensors[f"blk.{layer}.ssm_in.weight"] = stored.detach()
    assert_same(read(tmp_path, model, keys, tensors), model)


def mamba3_tensors(model):
    shared = {"attn_qkv": "ssm_in", "attn_output": "ssm_out"}
    tensors = {}
    for name, values in model.state_dict().items():
        words = name.removeprefix("backbone.").split(".")
        layer = int(words[1]) if words[0] == "layers" else None
        path, prefix = ".".join(words), ""
        if layer is not None:
            path, prefix = ".".join(words[2:]), f"blk.{layer}."
        unused = shared.values() if layer in model.config.attn_layer_idx else shared
        for ours, theirs in (FAMILIES["mamba3"].modules | {"output": "lm_head"}).items():
            if ours not in unused and path in (theirs, f"{theirs}.weight", f"{theirs}.bias"):
                tensors[prefix + ours + path.removeprefix(theirs)] = values
    for name in [it for it in tensors if it.endswith("ffn_up.weight")]:
        tensors[name], tensors[name.replace("_up", "_gate")] = tensors[name].chunk(2)
    return tensors


@pytest.mark.parametrize("name", ["mamba3", "mamba3-hybrid"])
def test_mamba_3_is_read(tmp_path, name):
    model = family_model(name)
    mixer, width = model.config.mixer_settings(), CONFIGS[name]["d_model"]
    keys = {"block_count": model.config.n_layer, "embedding_length": width}
    keys |= {"ssm.inner_size": mixer.inner(width), "ssm.state_size": mixer.d_state}
    keys |= {"ssm.group_count": mixer.ngroups, "ssm.angle_count": mixer.angles}
    keys |= {"ssm.time_step_rank": mixer.inner(width) // mixer.headdim}
    keys |= {"ssm.mimo_rank": mixer.rank * mixer.is_mimo, "ssm.decay_floor": mixer.A_floor}
    keys |= {"ssm.has_norm": mixer.is_outproj_norm}
    if name == "mamba3-hybrid":
        keys |= {"attention.head_count": 4, "attention.head_count_kv": [0, 2, 0]}
        keys |= {"attention.key_length": 10, "rope.dimension_count": 6, "rope.freq_base": 700.0}
        keys |= {"expert_count": 12, "expert_used_count": 3, "expert_weights_scale": 2.5}
        keys |= {"expert_group_count": 4, "expert_group_used_count": 2, "expert_weights_norm": True}
    assert_same(read(tmp_path, model, keys, mamba3_tensors(model)), model)
