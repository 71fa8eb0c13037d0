"""Restates a GGUF file's settings as config.json would hold them."""

from typing import Any

import gguf_deepseek
import gguf_gemma4
import gguf_lfm2
import gguf_mamba
import gguf_mistral3
import gguf_qwen
from families import model_type_of
from gguf_blocks import experts_of, jamba_of, mamba_of
from gguf_file import EPSILON, GgufFile
from gguf_rope import require_usual_scale, rope_of
from problems import InputError

WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6}
# Known by their layer counts, these scale attention by the hidden size over the heads.
LARGE_GEMMAS = [("gemma2", 46), ("gemma3", 62)]
LAYER_NORM_EPSILON = "attention.layer_norm_epsilon"
# The erf form, and the tanh form.
GELUS = ["gelu", "gelu_new"]
# Each gets the file and the usual settings, and gives those that are the family's own.
OWN_SETTINGS = {
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen3next"], gguf_qwen.settings),
    "gemma4": gguf_gemma4.settings,
    **dict.fromkeys(["lfm2", "lfm2moe"], gguf_lfm2.settings),
    "mistral3": gguf_mistral3.settings,
    **dict.fromkeys(["granite", "granitemoe", "granitehybrid"], gguf_mamba.granite),
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], gguf_mamba.nemotron),
    "deepseek2": gguf_deepseek.second,
    "deepseek4": gguf_deepseek.fourth,
}


def settings_of(file: GgufFile) -> dict[str, Any]:
    shapes = {tensor.name: tensor.shape for tensor in file.tensors}
    vocab_size = file.vocab_size()
    family, layers = file.family, file.setting("block_count")
    hidden = file.setting("embedding_length")
    outline = {
        "model_type": model_type_of(family),
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "tie_word_embeddings": "output.weight" not in shapes,
        "pad_token_id": None,
    }
    if family == "mamba":
        return outline | mamba_of(file)
    if family == "mamba2":
        return outline | gguf_mamba.second(file)
    if family == "mamba3":
        return gguf_mamba.third(file)
    if family == "gpt2":
        return outline | gpt2_of(file)
    if family == "gptneox":
        return outline | gpt_neox_of(file)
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
    if family in OWN_SETTINGS:
        # The file decides for each tensor whether it has a bias.
        settings |= {"attention_bias": False, "mlp_bias": False}
        settings["intermediate_size"] = max(file.by_layer("feed_forward_length", 0)) or 1
        return settings | OWN_SETTINGS[family](file, settings)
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
    else:
        require_usual_scale(file, head_dim)
    if family == "phi3":
        original = file.setting("rope.scaling.original_context_length", 0)
        settings["original_max_position_embeddings"] = original or file.setting("context_length")
    if family == "smollm3":
        settings["no_rope_layers"] = rope_layers_of(file, layers)
    if family == "gemma3":
        local = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 0) or 1e4}
        both = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
        settings["rope_parameters"] = both
    return settings


def gelu_of(file: GgufFile, usual: str) -> str:
    found: str = file.setting("hidden_activation", usual)
    if found not in GELUS:
        raise InputError(f"{file.path}: found hidden_activation {found!r}, expected one of {GELUS}")
    return found


def gpt2_of(file: GgufFile) -> dict[str, Any]:
    heads = file.setting("attention.head_count")
    is_scaled = file.setting("attention.scale", 0) != 1
    if is_scaled:
        require_usual_scale(file, file.setting("embedding_length") // heads)
    return {
        "n_head": heads,
        "n_inner": file.setting("feed_forward_length"),
        "n_positions": file.setting("context_length"),
        "layer_norm_epsilon": file.setting(LAYER_NORM_EPSILON),
        "activation_function": gelu_of(file, "gelu_new"),
        "scale_attn_weights": is_scaled,
        "scale_attn_by_inverse_layer_idx": file.setting("scale_attn_by_inverse_layer_idx", False),
    }


def gpt_neox_of(file: GgufFile) -> dict[str, Any]:
    heads = file.setting("attention.head_count")
    head_dim = file.setting("embedding_length") // heads
    require_usual_scale(file, head_dim)
    return {
        "num_attention_heads": heads,
        "intermediate_size": file.setting("feed_forward_length"),
        "max_position_embeddings": file.setting("context_length"),
        "layer_norm_eps": file.setting(LAYER_NORM_EPSILON),
        "hidden_act": gelu_of(file, "gelu"),
        "use_parallel_residual": file.setting("use_parallel_residual", True),
        # Left unsaid, transformers would rotate a quarter of each head.
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope_of(file, head_dim),
    }


def rope_layers_of(file: GgufFile, layers: int) -> list[int]:
    """Despite the key's name, 1 is a layer that has RoPE."""
    found = file.keys.get("no_rope_layers", [(layer + 1) % 4 != 0 for layer in range(layers)])
    if not isinstance(found, list) or len(found) != layers:
        raise InputError(f"{file.path}: found no_rope_layers {found}, expected {layers} flags")
    return list(map(int, found))


def window_of(file: GgufFile, layers: int) -> dict[str, Any]:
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
    if family.startswith(("qwen", "smollm3")):
        return {"sliding_window": window, "layer_types": types, "use_sliding_window": True}
    renamed = {"model_type": "mistral"} if family == "llama" else {}
    return renamed | {"sliding_window": window} | ({} if all(pattern) else {"layer_types": types})
