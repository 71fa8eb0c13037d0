"""Writes the trace format, version 1."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from families import FAMILIES, architecture_of, family_of
from output_file import atomic_file
from problems import InputError

# Tensors of several dimensions that are added or multiplied channel by channel.
NOT_PRODUCTS = ("A_log", "conv1d.weight", "conv.conv.weight", "_bias", "mimo_x", "mimo_z", "mimo_o")


def check_tokens(tokens: list[int], vocab_size: int) -> None:
    if not tokens:
        raise InputError("the prompt has no tokens; give some text")
    if max(tokens) >= vocab_size:
        raise InputError(f"found token {max(tokens)}, expected ids from 0 to {vocab_size - 1}")


def weights_hash(model: Any) -> str:
    """The sum, and the sum of squares, of the f32 bit patterns in the embedding and the
    matrices of products. A table of positions is left out.

    It depends on the values alone, not on the format, the names or the order of rows. An output
    matrix that repeats the embedding counts once.
    """
    embedding = model.get_input_embeddings().weight
    output = model.get_output_embeddings().weight
    positions = family_of(model).find(model.base_model, "position_embd")
    total = squares = 0
    for name, matrix in model.named_parameters():
        is_copy = matrix is output and output is not embedding and torch.equal(output, embedding)
        is_positions = positions is not None and matrix is positions.weight
        if matrix.ndim < 2 or is_copy or is_positions or name.endswith(NOT_PRODUCTS):
            continue
        for piece in matrix.detach().flatten().split(1 << 16):
            # Adding zero turns -0 into 0.
            bits = (piece.float() + 0.0).numpy().view(np.uint32).astype(np.uint64)
            total += int(bits.sum())
            squares += int(np.dot(bits, bits))
    return f"{total % 2**64:016x}{squares % 2**64:016x}"


def describe_files(paths: list[Path]) -> dict[str, str]:
    """A checksum of the files' bytes, which tells a faulty decoder from another file."""
    checksum = 0
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 22):
                checksum = zlib.crc32(piece, checksum)
    return {"weight_files_crc32": f"{checksum:08x}"}


def attention_settings(config: Any) -> dict[str, Any]:
    """Without those that the model has no use for, or that differ from layer to layer."""
    kind = config.model_type
    if kind in ("mamba", "mamba2") or (kind == "mamba3" and not config.attn_layer_idx):
        return {}
    if kind == "mamba3":
        own = config.attention_settings()
        base = own.rotary_emb_base if own.rotary_emb_dim else None
        return {
            "heads": own.num_heads,
            "kv_heads": own.num_heads_kv or own.num_heads,
            "rope_base": base,
        }
    rope = getattr(config, "rope_parameters", None) or {}
    is_unturned = kind == "granitemoehybrid" and config.position_embedding_type != "rope"
    if is_unturned or kind == "nemotron_h":
        rope = {}
    heads = config.num_attention_heads
    # Latent attention has one key head or all of them, by how it is run.
    has_one_count = FAMILIES[kind].name not in ("gemma4", "deepseek2")
    return {
        "heads": heads,
        "kv_heads": getattr(config, "num_key_value_heads", heads) if has_one_count else None,
        "rope_base": rope.get("full_attention", rope.get("compress", rope)).get("rope_theta"),
    }


def settings(config: Any) -> dict[str, Any]:
    """The configuration under tokscope's names."""
    known = {"family": architecture_of(config), "layers": config.num_hidden_layers}
    attention = attention_settings(config)
    known |= {key: attention.get(key) for key in ["heads", "kv_heads"]}
    known["norm_epsilon"] = getattr(config, FAMILIES[config.model_type].epsilon, None)
    known["rope_base"] = attention.get("rope_base")
    return {key: value for key, value in known.items() if value is not None}


def describe_run(name: str, prompt: str | None, precision: str) -> dict[str, str]:
    metadata = {
        "producer": "transformers",
        "producer_version": f"{transformers.__version__} (torch {torch.__version__})",
        "model": name,
        "precision": precision,
    }
    return metadata if prompt is None else metadata | {"prompt": prompt}


def describe_family(model: Any) -> dict[str, str]:
    return {"config": json.dumps(settings(model.config)), "weights_hash": weights_hash(model)}


def describe(model: Any, name: str, prompt: str | None, precision: str) -> dict[str, str]:
    return describe_run(name, prompt, precision) | describe_family(model)


def write_trace(
    path: Path,
    tokens: list[int],
    positions: list[int] | None,
    hooks: dict[str, torch.Tensor],
    metadata: dict[str, str],
) -> None:
    tensors = hooks | {"tokens": torch.tensor(tokens, dtype=torch.int64)}
    if positions is not None:
        tensors["positions"] = torch.tensor(positions, dtype=torch.int64)
    with atomic_file(path) as partial:
        # The library would make the file private, whatever the umask.
        partial.touch()
        mode = partial.stat().st_mode
        save_file(tensors, partial, metadata | {"format": "tokscope-trace", "version": "1"})
        partial.chmod(mode)
