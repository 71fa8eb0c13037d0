"""Finds the text model in a checkpoint: its settings, and its tensors among the others."""

import copy
import importlib
import math
import re
from typing import Any

import transformers
from torch import Tensor

from families import FAMILIES, LLAMA

# The text model of a wrapper whose `text_config` does not name it.
TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
}
BODIES = sorted({family.body for family in FAMILIES.values()})
WRAPPERS = re.compile(rf"^(({'|'.join(BODIES)}|language_model|text_model)\.)*")
NOT_FOR_TEXT = re.compile(
    r"^(vision_tower|vision_model|multi_modal_projector|v_head|mtp)\."
    r"|^(visual|audio_tower|embed_vision|embed_audio|vision_embedder|connector)\."
    r"|(inv_freq|(cos|sin)_cached|position_ids|causal_mask|masked_bias)$"
    r"|(embed_scale|normalizer|_extra_state)$"
    # Older versions of transformers saved the causal mask.
    r"|\.(attn|attention)\.bias$"
)
# GPT-NeoX's and DeepSeek V4's own names. transformers translates those in the layers.
OWN_NAMES = {
    "embed_out.weight": "lm_head.weight",
    "head.weight": "lm_head.weight",
    "embed.weight": "embed_tokens.weight",
    **{f"hc_head_{part}": f"hc_head.hc_{part}" for part in ["fn", "base", "scale"]},
}


def with_floats(value: Any) -> Any:
    """transformers writes an infinite number as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [with_floats(it) for it in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: with_floats(it) for key, it in value.items()}


def text_settings(settings: Any) -> dict[str, Any]:
    """From config.json. A model type that is not known stays, for the message that refuses it."""
    settings = with_floats(settings) if isinstance(settings, dict) else {}
    kind, text, mixer = (settings.get(key) for key in ["model_type", "text_config", "ssm_cfg"])
    inner = text.get("model_type") if isinstance(text, dict) else None
    inner = inner or TEXT_TYPES.get(str(kind))
    inner = TEXT_TYPES.get(str(inner), str(inner))
    if str(kind) not in FAMILIES and inner in FAMILIES:
        tied = {"tie_word_embeddings": settings.get("tie_word_embeddings") is not False}
        kind, settings = inner, (text if isinstance(text, dict) and text else settings) | tied
    if kind == "mistral" and "layer_types" in settings:
        kind = "ministral"
    if kind is None and isinstance(mixer, dict) and mixer.get("layer") == "Mamba3":
        kind = "mamba3"
    return dict(settings, model_type=kind)


def config_of(settings: dict[str, Any]) -> Any:
    if settings["model_type"] == "mamba3":
        # Importing it registers it.
        importlib.import_module("mamba3")
    # transformers changes the nested settings that it is given.
    config: Any = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    if config.model_type == "ministral3":
        # transformers fails without these, though a scaling of 0 is the same as none.
        rope = config.rope_parameters
        rope["llama_4_scaling_beta"] = rope.get("llama_4_scaling_beta") or 0.0
        rope.setdefault("original_max_position_embeddings", config.max_position_embeddings)
    # Some write the largest f64 for no limit, which PyTorch refuses to compare with an f32.
    if (limit := getattr(config, "time_step_limit", None)) and limit[1] > 1e38:
        config.time_step_limit = [limit[0], math.inf]
    return config


def text_tensors(state: dict[str, Tensor], config_json: Any) -> dict[str, Tensor]:
    """Named as in a causal language model, whether that, its body or a wrapper was saved."""
    settings = text_settings(config_json)
    body = FAMILIES.get(settings["model_type"], LLAMA).body
    is_wrapped = "text_config" in config_json and any("language_model." in it for it in state)
    # DeepSeek numbers the layers that predict further tokens after the others.
    layers = settings.get("num_hidden_layers") if "deepseek" in settings["model_type"] else None
    found = {}
    for stored, tensor in state.items():
        name = WRAPPERS.sub("", stored)
        name = OWN_NAMES.get(name, name)
        number = re.match(r"layers\.(\d+)\.", name)
        if name.startswith("lm_head."):
            found[name] = tensor
        elif not (
            NOT_FOR_TEXT.search(name)
            or (is_wrapped and "language_model." not in stored)
            or (layers and number and int(number[1]) >= layers)
        ):
            found[f"{body}.{name}"] = tensor
    return found
