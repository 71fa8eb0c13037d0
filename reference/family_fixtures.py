"""One tiny random model of each family, with every awkward setting that the family has."""

import copy
from typing import Any

import torch
import transformers

COMMON = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GEMMA = {"head_dim": 10, "query_pre_attn_scalar": 10, "sliding_window": 4}
GEMMA_3 = GEMMA | {
    "sliding_window_pattern": 2,
    "rope_theta": 3e4,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.2, 5.0, 31.0]}

# The name of each fixture, its model type and its settings.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama3": (
        "llama",
        {
            "head_dim": 12,
            "rope_theta": 500.0,
            "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 100}
            | LLAMA_3,
        },
    ),
    "mistral": ("mistral", {"head_dim": 10, "sliding_window": 8}),
    "qwen2": (
        "qwen2",
        {
            "tie_word_embeddings": True,
            "rope_theta": 200.0,
            "rope_scaling": {
                "type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 1024,
            },
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 14}),
    "phi3": (
        "phi3",
        {
            "sliding_window": 8,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 512,
            "rope_scaling": {"type": "longrope"} | LONG_ROPE,
        },
    ),
    "gemma": ("gemma", {"head_dim": 10, "num_key_value_heads": 1}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA_3),
    "gemma3-images": ("gemma3", GEMMA_3 | {"query_pre_attn_scalar": 7}),
}
VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "image_size": 4}


def random_model(model_type: str, **settings: Any) -> Any:
    """Weights large enough that attention is sharp, and no norm or bias is neutral."""
    if model_type == "gemma3":
        vision = VISION | {"num_attention_heads": 1, "patch_size": 2}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 1}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        spread = 1.5 * parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.3
        is_factor = "norm" in name and not model_type.startswith("gemma")
        torch.nn.init.normal_(parameter, mean=1.0 if is_factor else 0.0, std=spread)
    return model


def family_model(name: str, **changes: Any) -> Any:
    model_type, settings = FAMILIES[name]
    # transformers changes the nested settings that it is given.
    return random_model(model_type, **copy.deepcopy(COMMON | settings | changes))
