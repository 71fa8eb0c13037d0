"""Writes a transformers model as GGUF with the gguf package, independently of tokscope."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Tokenizer

Type = gguf.GGMLQuantizationType


def add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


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
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_per_part)
    add_settings(writer, config)
    if tokenizer is None:
        writer.add_tokenizer_model("none")
    else:
        add_tokenizer(writer, tokenizer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for original, parameter in model.named_parameters():
        name = str(names.get_name(original, try_suffixes=(".weight", ".bias")))
        values = parameter.detach().float()
        if "attn_q." in name or "attn_k." in name:
            halves = values.unflatten(0, (-1, 2, config.head_dim // 2))
            values = halves.transpose(1, 2).flatten(0, 2)
        kind = matrix_type(name) if values.ndim == 2 else Type.F32
        writer.add_tensor(name, gguf.quants.quantize(values.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
