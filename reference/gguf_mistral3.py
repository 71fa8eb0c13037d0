"""Restates the settings in a GGUF file of Ministral 3 as config.json would hold them."""

from typing import Any

from gguf_file import GgufFile
from gguf_rope import require_usual_scale, rope_of, with_amplitude, yarn_gain


def settings(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    require_usual_scale(file, usual["head_dim"])
    rope = rope_of(file, usual["head_dim"])
    factor, multiplier = rope.get("factor", 1), file.setting("rope.scaling.yarn_log_multiplier", 0)
    rope = with_amplitude(file, rope, yarn_gain(factor) / yarn_gain(factor, multiplier))
    original = file.setting("rope.scaling.original_context_length", 0)
    rope["original_max_position_embeddings"] = original or usual["max_position_embeddings"]
    rope["llama_4_scaling_beta"] = file.setting("attention.temperature_scale", 0)
    window = file.setting("attention.sliding_window", 0) or None
    return {"rope_parameters": rope, "sliding_window": window}
