"""Writes a checkpoint of a real model's shape with random weights, for benchmarks."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

# Each shape's model type, and its settings beside the width and the number of layers.
# fmt: off
SHAPES: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    # Unlike SmolLM2's, its widths are multiples of 256, so its Q4_K_M is all Q4_K and Q6_K.
    "tinyllama": ("llama", 2048, 22, {"intermediate_size": 5632, "num_key_value_heads": 4,
                                      "vocab_size": 32000, "rms_norm_eps": 1e-5}),
    # Mixtral-8x7B's proportions at a quarter of its width.
    "mixtral": ("mixtral", 1024, 8, {"intermediate_size": 3584, "num_attention_heads": 8,
                                     "num_key_value_heads": 2}),
    # Two whole layers of Qwen3-30B-A3B, with a vocabulary cut down so that they still dominate.
    "qwen3-moe": ("qwen3_moe", 2048, 2, {"head_dim": 128, "norm_topk_prob": True,
                                         "vocab_size": 8192}),
    # mamba-130m.
    "mamba": ("mamba", 768, 24, {}),
    # One period of Jamba's eight layers, at a quarter of its width.
    "jamba": ("jamba", 1024, 8, {"intermediate_size": 3584, "num_attention_heads": 8,
                                 "num_key_value_heads": 2, "vocab_size": 16384}),
}
# These are never built in memory: their tensors are written one piece after another.
STREAMED: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    # Qwen3.5-0.8B's text model.
    "qwen35": ("qwen3_5_text", 1024, 24, {
        "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2,
        "linear_num_value_heads": 16, "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7,
                            "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
                            "mrope_interleaved": True}}),
    # Llama-3.2-1B and Llama-3-8B.
    "llama-1b": ("llama", 2048, 16, {"intermediate_size": 8192, "num_key_value_heads": 8,
                                     "vocab_size": 128256, "tie_word_embeddings": True}),
    "llama-8b": ("llama", 4096, 32, {"intermediate_size": 14336, "num_key_value_heads": 8,
                                     "vocab_size": 128256}),
    # LFM2-1.2B.
    "lfm2": ("lfm2", 2048, 16, {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    # The first ten layers of granite-4.0-h-tiny.
    "granite-hybrid": ("granitemoehybrid", 1536, 10, {
        "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4, "vocab_size": 100352,
        "num_attention_heads": 12, "num_key_value_heads": 4, "position_embedding_type": "nope",
        "intermediate_size": 512, "shared_intermediate_size": 1024, "num_local_experts": 64,
        "num_experts_per_tok": 6, "mamba_n_heads": 48, "mamba_d_state": 128,
        "attention_multiplier": 0.0078125, "embedding_multiplier": 12, "logits_scaling": 6,
        "residual_multiplier": 0.22, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072,
        "tie_word_embeddings": True}),
    # The first four layers of DeepSeek-V2-Lite.
    "deepseek2-lite": ("deepseek_v2", 2048, 4, {
        "intermediate_size": 10944, "moe_intermediate_size": 1408, "num_attention_heads": 16,
        "q_lora_rank": None, "first_k_dense_replace": 1, "num_experts_per_tok": 6, "n_group": 1,
        "topk_group": 1, "max_position_embeddings": 163840,
        "rope_scaling": {"type": "yarn", "factor": 40.0, "mscale": 0.707, "mscale_all_dim": 0.707,
                         "original_max_position_embeddings": 4096}}),
}
# fmt: on
PIECE = 1 << 21


def stream(config: Any, folder: Path) -> None:
    """Each piece of a matrix is cut from one pool of random numbers, at a random place."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = revert_weight_conversion(model, dict(model.named_parameters()))
    tensors = {name.replace("language_model.", ""): it for name, it in tensors.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    pool, chance = (0.02 * torch.randn(4 * PIECE)).bfloat16(), random.Random(0)
    config.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            for done in range(0, tensor.numel(), PIECE):
                piece = pool[chance.randrange(3 * PIECE) :][: min(PIECE, tensor.numel() - done)]
                if tensor.ndim == 1:
                    piece = piece + usual_value(name, config.model_type)
                file.write(piece.view(torch.uint8).numpy().data)


def usual_value(name: str, model_type: str) -> float:
    """Of a vector's entries. Qwen's norms add 1 to their weights, except in the delta net."""
    if name.endswith("dt_bias"):
        return -4.0
    is_centred = model_type == "qwen3_5_text" and "linear_attn" not in name
    return 0.0 if is_centred or name.endswith(".bias") else 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets up to 4.5 GB, or 16 for llama-8b")
    parser.add_argument("--shape", choices=SHAPES | STREAMED, default="tinyllama")
    parser.add_argument("--layers", type=int, help="(default: the shape's own)")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model_type, width, layers, settings = (SHAPES | STREAMED)[arguments.shape]
    layers = arguments.layers or layers
    if "layer_types" in settings:
        settings["layer_types"] = (settings["layer_types"] * layers)[:layers]
    sizes = {"hidden_size": width, "num_hidden_layers": layers}
    config = AutoConfig.for_model(model_type, **sizes, **settings)
    if arguments.shape in STREAMED:
        stream(config, arguments.folder)
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
