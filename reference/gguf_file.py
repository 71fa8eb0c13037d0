"""Reads a GGUF file's metadata and tensors through the gguf package."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from families import FAMILIES, Family, model_type_of
from problems import InputError, reading

OLLAMAS_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "norm_top_k_prob": "expert_weights_norm",
}
EPSILON = "attention.layer_norm_rms_epsilon"


def dequantize(data: NDArray[Any], kind: gguf.GGMLQuantizationType) -> NDArray[np.float32]:
    if kind == gguf.GGMLQuantizationType.I32:
        return np.array(data, dtype=np.float32)
    if kind != gguf.GGMLQuantizationType.Q8_K:
        return np.array(gguf.quants.dequantize(data, kind), dtype=np.float32)
    # The package has no decoder for this one.
    block = np.dtype([("scale", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)])
    blocks = np.ascontiguousarray(data).view(block)
    values: NDArray[np.float32] = blocks["scale"][..., None] * blocks["codes"]
    return values.reshape(*data.shape[:-1], -1)


def restate_ollamas_keys(family: str, keys: dict[str, Any]) -> None:
    """Ollama names some keys its own way, and its engine supplies what its Gemma 3 files lack."""
    has_own_bases = "rope.global.freq_base" in keys or "rope.local.freq_base" in keys
    for theirs, usual in OLLAMAS_KEYS.items():
        if theirs in keys:
            keys.setdefault(usual, keys.pop(theirs))
    if family != "gemma3" or (EPSILON in keys and not has_own_bases):
        return
    keys.setdefault(EPSILON, 1e-6)
    keys.setdefault("rope.freq_base", 1e6)
    if keys.get("block_count") == 26:
        keys.pop("final_logit_softcapping", None)
    elif keys.get("block_count") in (34, 48, 62) and "rope.scaling.type" not in keys:
        keys.setdefault("rope.scaling.factor", 8.0)


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "a GGUF file"):
            self.reader = gguf.GGUFReader(path)
        self.tensors = list(self.reader.tensors)
        self.family: str = self.get("general.architecture")
        self.layout = FAMILIES.get(model_type_of(self.family), Family(self.family))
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
        self.drop_further_token_blocks()

    def drop_further_token_blocks(self) -> None:
        """The last blocks may predict a second token. The count is also in files without them."""
        extra, blocks = (self.keys.get(it) for it in ["nextn_predict_layers", "block_count"])
        if not extra or not any(".nextn." in it.name for it in self.tensors):
            return
        if not (isinstance(extra, int) and isinstance(blocks, int) and 0 < extra < blocks):
            raise InputError(
                f"{self.path}: found nextn_predict_layers {extra} in {blocks} blocks; give the "
                "file of the main model"
            )
        self.keys["block_count"] = blocks - extra
        dropped = tuple(f"blk.{block}." for block in range(blocks - extra, blocks))
        self.tensors = [it for it in self.tensors if not it.name.startswith(dropped)]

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

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        """A setting that may be one value, or a list with one for each block."""
        layers, found = self.setting("block_count"), self.setting(key, default)
        if not isinstance(found, list):
            return [found] * layers
        if len(found) < layers:
            raise InputError(f"{self.path}: found {len(found)} values in {key}, expected {layers}")
        return found[:layers]

    def columns(self, name: str) -> int:
        """Of this matrix in the first layer that has it, or 0."""
        return next((int(it.shape[0]) for it in self.tensors if it.name.endswith(f".{name}")), 0)

    def require(self, condition: object, what: str) -> None:
        if not condition:
            raise InputError(f"{self.path}: transformers runs {self.family} only with {what}")

    def vocab_size(self) -> int:
        for tensor in self.tensors:
            if tensor.name == "token_embd.weight" and len(tensor.shape) > 1:
                return int(tensor.shape[1])
        raise InputError(f"{self.path}: token_embd.weight is missing; this is not a model")

    def vector(self, name: str) -> list[float] | None:
        """None if it is missing, or empty as Ollama writes it."""
        found = (it for it in self.tensors if it.name == name and it.n_elements)
        return next((list(map(float, dequantize(it.data, it.tensor_type))) for it in found), None)

    def heads(self) -> tuple[int, int]:
        """Of the queries, and of the keys and values. Jamba lists 0 for layers without any."""
        heads = int(np.max(self.setting("attention.head_count")))
        return heads, int(np.max(self.setting("attention.head_count_kv", heads)))
