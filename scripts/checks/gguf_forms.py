"""GGUF files as other converters write them, made by changing ours."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
Kind = gguf.GGUFValueType


@dataclass
class GgufForm:
    """`keys` go under the architecture's name. None removes one, and a pair gives its type."""

    family: str
    keys: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    change: Callable[[Tensors], Tensors] = dict
    # A change to the model that gives the file's logits.
    zeroed: str | None = None

    def write(self, source: Path, target: Path) -> None:
        reader = gguf.GGUFReader(source)
        family = reader.fields["general.architecture"].contents()
        writer = gguf.GGUFWriter(target, family)
        keys = {f"{family}.{key}": value for key, value in self.keys.items()}
        for key, stored in reader.fields.items():
            if key not in keys and key != "general.architecture" and not key.startswith("GGUF."):
                writer.add_key_value(key, stored.contents(), *stored.types)
        for key, value in keys.items():
            if isinstance(value, tuple):
                writer.add_key_value(key, *value)
            elif value is not None:
                writer.add_key_value(key, value, Kind.get_type(value))
        for name, data in self.change({it.name: it.data for it in reader.tensors}).items():
            writer.add_tensor(name, np.ascontiguousarray(data))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def without(*keys: str) -> dict[str, None]:
    return dict.fromkeys(keys)


def adding(**tensors: NDArray[Any]) -> Callable[[Tensors], Tensors]:
    return lambda stored: stored | tensors


def dropping(ending: str) -> Callable[[Tensors], Tensors]:
    return lambda stored: {name: it for name, it in stored.items() if not name.endswith(ending)}


def a_tensor_for_each_expert(tensors: Tensors) -> Tensors:
    for name in [name for name in tensors if "_exps" in name]:
        for expert, matrix in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{expert}")] = matrix
    return tensors


def fusing(parts: list[str], whole: str) -> Callable[[Tensors], Tensors]:
    def fuse(tensors: Tensors) -> Tensors:
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            axis = 1 if pieces[0].ndim == 3 else 0
            tensors[name.replace(parts[0], whole)] = np.concatenate(pieces, axis)
        return tensors

    return fuse


def separate_qkv(tensors: Tensors) -> Tensors:
    for name in [name for name in tensors if "attn_qkv" in name]:
        for part, rows in zip("qkv", np.split(tensors.pop(name), [48, 64]), strict=True):
            tensors[name.replace("qkv", part)] = rows
    return tensors


FUSED_QKV = fusing(["attn_q", "attn_k", "attn_v"], "attn_qkv")
HEAD_SIZES = without("attention.key_length", "attention.value_length", "rope.dimension_count")
YARN_DETAILS = ["attn_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"]
BARE_YARN = without(*(f"rope.scaling.{key}" for key in [*YARN_DETAILS, "yarn_truncate"]))
IMAGE_KEYS = {"mm.tokens_per_image": 256, "vision.block_count": 27, "vision.image_size": 896}
IMAGE_TENSORS: Tensors = {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float16)}
IMAGE_TENSORS |= {"mm.mm_soft_emb_norm.weight": np.ones(4, np.float16)}
NO_FACTORS = {f"rope_factors_{it}.weight": np.ones(0, np.float32) for it in ["long", "short"]}
UNSCALED = {"rope_scaling": None, "rope_theta": 1e4}
PLAIN_GEMMA_3 = {"rope_scaling": None, "sliding_window_pattern": 6, "rope_theta": 1e6}
GEMMA_3_4B = {"num_hidden_layers": 34, "sliding_window_pattern": 6}
GEMMA_3_4B |= {"rope_theta": 10**6, "rope_local_base_freq": 10**4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}

