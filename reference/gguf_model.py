"""Reads a GGUF file through the gguf package, and restates it as transformers would have it."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from gguf_tokenizer import build_tokenizer
from problems import InputError, reading

MODULES = {
    "token_embd": "model.embed_tokens",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "output_norm": "model.norm",
    "output": "lm_head",
}


def dequantize(data: NDArray[Any], kind: gguf.GGMLQuantizationType) -> NDArray[np.float32]:
    if kind != gguf.GGMLQuantizationType.Q8_K:
        return np.array(gguf.quants.dequantize(data, kind), dtype=np.float32)
    # The package has no decoder for this one.
    block = np.dtype([("scale", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)])
    blocks = np.ascontiguousarray(data).view(block)
    values: NDArray[np.float32] = blocks["scale"][..., None] * blocks["codes"]
    return values.reshape(*data.shape[:-1], -1)


def separate_halves(rows: torch.Tensor, heads: int) -> torch.Tensor:
    """In a Llama's GGUF file, the rows of the two halves of each head alternate."""
    return torch.unflatten(rows, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


class GgufModel:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "a GGUF file"):
            self.reader = gguf.GGUFReader(path)
        self.tensors = list(self.reader.tensors)
        self.parts = [path]
        parts = self.get("split.count", 1)
        for part in range(2, parts + 1):
            name = path.name.replace("-00001-of-", f"-{part:05}-of-")
            if name == path.name:
                raise InputError(f"{path}: this is one of {parts} parts; name the first")
            self.parts.append(path.with_name(name))
            with reading(self.parts[-1], "a GGUF file"):
                self.tensors += gguf.GGUFReader(self.parts[-1]).tensors

    def weight_files(self) -> list[Path]:
        return self.parts

    def get(self, key: str, default: Any = None) -> Any:
        field = self.reader.get_field(key)
        return default if field is None else field.contents()

    def setting(self, key: str, default: Any = None) -> Any:
        value = self.get(f"{self.get('general.architecture')}.{key}", default)
        if value is None:
            raise InputError(f"{self.path}: the metadata has no {key}; convert the model again")
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def settings(self) -> dict[str, Any]:
        """What config.json would hold."""
        shapes = {tensor.name: tensor.shape for tensor in self.tensors}
        if "token_embd.weight" not in shapes:
            raise InputError(f"{self.path}: token_embd.weight is missing; this is not a model")
        hidden, heads = self.setting("embedding_length"), self.setting("attention.head_count")
        head_dim = self.setting("attention.key_length", hidden // heads)
        for key, neutral in [
            ("rope.dimension_count", [head_dim]),
            ("rope.scaling.type", ["none", "linear"]),
            ("rope.scaling.factor", [0, 1]),
            ("rope.scale_linear", [0, 1]),
            ("attention.sliding_window", [0]),
        ]:
            if (found := self.setting(key, neutral[0])) not in neutral:
                raise InputError(f"{self.path}: {key} is {found}, which is not implemented")
        return {
            "model_type": self.get("general.architecture"),
            "vocab_size": int(shapes["token_embd.weight"][1]),
            "hidden_size": hidden,
            "intermediate_size": self.setting("feed_forward_length"),
            "num_hidden_layers": self.setting("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": self.setting("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": self.setting("context_length"),
            "rms_norm_eps": self.setting("attention.layer_norm_rms_epsilon"),
            "rope_theta": self.setting("rope.freq_base", 10_000.0),
            "tie_word_embeddings": "output.weight" not in shapes,
            "attention_bias": "blk.0.attn_q.bias" in shapes,
            "mlp_bias": "blk.0.ffn_up.bias" in shapes,
        }

    def state(self) -> dict[str, torch.Tensor]:
        heads = self.setting("attention.head_count")
        reordered = {"attn_q": heads, "attn_k": self.setting("attention.head_count_kv", heads)}
        state = {}
        for tensor in self.tensors:
            *layer, module, part = tensor.name.split(".")
            if module not in MODULES:
                raise InputError(f"{self.path}: tensor {tensor.name} is not implemented")
            with reading(self.path, f"tensor {tensor.name}"):
                values = torch.from_numpy(dequantize(tensor.data, tensor.tensor_type))
            if module in reordered:
                values = separate_halves(values, reordered[module])
            prefix = f"model.layers.{layer[1]}." if layer else ""
            state[f"{prefix}{MODULES[module]}.{part}"] = values
        return state

    def tokenizer(self) -> Tokenizer:
        with reading(self.path, "the tokenizer"):
            return build_tokenizer(self.path, self.get)
