"""One tiny random model of each family, with every awkward setting that the family has."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from fixture_configs import CONFIGS, VARIANTS, WIDENED, config_json
from published_form import published_tensors, random_text_model, write_checkpoint
from text_model import text_settings
from unused_tensors import unused_tensors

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
QWEN3_MOE = {
    "head_dim": 14,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 9,
}
MAMBA_BIASED = {"hidden_size": 14, "expand": 3, "conv_kernel": 3, "tie_word_embeddings": False}
MAMBA_BIASED |= {"use_bias": True, "use_conv_bias": False}
# Each pairing of a mixer with a feed-forward block is one of its layers.
JAMBA = {"num_hidden_layers": 5, "attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 3}
JAMBA |= {"hidden_size": 36, "intermediate_size": 20, "mamba_d_state": 6, "mamba_dt_rank": 7}
GPT2 = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 512}
GPT2_SCALED = {
    "num_hidden_layers": 3,
    "n_inner": 64,
    "activation_function": "gelu",
    "scale_attn_by_inverse_layer_idx": True,
    "tie_word_embeddings": False,
}
GPT_NEOX = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 96}
GPT_NEOX_SEQUENTIAL = {
    "use_parallel_residual": False,
    "attention_bias": False,
    "hidden_act": "gelu_fast",
    "tie_word_embeddings": True,
    # 12.16 channels, which transformers rounds down.
    "rotary_pct": 0.76,
    "rotary_emb_base": 500,
}
SMOLLM3 = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64, "rope_theta": 5e2}
SMOLLM3_WINDOW = {"num_hidden_layers": 5, "use_sliding_window": True, "sliding_window": 8}
# The common settings that a model type does not have.
UNUSED = {
    "mamba": ["intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"],
    "gpt2": ["intermediate_size", "num_key_value_heads", "head_dim"],
    "gpt_neox": ["num_key_value_heads", "head_dim"],
}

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
    "mixtral": ("mixtral", {"head_dim": 10, "intermediate_size": 20, "num_local_experts": 5}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "mamba": ("mamba", {"hidden_size": 42, "state_size": 5}),
    "mamba-biased": ("mamba", MAMBA_BIASED),
    "jamba": ("jamba", JAMBA),
    "gpt2": ("gpt2", GPT2 | {"layer_norm_epsilon": 3e-4}),
    "gpt2-scaled": ("gpt2", GPT2 | GPT2_SCALED),
    "gpt-neox": ("gpt_neox", GPT_NEOX | {"rotary_pct": 0.25, "layer_norm_eps": 3e-4}),
    "gpt-neox-sequential": ("gpt_neox", GPT_NEOX | GPT_NEOX_SEQUENTIAL),
    "smollm3": ("smollm3", SMOLLM3 | {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 0, 1]}),
    "smollm3-window": ("smollm3", SMOLLM3 | SMOLLM3_WINDOW),
}
FAMILIES |= {name: (text_settings(it)["model_type"], it) for name, it in CONFIGS.items()}
# Files in fixtures/gguf as llama.cpp's converter writes them: whose weights, and whose trace.
CONVERTED = {
    "gpt2": ("gpt2", "gpt2"),
    "gpt-neox": ("gpt-neox", "gpt-neox"),
    # The converter drops the window.
    "smollm3": ("smollm3-window", "smollm3-gguf"),
}
LIKE_THEIR_FIXTURES = ["qwen35", "qwen35-moe", "gemma4", "gemma4-moe", "ministral3", "granite"]
LIKE_THEIR_FIXTURES += ["granite-moe", "granite-hybrid", "nemotron-h", "nemotron-h-moe"]
LIKE_THEIR_FIXTURES += ["deepseek2-lite", "deepseek3"]
CONVERTED |= {name: (name, name) for name in LIKE_THEIR_FIXTURES}
CONVERTED |= {name: (source, f"{name}-gguf") for name, (source, _) in VARIANTS.items()}
# Published checkpoints have a causal mask as long as the context, which nothing reads.
MASK = torch.ones(1, 1, 8, 8).tril()
# Wide enough for every block format.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
WIDE |= {"vocab_size": 101}
VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "image_size": 4}


def random_model(model_type: str, **settings: Any) -> Any:
    """Weights large enough that attention is sharp, and no norm or bias is neutral."""
    if model_type == "gemma3":
        vision = VISION | {"num_attention_heads": 1, "patch_size": 2}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 1}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # GPT-2's matrices are transposed.
        inputs = parameter.shape[0 if ".c_" in name else -1]
        spread = 1.5 * inputs**-0.5 if parameter.ndim in (2, 3) else 0.3
        is_norm = ("norm" in name or ".ln_" in name) and name.endswith("weight")
        is_factor = is_norm and not model_type.startswith("gemma")
        # Short time steps give a state-space layer a long memory.
        mean = -2.0 if name.endswith("dt_proj.bias") else 1.0 if is_factor else 0.0
        torch.nn.init.normal_(parameter, mean=mean, std=spread)
    return model


def family_model(name: str, **changes: Any) -> Any:
    if name in CONFIGS:
        return random_text_model(config_json(name, **changes))
    model_type, settings = FAMILIES[name]
    unused = UNUSED.get(model_type, [])
    settings = {key: it for key, it in (COMMON | settings | changes).items() if key not in unused}
    # transformers changes the nested settings that it is given.
    return random_model(model_type, **copy.deepcopy(settings))


def save(model: Any, name: str, folder: Path, **changes: Any) -> None:
    """`changes` are those that the model was made with."""
    if name in CONFIGS:
        settings = config_json(name, **changes)
        tensors = published_tensors(model, settings)
        write_checkpoint(settings, tensors | unused_tensors(settings, tensors), folder)
        return
    # One fixture keeps its experts stacked, as transformers 5 holds them.
    model.save_pretrained(folder, save_original_format=name != "qwen3-moe-mixed")
    if name == "gpt2":
        as_published_gpt2(folder / "model.safetensors", model.config.n_layer)
    elif name == "gpt-neox":
        add_pythias_buffers(folder / "model.safetensors", model)
    elif name == "gpt-neox-sequential":
        use_pythias_keys(folder / "config.json")


def as_published_gpt2(file: Path, layers: int) -> None:
    tensors = {name.removeprefix("transformer."): it for name, it in load_file(file).items()}
    tensors |= {f"h.{layer}.attn.bias": MASK.clone() for layer in range(layers)}
    save_file(tensors, file, {"format": "pt"})


def add_pythias_buffers(file: Path, model: Any) -> None:
    tensors = load_file(file)
    for layer in range(model.config.num_hidden_layers):
        prefix = f"gpt_neox.layers.{layer}.attention."
        tensors[prefix + "bias"] = MASK.to(torch.uint8)
        tensors[prefix + "masked_bias"] = torch.tensor(-torch.inf, dtype=torch.float16)
        tensors[prefix + "rotary_emb.inv_freq"] = model.gpt_neox.rotary_emb.inv_freq.clone()
    save_file(tensors, file, {"format": "pt"})


def use_pythias_keys(file: Path) -> None:
    settings = json.loads(file.read_text())
    rope = settings.pop("rope_parameters")
    settings |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    file.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def wide_model(name: str, folder: Path) -> Path:
    factors = {"type": "longrope", "short_factor": [1.1] * 12, "long_factor": [*range(1, 13)]}
    changes: dict[str, dict[str, object]] = {
        "phi3": {"rope_scaling": factors},
        "gemma2": {"query_pre_attn_scalar": 32},
        "gemma3": {"query_pre_attn_scalar": 32},
        "mixtral": {"num_local_experts": 8},
        "qwen3-moe": {"moe_intermediate_size": 64},
        "qwen3-moe-mixed": {"moe_intermediate_size": 32},
        "jamba": {"mamba_dt_rank": 32},
    }
    vocabulary = {"vocab_size": WIDE["vocab_size"]}
    wide = WIDENED[name] | vocabulary if name in WIDENED else WIDE | changes.get(name, {})
    save(family_model(name, **wide), name, folder / name, **wide)
    return folder / name
