"""Faults in a Llama in transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.models.llama import modeling_llama as llama

from scripts.common import FIXTURES
from scripts.faults.planters import (
    GELU,
    ROPES,
    TorchFault,
    angles,
    attribute_of,
    module,
    output_of,
    parameter_of,
    together,
    visibility,
)


def interleave(heads: int) -> Callable[[Tensor], Tensor]:
    return lambda rows: torch.unflatten(rows, 0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def rotate_neighbours(_: Any) -> Any:
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        turn = torch.complex(cos, sin)[:, None, :, : cos.shape[-1] // 2]
        pairs = (torch.view_as_complex(torch.unflatten(x, -1, (-1, 2))) for x in (q, k))
        return [torch.view_as_real(x * turn).flatten(-2) for x in pairs]

    return patch.object(llama, "apply_rotary_pos_emb", rotate)


def tile_heads(_: Any) -> Any:
    return patch.object(llama, "repeat_kv", lambda heads, count: heads.repeat(1, count, 1, 1))


@contextmanager
def scores_in_f16(_: Any) -> Iterator[None]:
    exact = torch.matmul

    def overflowing(left: Tensor, right: Tensor) -> Tensor:
        product = exact(left, right)
        return torch.where(product.half().isinf(), product.half().float(), product)

    with patch.object(torch, "matmul", overflowing):
        yield


def epsilon_everywhere(model: Any) -> None:
    for norm in model.modules():
        if isinstance(norm, llama.LlamaRMSNorm):
            norm.variance_epsilon = 1e-6


def subtract_mean(model: Any) -> None:
    norm = module(model, 1, "input_layernorm")
    norm.register_forward_pre_hook(lambda _, x: x[0] - x[0].mean(-1, keepdim=True))


def tie_output(model: Any) -> None:
    model.lm_head.weight = model.model.embed_tokens.weight


def swap_gate_and_up(model: Any) -> None:
    mlp = module(model, 1, "mlp")
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x))


def drop_residual(model: Any) -> None:
    branch: list[Tensor] = []
    module(model, 0, "mlp").register_forward_hook(lambda _, __, out: branch.append(out))
    module(model, 0, "").register_forward_hook(lambda *_: branch.pop())


def shifted_high_bits(_: Tensor) -> Tensor:
    """The Q5_0 matrix of the mixed fixture's second layer, misread."""
    tensors = gguf.GGUFReader(FIXTURES / "llama-mixed.gguf").tensors
    stored = next(tensor for tensor in tensors if tensor.name == "blk.1.attn_q.weight")
    blocks = np.array(stored.data).reshape(-1, 22)
    blocks[:, 2:6] = (blocks[:, 2:6].copy().view("<u4") >> 1).view(np.uint8)
    rows = gguf.quants.dequantize(blocks, stored.tensor_type).reshape(6, -1, 2, 96)
    return torch.from_numpy(rows).transpose(1, 2).flatten(0, 2)


def with_channels(channels: slice, change: Callable[[Tensor], Any]) -> Callable[[Tensor], Tensor]:
    def apply(rows: Tensor) -> Tensor:
        rows = rows.clone()
        rows[:, 5:, channels] = change(rows[:, 5:, channels])
        return rows

    return apply


SCALE_2_PERCENT = output_of(11, "mlp.down_proj", lambda rows: rows * 1.02)
DROP_BIAS = parameter_of(1, "self_attn.v_proj.bias", torch.zeros_like)

