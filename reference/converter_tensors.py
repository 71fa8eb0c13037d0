"""The tensors that llama.cpp's converter writes for each family, from the published ones."""

import re
from collections import defaultdict
from typing import Any

import gguf
import torch
from torch import Tensor

from families import architecture_of
from gguf_export import permute_qk

Tensors = dict[str, Tensor]
TOWERS = re.compile(r"(model\.)?(visual|vision_tower|embed_vision|multi_modal_projector)\.")
# The converter's changes to a name before the gguf package maps it.
RESPELLINGS = {
    r"language_model\.": "",
    r"dt_bias$": "dt_proj.bias",
    r"e_score_correction_bias$": "e_score_correction.bias",
    r"expert_bias$": "expert_bias.bias",
    r"(layer_scalar|experts\.(gate_up|down)_proj)$": r"\1.weight",
    r"feed_forward\.experts\.w1": "mlp.experts.gate_proj",
    r"feed_forward\.experts\.w2": "mlp.experts.down_proj",
    r"feed_forward\.experts\.w3": "mlp.experts.up_proj",
    r"backbone\.(layers\.\d+)\.mixer\.experts": r"model.\1.mlp.experts",
}
# Names within a layer that the converter maps by itself.
OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.in_proj_qkvz.weight": "ssm_in.weight",
    "block_sparse_moe.input_linear.weight": "ffn_gate_up_exps.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
# The gguf package does not know DeepSeek V4. These apply in order, to names without a suffix.
DEEPSEEK_4_NAMES = {
    r"^embed": "token_embd",
    r"^norm": "output_norm",
    r"^head": "output",
    r"^hc_head": "output_hc",
    r"^layers": "blk",
    r"attn\.attn_sink": "attn_sinks",
    r"attn\.indexer\.compressor\.w?": "indexer_compressor_",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"attn\.compressor\.w?": "attn_compressor_",
    r"attn\.(q|kv)_norm": r"attn_\1_a_norm",
    r"attn\.wo": "attn_output",
    r"attn\.w": "attn_",
    r"ffn\.gate\.tid2eid": "ffn_gate_tid2eid",
    r"ffn\.gate\.bias": "exp_probs_b.bias",
    r"ffn\.gate": "ffn_gate_inp",
    r"ffn\.experts\.(w\d)": r"ffn_\1_exps",
    r"ffn\.shared_experts\.(w\d)": r"ffn_\1_shexp",
    "_w1_": "_gate_",
    "_w2_": "_down_",
    "_w3_": "_up_",
}


def tensors_of(published: Tensors, config: Any, is_old: bool) -> Tensors:
    family = architecture_of(config)
    tensors: Tensors = {}
    for original, values in with_stacked_experts(published).items():
        if (name := name_of(original, family, config.num_hidden_layers)) is None:
            continue
        prefix, name = re.findall(r"^(blk\.\d+\.)?(.*)", name)[0]
        values = values.float() if values.is_floating_point() else values
        parts = {name: values} if is_old else rearranged(name, values, family, config)
        tensors |= {prefix + name: it for name, it in parts.items()}
    if family == "gemma4":
        pairs = config.per_layer_config["full_attention"].head_dim // 2
        turned = int(pairs * config.rope_parameters["full_attention"]["partial_rotary_factor"])
        tensors["rope_freqs.weight"] = torch.tensor([1.0] * turned + [1e30] * (pairs - turned))
    return tensors


def with_stacked_experts(published: Tensors) -> Tensors:
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    others = {}
    for name, values in published.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks[found[1] + found[3]][int(found[2])] = values
        else:
            others[name] = values
    return others | {
        name: torch.stack([each[it] for it in sorted(each)]) for name, each in stacks.items()
    }


def respelled(name: str, changes: dict[str, str]) -> str:
    for pattern, replacement in changes.items():
        name = re.sub(pattern, replacement, name)
    return name


def name_of(original: str, family: str, layers: int) -> str | None:
    """None for a tensor that is dropped."""
    if TOWERS.match(original) or (original.startswith("mtp.") and not family.startswith("qwen35")):
        return None
    if family == "deepseek4":
        name = respelled(original.removesuffix(".weight"), DEEPSEEK_4_NAMES)
        return name if name.endswith(".bias") else f"{name}.weight"
    name = respelled(original, RESPELLINGS).replace("mtp.layers.0.", f"model.layers.{layers}.")
    found = re.search(r"layers\.(\d+)\.(.*)", name)
    layer, inner = (int(found[1]), found[2]) if found else (layers, name)
    if family == "deepseek2" and found and layer >= layers:
        return None
    if inner in OWN_NAMES:
        return f"blk.{layer}.{OWN_NAMES[inner]}"
    architecture = next(it for it, known in gguf.MODEL_ARCH_NAMES.items() if known == family)
    if family == "granite":
        name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
    names = gguf.get_tensor_name_map(architecture, layers + 1)
    if (mapped := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
        raise ValueError(f"the gguf package has no name in {family} for {name}")
    return mapped


def rearranged(name: str, values: Tensor, family: str, config: Any) -> Tensors:
    if name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        values = values.squeeze(1)
    if name == "ssm_a":
        values = -values.exp()
    if name.startswith("ffn_gate_up_") and family != "gemma4":
        name = name.replace("_shexp", "") if family == "granite" else name
        halves = zip(["gate", "up"], values.chunk(2, -2), strict=True)
        return {name.replace("gate_up", kind): half for kind, half in halves}
    if family.startswith("qwen"):
        return for_qwen(name, values, config)
    if family == "deepseek2" and name == "attn_kv_b.weight":
        heads = torch.unflatten(values, 0, (config.num_attention_heads, -1))
        to_keys, to_values = heads.tensor_split([config.qk_nope_head_dim], 1)
        return {"attn_k_b.weight": to_keys.mT, "attn_v_b.weight": to_values}
    if name in ("ssm_a", "ssm_d"):
        values = values[:, None]
    if name == "ssm_norm.weight":
        values = values.view(getattr(config, "n_groups", 0) or config.mamba_n_groups, -1)
    if family.startswith(("mistral3", "granite", "nemotron")):
        values = permute_qk(name, values, config)
    return {name: values}


def for_qwen(name: str, values: Tensor, config: Any) -> Tensors:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    share, key_size = value_heads // key_heads, config.linear_key_head_dim
    if name.endswith("norm.weight") and name != "ssm_norm.weight":
        return {name: values + 1}
    if name == "ssm_in.weight":
        sizes = [key_size] * 2 + [share * config.linear_value_head_dim] * 2
        blocks = [block.split(sizes) for block in values.chunk(key_heads)]
        q, k, v, z = (torch.cat(kind) for kind in zip(*blocks, strict=True))
        return {"attn_qkv.weight": torch.cat([q, k, v]), "attn_gate.weight": z}
    if config.model_type == "qwen3_next":
        return {name: values}

    def tiled(grouped: Tensor, axis: int = 0) -> Tensor:
        heads = grouped.chunk(value_heads, axis)
        order = [it % key_heads * share + it // key_heads for it in range(value_heads)]
        return torch.cat([heads[it] for it in order], axis)

    if name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        keys, rest = values.tensor_split([2 * key_heads * key_size])
        values = torch.cat([keys, tiled(rest)])
    elif name.split(".")[0] in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        values = tiled(values)
    elif name == "ssm_out.weight":
        values = tiled(values, 1)
    return {name: values}
