"""Restates a GGUF file's RoPE and its attention's scale as config.json would hold them."""

import math
from typing import Any

from gguf_file import GgufFile
from problems import InputError

PARTLY_ROTATED = ("phi3", "gptneox", "qwen35", "qwen35moe", "qwen3next", "deepseek4")


def require_usual_scale(file: GgufFile, head_dim: int) -> None:
    scale = file.setting("attention.scale", 0)
    if scale and not math.isclose(scale, head_dim**-0.5, rel_tol=1e-6):
        raise InputError(
            f"{file.path}: transformers has no attention scale of {scale:g} for {file.family}"
        )


def yarn_gain(factor: float, multiplier: float = 1.0) -> float:
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def with_amplitude(file: GgufFile, rope: dict[str, Any], usual: float) -> dict[str, Any]:
    """For a family with its own rule for what YaRN multiplies the cosines and sines by."""
    if rope["rope_type"] != "yarn":
        return rope
    stated = file.setting("rope.scaling.yarn_attn_factor", 0)
    factor = file.setting("rope.scaling.attn_factor", 0) or 1.0
    return rope | {"attention_factor": stated or usual * factor}


def rope_of(file: GgufFile, head_dim: int) -> dict[str, Any]:
    def scaling(key: str, default: Any) -> Any:
        return file.setting(f"rope.scaling.{key}", default)

    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", 0) or 1e4}
    if (channels := file.setting("rope.dimension_count", head_dim)) != head_dim:
        if file.family not in PARTLY_ROTATED:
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
        usual, stated = yarn_gain(factor), scaling("yarn_attn_factor", 0)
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
