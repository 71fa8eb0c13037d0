"""Writes a transformers model as GGUF with the gguf package, independently of tokscope."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from tokenizers import Tokenizer
from torch import Tensor

Type = gguf.GGMLQuantizationType


@dataclass
class Conversion:
    """What llama.cpp's converter does for one architecture. Like it, this drops other settings."""

    architecture: gguf.MODEL_ARCH
    add_settings: Callable[[gguf.GGUFWriter, Any], None]
    # Gets a tensor's GGUF name, its values and the configuration.
    rearrange: Callable[[str, Tensor, Any], Tensor]


def head_dim_of(config: Any) -> int:
    return int(getattr(config, "head_dim", config.hidden_size // config.num_attention_heads))


def add_llama_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    if hasattr(config, "head_dim"):
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(head_dim_of(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def permute_qk(name: str, values: Tensor, config: Any) -> Tensor:
    if "attn_q." not in name and "attn_k." not in name:
        return values
    halves = torch.unflatten(values, 0, (-1, 2, head_dim_of(config) // 2))
    return halves.transpose(1, 2).flatten(0, 2)


def add_gpt2_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)


def transpose_conv1d(name: str, values: Tensor, _: Any) -> Tensor:
    return values.t().contiguous() if name.startswith("blk.") else values


def add_gpt_neox_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    share = config.rope_parameters["partial_rotary_factor"]
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_rope_dimension_count(int(share * (config.hidden_size // config.num_attention_heads)))
    writer.add_head_count(config.num_attention_heads)
    writer.add_parallel_residual(config.use_parallel_residual)
    writer.add_layer_norm_eps(config.layer_norm_eps)


def regroup_qkv(name: str, values: Tensor, config: Any) -> Tensor:
    """From Q, K and V for each head in turn, to all of Q, then K, then V."""
    if "attn_qkv." not in name:
        return values
    heads = [head.chunk(3) for head in values.chunk(config.num_attention_heads)]
    return torch.cat([head[kind] for kind in range(3) for head in heads])


# By the `model_type` in config.json.
CONVERSIONS = {
    "llama": Conversion(gguf.MODEL_ARCH.LLAMA, add_llama_settings, permute_qk),
    "gpt2": Conversion(gguf.MODEL_ARCH.GPT2, add_gpt2_settings, transpose_conv1d),
    "gpt_neox": Conversion(gguf.MODEL_ARCH.GPTNEOX, add_gpt_neox_settings, regroup_qkv),
    "smollm3": Conversion(gguf.MODEL_ARCH.SMOLLM3, add_llama_settings, permute_qk),
}


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, config: Any) -> None:
    """For a byte-level tokenizer that splits digits, and whose only special token is the end."""
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [gguf.TokenType.NORMAL] * len(tokens)
    types[config.eos_token_id] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)


def export(
    model: Any,
    tokenizer: Tokenizer | None,
    path: Path,
    matrix_type: Callable[[str], Type],
    tensors_per_part: int = 0,
) -> None:
    config = model.config
    conversion = CONVERSIONS[config.model_type]
    architecture = gguf.MODEL_ARCH_NAMES[conversion.architecture]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    # llama.cpp needs this key where there is no tokenizer to count.
    writer.add_vocab_size(config.vocab_size)
    conversion.add_settings(writer, config)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        add_tokenizer(writer, tokenizer, config)
    names = gguf.get_tensor_name_map(conversion.architecture, config.num_hidden_layers)
    for original, parameter in model.named_parameters():
        name = str(names.get_name(original, try_suffixes=(".weight", ".bias")))
        values = conversion.rearrange(name, parameter.detach().float(), config)
        is_matrix = values.ndim == 2 and name != "position_embd.weight"
        kind = matrix_type(name) if is_matrix else Type.F32
        writer.add_tensor(name, gguf.quants.quantize(values.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
