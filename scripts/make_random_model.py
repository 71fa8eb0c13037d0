"""Writes a checkpoint of TinyLlama-1.1B's shape with random weights, for benchmarks.

Unlike SmolLM2's, its widths are multiples of 256, so its Q4_K_M is all Q4_K and Q6_K.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets 2.2 GB, with all the layers")
    parser.add_argument("--layers", type=int, default=SHAPE["num_hidden_layers"])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    config = LlamaConfig.from_dict(SHAPE | {"num_hidden_layers": arguments.layers})
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
