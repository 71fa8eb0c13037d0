"""Faults in what sets one family, or one block format, apart from the others."""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from scripts.faults.planters import (
    GELU,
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


def without_mean(norm: Any, rows: Tensor) -> Tensor:
    scaled = torch.nn.functional.rms_norm(rows, norm.normalized_shape, norm.weight, norm.eps)
    bias: Tensor = norm.bias
    return scaled + bias


def next_position(model: Any) -> None:
    model.base_model.wpe.register_forward_pre_hook(lambda _, positions: positions[0] + 1)


def sequential_residual(model: Any) -> None:
    """The layer stays marked as parallel, so that the trace has the hooks of a healthy one."""
    outputs: list[Tensor] = []
    module(model, 1, "attention").register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    norm = module(model, 1, "post_attention_layernorm")
    norm.register_forward_pre_hook(lambda _, rows: rows[0] + outputs.pop())


def rotate_whole_heads(model: Any) -> None:
    rope = model.base_model.rotary_emb
    pairs = module(model, 0, "attention").head_size // 2
    rope.inv_freq = rope.config.rope_parameters["rope_theta"] ** -(torch.arange(pairs) / pairs)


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
    TorchFault("One norm over all heads", "qwen3", ["layers.1.q_norm"], "groups together",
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
    TorchFault("LayerNorm without subtracting the mean", "gpt2", ["layers.1.attn_norm"],
               "mean is not subtracted", replaced(1, "ln_1", without_mean)),
    TorchFault("LayerNorm without its bias", "gpt2", ["layers.0.ffn_norm"], "bias is dropped",
               parameter_of(0, "ln_2.bias", torch.zeros_like)),
    TorchFault("LayerNorm's epsilon 1e-5 for 3e-4", "gpt2", ["layers.0.attn_norm"],
               "epsilon is 1e-5", attribute_of(0, "ln_1", "eps", 1e-5)),
    TorchFault("Exact GELU in an ungated block", "gpt2", ["layers.1.ffn_act"], "the exact GELU",
               attribute_of(1, "mlp", "act", torch.nn.GELU())),
    TorchFault("GELU's tanh form for the exact one", "gpt2-scaled", ["layers.0.ffn_act"],
               "GELU in its tanh form", attribute_of(0, "mlp", "act", GELU)),
    TorchFault("Learned positions off by one", "gpt2", ["position_embed"], "off by \\+1",
               next_position),
    TorchFault("A sequential residual for a parallel one", "gpt-neox", ["layers.1.ffn_norm"],
               "sequential", sequential_residual),
    TorchFault("RoPE over whole heads", "gpt-neox", ROPES, "all of each head is rotated",
               rotate_whole_heads),
]
# fmt: on
