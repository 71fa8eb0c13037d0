"""Faults in what sets one family, or one block format, apart from the others."""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from torch_faults import (
    ROPES,
    Planter,
    TorchFault,
    argument_of,
    attribute_of,
    module,
    parameter_of,
    visibility,
)


def rotary(change: Callable[[Any], None]) -> Planter:
    return lambda model: change(model.model.rotary_emb)


def unscaled(rope: Any) -> None:
    pairs, base = len(rope.inv_freq), rope.config.rope_parameters["rope_theta"]
    rope.inv_freq = base ** -(torch.arange(pairs) / pairs)


def always_short(rope: Any) -> None:
    rope.inv_freq, rope.rope_type = rope.original_inv_freq, "default"


def global_rope(model: Any, keywords: dict[str, Any]) -> Any:
    return model.model.rotary_emb(torch.ones(1), keywords["position_ids"], "full_attention")


def replaced(layer: int, path: str, forward: Callable[[Any, Tensor], Tensor]) -> Planter:
    def plant(model: Any) -> None:
        found = module(model, layer, path)
        found.forward = lambda rows: forward(found, rows)

    return plant


def norm_of_all_heads(norm: Any, heads: Tensor) -> Tensor:
    weight: Tensor = norm.weight
    return weight * heads * (heads.square().mean((-2, -1), keepdim=True) + 1e-6).rsqrt()


def unscaled_embedding(model: Any) -> None:
    model.model.embed_tokens.embed_scale.fill_(1.0)


def misread(part: slice, change: Callable[[Any], Any]) -> Planter:
    """Changes some bytes of each block of one matrix in the model's file."""

    def plant(model: Any) -> None:
        tensors = gguf.GGUFReader(model.source_file).tensors
        stored = next(tensor for tensor in tensors if tensor.name == "blk.1.ffn_up.weight")
        blocks = np.array(stored.data).reshape(-1, gguf.GGML_QUANT_SIZES[stored.tensor_type][1])
        blocks[:, part] = change(blocks[:, part])
        values = torch.from_numpy(gguf.quants.dequantize(blocks, stored.tensor_type))
        parameter_of(1, "mlp.up_proj.weight", values.reshape_as)(model)

    return plant


# fmt: off
FAMILY_FAULTS = [
    TorchFault("Llama 3's scaling read but not applied", "llama3", ROPES, "scaling is not applied",
               rotary(unscaled)),
    TorchFault("A sliding window one token too wide", "mistral", ["layers.1.attn"],
               "one token too wide", visibility(1, lambda i, j: (j <= i) & (i - j <= 8))),
    TorchFault("Qwen2's bias dropped", "qwen2", ["layers.0.q"], "bias is dropped",
               parameter_of(0, "self_attn.q_proj.bias", torch.zeros_like)),
    TorchFault("YaRN without its attention factor", "qwen2", ROPES, "factor .* is left out",
               rotary(lambda rope: setattr(rope, "attention_scaling", 1.0))),
    TorchFault("The norm of K left out", "qwen3", ["layers.0.k_norm"], "norm is left out",
               replaced(0, "self_attn.k_norm", lambda _, rows: rows)),
    TorchFault("One norm over all heads", "qwen3", ["layers.1.q_norm"], "all heads together",
               replaced(1, "self_attn.q_norm", norm_of_all_heads)),
    TorchFault("LongRoPE's short factors throughout", "phi3", ROPES, "short factors are used",
               rotary(always_short)),
    TorchFault("The halves of a fused matrix swapped", "phi3",
               ["layers.0.ffn_gate", "layers.0.ffn_up"], "weights of layers.0.ffn_up",
               parameter_of(0, "mlp.gate_up_proj.weight", lambda rows: rows.roll(44, 0))),
    TorchFault("Gemma's embedding not scaled", "gemma", ["embed"], "not scaled",
               unscaled_embedding),
    TorchFault("Gemma's 1 added twice", "gemma", ["layers.0.attn_norm"], "once too often",
               parameter_of(0, "input_layernorm.weight", lambda weight: weight + 1)),
    TorchFault("Exact GELU for the tanh form", "gemma", ["layers.1.ffn_act"], "the exact GELU",
               attribute_of(1, "mlp", "act_fn", torch.nn.GELU())),
    TorchFault("Scores not soft-capped", "gemma2", ["layers.1.attn"], "not soft-capped",
               attribute_of(1, "self_attn", "attn_logit_softcapping", None)),
    TorchFault("Logits not soft-capped", "gemma2", ["logits"], "not soft-capped",
               lambda model: setattr(model.config, "final_logit_softcapping", None)),
    TorchFault("The window in a global layer", "gemma2", ["layers.1.attn"], "which has none",
               visibility(1, lambda i, j: (j <= i) & (i - j < 4))),
    TorchFault("A block's output norm left out", "gemma2", ["layers.0.ffn_out_norm"], "left out",
               replaced(0, "post_feedforward_layernorm", lambda _, rows: rows)),
    TorchFault("One RoPE for local and global layers", "gemma3", ["layers.0.?_rope"],
               "base of the global layers",
               argument_of(range(1), "position_embeddings", global_rope)),
    TorchFault("Attention scale from the head size", "gemma3-images", ["layers.0.attn"],
               "from the head size", attribute_of(0, "self_attn", "scaling", 10**-0.5)),
    TorchFault("Q5_K high bit off by one", "built-in Q5_K_S", ["layers.1.ffn_up"], "one place off",
               misread(slice(16, 48), lambda bits: bits >> 1)),
    TorchFault("Q3_K scales unpacked wrongly", "built-in Q3_K_S", ["layers.1.ffn_up"],
               "nibbles swapped", misread(slice(96, 104), lambda it: it >> 4 | it << 4)),
]
# fmt: on