# fmt: off
LLAMA_FAULTS = [
    TorchFault("Neighbouring channels rotated", "SmolLM2", ROPES, "neighbouring channels",
               rotate_neighbours),
    TorchFault("Q and K rows in the other layout", "SmolLM2", ["layers.4.q", "layers.4.k"],
               "other layout", together(parameter_of(4, "self_attn.q_proj.weight", interleave(9)),
                                        parameter_of(4, "self_attn.k_proj.weight", interleave(3)))),
    TorchFault("K permuted with the wrong head count", "built-in", ["layers.0.k"],
               "wrong head count, 8", parameter_of(0, "self_attn.k_proj.weight", interleave(8))),
    TorchFault("RoPE scaling of low frequencies on one side", "SmolLM2", ROPES, "RoPE scaling",
               angles(range(30), lambda at, f: at * torch.where(f < 1e-3, f / 8, f))),
    TorchFault("Linear RoPE scaling on one side", "odd", ROPES, "divided by 4,",
               angles(range(2), lambda at, f: at / 4 * f)),
    TorchFault("Another RoPE base in some layers", "SmolLM2",
               ["layers.5.q_rope", "layers.5.k_rope", "layers.11.?_rope"], "base is 10000 ",
               angles(range(5, 12, 6), lambda at, f: at * f**0.8)),
    TorchFault("RoPE angles in bf16", "SmolLM2", ROPES, "angles are computed in bf16",
               angles(range(30), lambda at, f: at.bfloat16() * f.bfloat16())),
    TorchFault("Positions off by one", "biased", ROPES, "off by \\+1",
               angles(range(2), lambda at, f: (at + 1) * f)),
    TorchFault("Norm epsilon 1e-6 for 1e-5", "SmolLM2", ["layers.0.attn_norm", "*_norm"],
               "epsilon is 1e-6", epsilon_everywhere),
    TorchFault("1 added to a norm's weights", "built-in", ["layers.1.ffn_norm"], "1 is added",
               parameter_of(1, "post_attention_layernorm.weight", lambda weight: weight + 1)),
    TorchFault("LayerNorm for RMSNorm", "odd", ["layers.1.attn_norm"], "mean is subtracted",
               subtract_mean),
    TorchFault("KV heads tiled, not repeated", "SmolLM2", ["layers.0.attn", "*.attn"], "tiled",
               tile_heads),
    TorchFault("Projection bias dropped", "biased", ["layers.1.v"], "bias is dropped", DROP_BIAS),
    TorchFault("Attention scale from the wrong dimension", "biased", ["layers.0.attn"],
               "scale comes from", attribute_of(0, "self_attn", "scaling", 16**-0.5)),
    TorchFault("Attention scale 1% too large", "SmolLM2", ["layers.20.attn"], "scale is 0.126",
               attribute_of(20, "self_attn", "scaling", 1.01 / 8)),
    TorchFault("A sliding window that the model lacks", "SmolLM2", ["layers.2.attn"],
               "window of 33", visibility(2, lambda i, j: (j <= i) & (i - j < 33))),
    TorchFault("Cache trimming drops live tokens", "built-in", ["layers.1.attn"],
               "dropped live tokens, 0 to 15",
               visibility(1, lambda i, j: (j <= i) & ((i < 40) | (j >= 16)))),
    TorchFault("No causal mask", "odd", ["layers.0.attn"], "no causal mask",
               visibility(0, lambda i, j: i + j >= 0)),
    TorchFault("Scores overflow f16", "odd", ["layers.1.attn"], "scores overflow f16",
               scores_in_f16, amplified={"1.self_attn.q_proj": 80, "1.self_attn.k_proj": 80}),
    TorchFault("The residual overflows f16", "odd", ["layers.0.resid_post"], "overflows f16",
               output_of(0, "", lambda rows: rows.half().float()),
               amplified={"0.mlp.down_proj": 2e4}),
    TorchFault("GELU for SiLU", "SmolLM2", ["layers.7.ffn_act"], "GELU in its tanh form",
               attribute_of(7, "mlp", "act_fn", GELU)),
    TorchFault("Gate and up swapped", "biased", ["layers.1.ffn_act"], "swapped", swap_gate_and_up),
    TorchFault("Embedding used for an untied output", "biased", ["logits"], "embedding is used",
               tie_output),
    TorchFault("Q5_0 high bit off by one", "mixed", ["layers.1.q"], "one place off",
               parameter_of(1, "self_attn.q_proj.weight", shifted_high_bits)),
    TorchFault("A square matrix transposed", "built-in", ["layers.0.attn_out"], "transposed",
               parameter_of(0, "self_attn.o_proj.weight", lambda matrix: matrix.T)),
    TorchFault("The residual not added", "odd", ["layers.0.resid_post"], "stream is not added",
               drop_residual),
    TorchFault("One layer's output 2% too large", "SmolLM2", ["layers.11.ffn_out"],
               "scale of 1.02$", SCALE_2_PERCENT),
    TorchFault("A constant offset", "SmolLM2", ["layers.25.ffn_up"], "offset of 0.01 ",
               output_of(25, "mlp.up_proj", lambda rows: rows + 0.01)),
    TorchFault("Channels rolled by one", "SmolLM2", ["layers.3.v"], "permuted",
               output_of(3, "self_attn.v_proj", lambda rows: rows.roll(1, -1))),
    TorchFault("Noise in one head", "SmolLM2", ["layers.9.q"], None,
               output_of(9, "self_attn.q_proj",
                         with_channels(slice(128, 192), lambda x: x + torch.randn_like(x) / 50))),
    TorchFault("A NaN from nowhere", "built-in", ["layers.0.ffn_up"], None,
               output_of(0, "mlp.up_proj", with_channels(slice(7, 8), lambda _: torch.nan))),
    TorchFault("Two faults at once", "biased", ["layers.0.ffn_act", "layers.1.v"], "GELU",
               together(attribute_of(0, "mlp", "act_fn", GELU), DROP_BIAS)),
    TorchFault("A fault between recorded hooks", "SmolLM2", ["layers.11.resid_post"], None,
               SCALE_2_PERCENT, recorded="*.resid_post"),
    TorchFault("A 3% scale in a bf16 engine", "SmolLM2", ["layers.6.attn_out"], "scale of 1.0[23]",
               output_of(6, "self_attn.o_proj", lambda rows: rows * 1.03), precision="bf16"),
    TorchFault("The beginning token twice", "built-in", ["tokens"], "beginning token",
               retokenize=lambda tokens: [tokens[0], *tokens]),
    TorchFault("Another pre-tokenizer", "SmolLM2", ["tokens"], "pre-tokenizer",
               retokenize=lambda tokens: [*tokens[:6], 216, *tokens[6:]]),
]
# fmt: on
