"""Writes a checkpoint of a real model's shape with random weights, for benchmarks."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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
# fmt: on


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets up to 2.6 GB")
    parser.add_argument("--shape", choices=SHAPES, default="tinyllama")
    parser.add_argument("--layers", type=int, help="(default: the shape's own)")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model_type, width, layers, settings = SHAPES[arguments.shape]
    sizes = {"hidden_size": width, "num_hidden_layers": arguments.layers or layers}
    config = AutoConfig.for_model(model_type, **sizes, **settings)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