GGUF_FORMS = {
    "2023: only the keys that are required": GgufForm(
        "llama3",
        HEAD_SIZES
        | without("vocab_size", "rope.freq_base", "attention.head_count_kv")
        | {"tensor_data_layout": "Meta AI original pth"},
        UNSCALED | {"head_dim": 8, "num_key_value_heads": 6},
    ),
    "2023: rope.scale_linear": GgufForm(
        "llama3",
        without("rope.scaling.type", "rope.scaling.factor") | {"rope.scale_linear": 4.0},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "2023: a tensor for each expert": GgufForm("mixtral", change=a_tensor_for_each_expert),
    "other integer types, and lists by layer": GgufForm(
        "llama3",
        {
            "context_length": (4096, Kind.UINT64),
            "block_count": (2, Kind.INT16),
            "attention.head_count": [6, 6],
            "attention.head_count_kv": [2, 2],
            "feed_forward_length": [44, 44],
        },
    ),
    "features that are off": GgufForm(
        "llama3",
        dict.fromkeys(["expert_count", "expert_used_count", "nextn_predict_layers"], 0)
        | {"attention.max_alibi_bias": 0.0, "logit_scale": 1.0, "attention.causal": True}
        | {"rope.scaling.yarn_beta_fast": 8.0, "pooling_type": 3},
    ),
    "YaRN with only type, factor and length": GgufForm("qwen2", BARE_YARN),
    "YaRN with the context left alone": GgufForm("qwen2", BARE_YARN | {"context_length": 1024}),
    "early Qwen1.5": GgufForm(
        "qwen2",
        HEAD_SIZES | {"use_parallel_residual": True},
        change=lambda it: it | {"output.weight": it["token_embd.weight"]},
    ),
    "Qwen2 without biases": GgufForm("qwen2", change=dropping(".bias"), zeroed=".bias"),
    "Llama with biases for Q, K and V alone": GgufForm(
        "llama3",
        settings={"attention_bias": True},
        change=dropping("attn_output.bias"),
        zeroed="o_proj.bias",
    ),
    **{
        f"{family}: Q, K and V in one": GgufForm(family, change=FUSED_QKV)
        for family in ["llama3", "qwen2", "jamba"]
    },
    "gate and up in one": GgufForm(
        "qwen3-moe", change=fusing(["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps")
    ),
    "Phi-3 with Q, K and V apart": GgufForm("phi3", change=separate_qkv),
    "Phi-3's factors without a type": GgufForm("phi3", without("rope.scaling.type")),
    "Phi-4's window of 0": GgufForm(
        "phi3", {"attention.sliding_window": 0}, {"sliding_window": None}
    ),
    "Google's Gemma": GgufForm("gemma", without("rope.freq_base", "rope.dimension_count")),
    "the first Gemma 2 files": GgufForm(
        "gemma2",
        without("attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window"),
        {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window": 4096},
    ),
    "Google's Gemma 3 QAT": GgufForm("gemma3", IMAGE_KEYS),
    "Mamba without attention's keys": GgufForm(
        "mamba",
        without("attention.head_count", "attention.head_count_kv", "feed_forward_length")
        | {"ssm.dt_b_c_rms": False, "ssm.group_count": 1},
    ),
    "Jamba with RoPE's keys": GgufForm("jamba", {"rope.freq_base": 1e4}),
    "Ollama: Llama": GgufForm(
        "llama3", {"attention.head_dim": 12, "attention.layer_norm_epsilon": 1e-5}
    ),
    "Ollama: Phi-3 without factors": GgufForm(
        "phi3",
        {"rope.scaling.original_context_length": 4096},
        UNSCALED,
        adding(**NO_FACTORS),
    ),
    "Ollama: Qwen3-MoE": GgufForm(
        "qwen3-moe",
        without("expert_feed_forward_length", "expert_weights_norm")
        | {"norm_top_k_prob": False, "feed_forward_length": 0},
        {"norm_topk_prob": False},
    ),
    "Ollama: Gemma 3 1B": GgufForm(
        "gemma3",
        without("rope.freq_base", "rope.freq_base_swa")
        | {"rope.global.freq_base": 1e6, "rope.local.freq_base": 300.0}
        | {"final_logit_softcapping": 30.0},
        PLAIN_GEMMA_3 | {"num_hidden_layers": 26},
    ),
    "Ollama: Gemma 3 4B": GgufForm(
        "gemma3",
        without("rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon")
        | without("rope.scaling.type", "rope.scaling.factor")
        | IMAGE_KEYS,
        GEMMA_3_4B,
        adding(**IMAGE_TENSORS),
    ),
    "Ollama: Gemma 3 with YaRN": GgufForm(
        "gemma3",
        BARE_YARN
        | {"rope.scaling.beta_fast": 64.0, "rope.scaling.extrapolation_factor": 1.0}
        | {"attention.sliding_window_pattern": [True, False]},
        {"rope_scaling": YARN | {"beta_fast": 64.0}},
    ),
}
