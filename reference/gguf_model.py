"""Restates a GGUF file's model as transformers would have it."""

import re
from collections.abc import Iterator
from typing import Any

import torch

import gguf_deepseek
import gguf_gemma4
import gguf_mamba
import gguf_qwen
from gguf_file import GgufFile, dequantize
from gguf_settings import settings_of
from gguf_tokenizer import encoder
from problems import InputError, reading

MIXTRAL_EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}
# Image and audio encoders, and RoPE's divisors, which are settings.
NOT_WEIGHTS = ("v.", "mm.", "a.", "rope_f")
TENSOR_NAME = re.compile(
    r"(?:blk\.(\d+)\.)?((?:shortconv\.|indexer\.)?\w+)(?:\.(\d+))?(\.weight|\.bias|\.scale)?"
)
# Each changes a layer's tensors, by their names within it, to the forms that transformers has.
OWN_TENSORS = {
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen3next"], gguf_qwen.restate),
    "gemma4": gguf_gemma4.restate,
    **dict.fromkeys(["granitemoe", "granitehybrid"], gguf_mamba.restate_granite),
    "deepseek2": gguf_deepseek.restate_second,
    "deepseek4": gguf_deepseek.restate_fourth,
}
# Their norms' weights are one less in transformers.
CENTRED_NORMS = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")


def separate_halves(rows: torch.Tensor, heads: int) -> torch.Tensor:
    """In a Llama's GGUF file, the rows of the two halves of each head alternate."""
    return torch.unflatten(rows, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


class GgufModel(GgufFile):
    def settings(self) -> dict[str, Any]:
        with reading(self.path, "the settings"):
            return settings_of(self)

    def state(self) -> dict[str, torch.Tensor]:
        layout = self.layout
        state: dict[str, torch.Tensor] = {}
        for name, values in self.weights().items():
            parts = TENSOR_NAME.fullmatch(name)
            layer, module, expert, part = parts.groups("") if parts else [""] * 4
            prefix = f"{layout.body}.{layout.layers}.{layer}." if layer else f"{layout.body}."
            if module == "output":
                state[f"lm_head{part}"] = values
            elif part and (exact := layout.modules.get(module + part)):
                state[prefix + exact] = values
            elif expert or module.endswith("_exps"):
                state |= {prefix + key: it for key, it in self.experts(module, expert, values)}
            elif path := layout.path(module):
                state[prefix + path + part] = self.restated(module + part, values)
            else:
                raise InputError(f"{self.path}: tensor {name} is not implemented")
        return state

    def weights(self) -> dict[str, torch.Tensor]:
        """Q, K and V are in one matrix if transformers has them so, and else apart."""
        weights = {}
        for tensor in self.tensors:
            if not tensor.name.startswith(NOT_WEIGHTS):
                with reading(self.path, f"tensor {tensor.name}"):
                    values = dequantize(tensor.data, tensor.tensor_type)
                weights[tensor.name] = torch.from_numpy(values)
        for layer in sorted({name.split(".")[1] for name in weights if name.startswith("blk.")}):
            prefix = f"blk.{layer}."
            names = [name for name in weights if name.startswith(prefix)]
            own = {name.removeprefix(prefix): weights.pop(name) for name in names}
            with reading(self.path, f"the tensors of block {layer}"):
                self.join_gates(own)
                if self.family in OWN_TENSORS:
                    OWN_TENSORS[self.family](self, own)
            weights |= {prefix + name: it for name, it in own.items()}
        # There the name is that of the delta net's matrix.
        if self.layout.recurrence == "delta_net":
            return weights
        is_fused = "attn_qkv" in self.layout.modules
        for name in list(weights):
            with reading(self.path, f"tensor {name}"):
                if is_fused and ".attn_q." in name:
                    parts = [weights.pop(name.replace("attn_q", f"attn_{it}")) for it in "qkv"]
                    weights[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)
                elif not is_fused and ".attn_qkv." in name:
                    names = [name.replace("attn_qkv", f"attn_{it}") for it in "qkv"]
                    weights |= zip(names, self.split_qkv(weights.pop(name)), strict=True)
        return weights

    def join_gates(self, layer: dict[str, torch.Tensor]) -> None:
        """Where transformers has one matrix for gate and up."""
        modules = self.layout.modules
        if "ffn_gate_up_exps.weight" in modules and "ffn_gate_exps.weight" in layer:
            parts = [layer.pop(f"ffn_{it}_exps.weight") for it in ["gate", "up"]]
            layer["ffn_gate_up_exps.weight"] = torch.cat(parts, 1)
        for suffix in ["", "_shexp"]:
            is_fused = f"ffn_up{suffix}" in modules and f"ffn_gate{suffix}" not in modules
            for part in ["weight", "bias"]:
                if is_fused and f"ffn_gate{suffix}.{part}" in layer:
                    parts = [
                        layer.pop(f"ffn_{it}{suffix}.{part}") for it in self.layout.fused_parts
                    ]
                    layer[f"ffn_up{suffix}.{part}"] = torch.cat(parts)

    def split_qkv(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        heads, kv_heads = self.heads()
        head_dim = len(rows) // (heads + 2 * kv_heads)
        return rows.tensor_split([heads * head_dim, (heads + kv_heads) * head_dim])

    def restated(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if name.startswith(("attn_q.", "attn_k.")) and self.layout.permutes_qk:
            heads, kv_heads = self.heads()
            return separate_halves(values, heads if name.startswith("attn_q") else kv_heads)
        if name in ("ssm_a", "ssm_d", "ssm_norm.weight") and self.layout.recurrence != "mamba":
            values = values.flatten()
        elif name.endswith("norm.weight") and self.family in CENTRED_NORMS:
            return values - 1
        if name.startswith("attn_qkv.") and self.layout.fuses_by_head:
            by_kind = torch.unflatten(values, 0, (3, self.heads()[0], -1))
            return by_kind.transpose(0, 1).flatten(0, 2)
        if name.startswith(("attn_", "ffn_")) and self.layout.is_transposed:
            return values.t().contiguous()
        if name == "ssm_a":
            return (-values).log()
        if name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
            return values.reshape(-1, 1, values.shape[-1])
        return values.reshape(1, -1) if name == "ffn_gate_inp_shexp.weight" else values

    def experts(
        self, module: str, expert: str, values: torch.Tensor
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Older files have a tensor for each expert, and some stack gate and up."""
        kinds = module.removeprefix("ffn_").removesuffix("_exps").split("_")
        for number, matrix in [(expert, values)] if expert else enumerate(values):
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                name = MIXTRAL_EXPERTS[kind] if self.family == "llama" else f"{kind}_proj"
                yield f"{self.layout.parent_path('ffn_down')}.experts.{number}.{name}.weight", part

    def encode(self, text: str) -> list[int]:
        with reading(self.path, "the tokenizer"):
            return encoder(self.path, self.get)(text)
