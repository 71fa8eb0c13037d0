"""Small random models, and transformers' logits to check the healthy ports against."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from scripts.porters.ops import Array, Ids

VOCABULARY = 331

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def shape(width: int, heads: int, layers: int, **more: Any) -> dict[str, Any]:
    return dict(hidden_size=width, num_attention_heads=heads, num_hidden_layers=layers, **more)


def grouped(
    width: int, heads: int, kv_heads: int, layers: int, inner: int, base: float, **more: Any
) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": base} | more.pop("rope", {})
    sizes = {"num_key_value_heads": kv_heads, "intermediate_size": inner}
    return shape(width, heads, layers, rope_parameters=rope, **sizes, **more)


CONFIGS = {
    "opt": shape(64, 4, 4, ffn_dim=256),
    "bloom": shape(96, 6, 3),
    "gptj": shape(128, 4, 4, rotary_dim=8),
    "falcon": shape(80, 5, 3),
    "phi": grouped(128, 4, 4, 3, 320, 1e4, rope={"partial_rotary_factor": 0.5}),
    "olmo2": grouped(96, 6, 2, 4, 224, 5e5, rms_norm_eps=1e-6),
    "cohere": grouped(96, 6, 3, 3, 256, 5e5, use_qk_norm=True),
    "starcoder2": grouped(128, 8, 2, 3, 384, 1e5, sliding_window=12),
    "stablelm": grouped(
        128, 4, 2, 4, 288, 1e4, rope={"partial_rotary_factor": 0.25}, use_qkv_bias=True
    ),
    "granite": grouped(
        96,
        6,
        2,
        4,
        192,
        1e4,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=0.0625,
        logits_scaling=8.0,
        tie_word_embeddings=True,
    ),
    "mpt": shape(72, 6, 4, attn_config={"clip_qkv": 4.0}),
    "olmoe": grouped(64, 4, 4, 3, 48, 1e4, num_experts=8, num_experts_per_tok=2),
    "llama": grouped(96, 6, 2, 4, 208, 1e4, rms_norm_eps=1e-5),
}


def random_weight(name: str, size: tuple[int, ...], random: np.random.Generator) -> Any:
    noise = random.standard_normal(size)
    if name.endswith("bias"):
        return 0.1 * noise
    if "norm" in name or ".ln_" in name:
        return np.exp(0.25 * noise)
    if "embed" in name or "wte" in name:
        return 0.04 * noise
    # Attention is neither flat nor one-hot, and a branch adds less than the stream holds.
    gain = 0.8
    if any(part in name for part in ["q_proj", "k_proj", "query_key_value", "Wqkv"]):
        gain = 1.3
    if any(part in name for part in ["o_proj", "out_proj", "dense.", "down", "4h_to_h"]):
        gain = 0.4
    if any(part in name for part in ["fc2", "fc_out", "c_proj"]):
        gain = 0.4
    # Trained matrices have rows of unequal size.
    rows = np.exp(0.2 * random.standard_normal((*size[:-1], 1)))
    return gain * rows * noise / np.sqrt(size[-1])


def make(kind: str, seed: int, folder: Path) -> None:
    """`kind` is an architecture, or a Llama with the large values that overflow in real models."""
    family, _, variant = kind.partition("-")
    ids = {"bos_token_id": 1, "eos_token_id": 2, "vocab_size": VOCABULARY}
    config = AutoConfig.for_model(family, **CONFIGS[family], **ids)
    model: Any = AutoModelForCausalLM.from_config(config)
    random = np.random.default_rng([seed, *kind.encode()])
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.from_numpy(random_weight(name, tuple(weight.shape), random)))
        if variant == "sharp":
            attention = model.model.layers[2].self_attn
            attention.q_proj.weight[: config.head_dim] *= 70
            attention.k_proj.weight[: config.head_dim] *= 70
        elif variant:
            factor = {"massive": 2e3, "huge": 5e5}[variant]
            model.model.layers[1].mlp.down_proj.weight[[17, 60]] *= factor
    partial = folder.with_name(f".partial-{folder.name}")
    model.save_pretrained(partial)
    partial.replace(folder)


@lru_cache(maxsize=4)
def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def check_logits(folder: Path, ids: Ids, logits: Array) -> float:
    """The error of a healthy f32 port's logits, relative to the largest of transformers'."""
    with torch.no_grad():
        expected = load(folder)(torch.from_numpy(ids)[None], use_cache=False).logits[0].numpy()
    found = logits[: len(ids), : expected.shape[1]]
    error = float(np.abs(found - expected[-len(found) :]).max() / np.abs(expected).max())
    if not error < 5e-5:
        raise SystemExit(f"the healthy port of {folder} is {error:.1e} from transformers' logits")
    return error
