"""Reads a GGUF file through the gguf package, and restates it as transformers would have it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from gguf_settings import restate_ollamas_keys, settings_of
from gguf_tokenizer import encoder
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
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_x": "mamba.x_proj",
    "ssm_dt": "mamba.dt_proj",
    "ssm_dt_norm": "mamba.dt_layernorm",
    "ssm_b_norm": "mamba.b_layernorm",
    "ssm_c_norm": "mamba.c_layernorm",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_out": "mamba.out_proj",
}
MODULES_BY_FAMILY = {
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma2": {"ffn_norm": "pre_feedforward_layernorm"},
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm"},
    "mamba": {
        "token_embd": "backbone.embeddings",
        "attn_norm": "norm",
        "output_norm": "backbone.norm_f",
    },
    "jamba": {
        "ffn_norm": "pre_ff_layernorm",
        "ffn_gate_inp": "mlp.router",
        "output_norm": "model.final_layernorm",
    },
}
# The layers' prefix, and a block's two names.
BLOCKS = {"mamba": ("backbone", "mamba.", "mixer."), "jamba": ("model", "mlp.", "feed_forward.")}
MIXTRAL_EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}
# Image and audio encoders, and RoPE's divisors, which are settings.
NOT_WEIGHTS = ("v.", "mm.", "a.", "rope_f")
TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(?:\.(\d+))?(\.weight|\.bias)?")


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
        self.family: str = self.get("general.architecture")
        if self.get("general.type") == "adapter" or self.get("adapter.type"):
            raise InputError(f"{path}: found a LoRA adapter; merge it with llama-export-lora")
        prefix = f"{self.family}."
        self.keys: dict[str, Any] = {
            key.removeprefix(prefix): self.get(key)
            for key in self.reader.fields
            if key.startswith(prefix)
        }
        restate_ollamas_keys(self.family, self.keys)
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
        value = self.keys.get(key, default)
        if value is None:
            raise InputError(f"{self.path}: the metadata has no {key}; convert the model again")
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def vocab_size(self) -> int:
        for tensor in self.tensors:
            if tensor.name == "token_embd.weight" and len(tensor.shape) > 1:
                return int(tensor.shape[1])
        raise InputError(f"{self.path}: token_embd.weight is missing; this is not a model")

    def vector(self, name: str) -> list[float] | None:
        """None if it is missing, or empty as Ollama writes it."""
        found = (it for it in self.tensors if it.name == name and it.n_elements)
        return next((list(map(float, dequantize(it.data, it.tensor_type))) for it in found), None)

    def settings(self) -> dict[str, Any]:
        with reading(self.path, "the settings"):
            return settings_of(self)

    def state(self) -> dict[str, torch.Tensor]:
        body, usual, own = BLOCKS.get(self.family, ("model", "", ""))
        modules = MODULES | MODULES_BY_FAMILY.get(self.family, {})
        state: dict[str, torch.Tensor] = {}
        for name, values in self.weights().items():
            parts = TENSOR_NAME.fullmatch(name)
            layer, module, expert, part = parts.groups("") if parts else [""] * 4
            if expert or module.endswith("_exps"):
                found = dict(self.experts(module, expert, values))
            elif module in modules:
                found = {modules[module] + part: self.restated(module + part, values)}
            else:
                raise InputError(f"{self.path}: tensor {name} is not implemented")
            prefix = f"{body}.layers.{layer}." if layer else ""
            state |= {prefix + key.replace(usual, own): it for key, it in found.items()}
        return state

    def weights(self) -> dict[str, torch.Tensor]:
        """Q, K and V are in one matrix if transformers has them so, and else apart."""
        weights = {}
        for tensor in self.tensors:
            if not tensor.name.startswith(NOT_WEIGHTS):
                with reading(self.path, f"tensor {tensor.name}"):
                    values = dequantize(tensor.data, tensor.tensor_type)
                weights[tensor.name] = torch.from_numpy(values)
        for name in list(weights):
            with reading(self.path, f"tensor {name}"):
                if self.family == "phi3" and ".attn_q." in name:
                    parts = [weights.pop(name.replace("attn_q", f"attn_{it}")) for it in "qkv"]
                    weights[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)
                elif self.family != "phi3" and ".attn_qkv." in name:
                    names = [name.replace("attn_qkv", f"attn_{it}") for it in "qkv"]
                    weights |= zip(names, self.split_qkv(weights.pop(name)), strict=True)
        return weights

    def heads(self) -> tuple[int, int]:
        """Of the queries, and of the keys and values. Jamba lists 0 for layers without any."""
        heads = self.setting("attention.head_count")
        return heads, int(np.max(self.setting("attention.head_count_kv", heads)))

    def split_qkv(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        heads, kv_heads = self.heads()
        head_dim = len(rows) // (heads + 2 * kv_heads)
        return rows.tensor_split([heads * head_dim, (heads + kv_heads) * head_dim])

    def restated(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if name.startswith(("attn_q.", "attn_k.")) and self.family == "llama":
            heads, kv_heads = self.heads()
            return separate_halves(values, heads if name.startswith("attn_q") else kv_heads)
        if name.endswith("norm.weight") and self.family.startswith("gemma"):
            return values - 1
        if name == "ssm_a":
            return (-values).log()
        return values.reshape(-1, 1, values.shape[-1]) if name == "ssm_conv1d.weight" else values

    def experts(
        self, module: str, expert: str, values: torch.Tensor
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Older files have a tensor for each expert, and some stack gate and up."""
        kinds = module.removeprefix("ffn_").removesuffix("_exps").split("_")
        for number, matrix in [(expert, values)] if expert else enumerate(values):
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                name = MIXTRAL_EXPERTS[kind] if self.family == "llama" else f"{kind}_proj"
                yield f"mlp.experts.{number}.{name}.weight", part

    def encode(self, text: str) -> list[int]:
        with reading(self.path, "the tokenizer"):
            return encoder(self.path, self.get)(text)
