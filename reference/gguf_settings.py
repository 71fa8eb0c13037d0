"""Restates a GGUF file's settings as config.json would hold them."""

import math
from typing import TYPE_CHECKING, Any

from gguf_blocks import experts_of, jamba_of, mamba_of
from problems import InputError

if TYPE_CHECKING:
    from gguf_model import GgufModel

MODEL_TYPES = {"gemma3": "gemma3_text", "qwen3moe": "qwen3_moe"}
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6}
# Known by their layer counts, these scale attention by the hidden size over the heads.
LARGE_GEMMAS = [("gemma2", 46), ("gemma3", 62)]
OLLAMAS_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "norm_top_k_prob": "expert_weights_norm",
}
EPSILON = "attention.layer_norm_rms_epsilon"


def restate_ollamas_keys(family: str, keys: dict[str, Any]) -> None:
    """Ollama names some keys its own way, and its engine supplies what its Gemma 3 files lack."""
    has_own_bases = "rope.global.freq_base" in keys or "rope.local.freq_base" in keys
    for theirs, usual in OLLAMAS_KEYS.items():
        if theirs in keys:
            keys.setdefault(usual, keys.pop(theirs))
    if family != "gemma3" or (EPSILON in keys and not has_own_bases):
        return
    keys.setdefault(EPSILON, 1e-6)
    keys.setdefault("rope.freq_base", 1e6)
    if keys.get("block_count") == 26:
        keys.pop("final_logit_softcapping", None)
    elif keys.get("block_count") in (34, 48, 62) and "rope.scaling.type" not in keys:
        keys.setdefault("rope.scaling.factor", 8.0)


def settings_of(file: "GgufModel") -> dict[str, Any]:
    shapes = {tensor.name: tensor.shape for tensor in file.tensors}
    vocab_size = file.vocab_size()
    family, layers = file.family, file.setting("block_count")
    hidden = file.setting("embedding_length")
    outline = {
        "model_type": MODEL_TYPES.get(family, family),
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "tie_word_embeddings": "output.weight" not in shapes,
        "pad_token_id": None,
    }
    if family == "mamba":
        return outline | mamba_of(file)
    heads, kv_heads = file.heads()
    head_dim = file.setting("attention.key_length", hidden // heads)
    settings = outline | {
        "intermediate_size": file.setting("feed_forward_length", 0) or 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or 1,
        "head_dim": head_dim,
        "max_position_embeddings": file.setting("context_length"),
        "rms_norm_eps": file.setting(EPSILON),
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "mlp_bias": "blk.0.ffn_up.bias" in shapes,
    }
    if family == "jamba":
        return settings | jamba_of(file)
    settings |= {"rope_parameters": rope_of(file, head_dim)} | window_of(file, layers)
    settings |= experts_of(file)
    scale = file.setting("attention.scale", 0)
    if family in WINDOW_PERIODS:
        usual = hidden // heads if (family, layers) in LARGE_GEMMAS else head_dim
        settings["query_pre_attn_scalar"] = round(scale**-2) if scale else usual
        for cap, default in [("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0)]:
            settings[cap] = file.setting(cap, default if family == "gemma2" else 0) or None
    elif scale and not math.isclose(scale, head_dim**-0.5, rel_tol=1e-6):
        raise InputError(f"{file.path}: transformers has no attention scale for {family}")
    if family == "phi3":
        original = file.setting("rope.scaling.original_context_length", 0)
        settings["original_max_position_embeddings"] = original or file.setting("context_length")
    if family == "gemma3":
        local = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 0) or 1e4}
        both = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
        settings["rope_parameters"] = both
    return settings


def window_of(file: "GgufModel", layers: int) -> dict[str, Any]:
    family = file.family
    window = file.setting("attention.sliding_window", 4096 if family == "gemma2" else 0)
    pattern = file.keys.get("attention.sliding_window_pattern", WINDOW_PERIODS.get(family, 0))
    if not isinstance(pattern, list):
        pattern = [pattern == 0 or (layer + 1) % pattern for layer in range(layers)]
    types = ["sliding_attention" if window and slides else "full_attention" for slides in pattern]
    if family in WINDOW_PERIODS:
        return {"sliding_window": window or 4096, "layer_types": types}
    if not window:
        return {}
    if family.startswith("qwen"):
        return {"sliding_window": window, "layer_types": types, "use_sliding_window": True}
    renamed = {"model_type": "mistral"} if family == "llama" else {}
    return renamed | {"sliding_window": window} | ({} if all(pattern) else {"layer_types": types})


def rope_of(file: "GgufModel", head_dim: int) -> dict[str, Any]:
    def scaling(key: str, default: Any) -> Any:
        return file.setting(f"rope.scaling.{key}", default)

    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", 0) or 1e4}
    if (channels := file.setting("rope.dimension_count", head_dim)) != head_dim:
        if file.family != "phi3":
            raise InputError(f"{file.path}: transformers rotates all of a {file.family} head")
        # transformers rounds the product down.
        rope["partial_rotary_factor"] = (channels + 0.5) / head_dim
    kind, factor = scaling("type", "linear"), scaling("factor", 0)
    factor = factor or file.setting("rope.scale_linear", 0) or 1.0
    original = scaling("original_context_length", 0) or file.setting("context_length")
    if (long := file.vector("rope_factors_long.weight")) is not None:
        return rope | {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": file.vector("rope_factors_short.weight"),
            "original_max_position_embeddings": original,
            "attention_factor": scaling("attn_factor", 0) or 1.0,
        }
    if kind == "yarn":
        usual, stated = 1 + 0.1 * math.log(max(factor, 1)), scaling("yarn_attn_factor", 0)
        # The inverse comes from a configuration's `attn_factor`, which transformers does not apply.
        if not stated or abs(stated * usual - 1) <= 1e-4:
            stated = usual * (scaling("attn_factor", 0) or 1.0)
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": stated,
            "beta_fast": scaling("yarn_beta_fast", 32.0),
            "beta_slow": scaling("yarn_beta_slow", 1.0),
            "truncate": bool(scaling("yarn_truncate", True)),
        }
    if kind not in ("none", "linear"):
        raise InputError(f"{file.path}: the RoPE scaling is {kind}, which is not implemented")
    is_scaled = kind == "linear" and factor != 1
    return rope | ({"rope_type": "linear", "factor": factor} if is_scaled else {})
