"""Writes a checkpoint as llama.cpp's converter would, for the families that gguf_export lacks.

It starts from the published tensors, and leaves their new names to the gguf package.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file
from torch import Tensor

from converter_keys import keys_of
from converter_tensors import tensors_of
from families import architecture_of
from text_model import config_of, text_settings

Type = gguf.GGMLQuantizationType
KEPT_IN_F32 = (
    "_norm.weight",
    "ffn_gate_inp.weight",
    "ffn_gate_inp_shexp.weight",
    "ssm_conv1d.weight",
    "shortconv.conv.weight",
)


def convert(folder: Path, path: Path, matrix_type: Type, is_old: bool = False) -> None:
    """`is_old` asks for DeepSeek's form from before the latent was attended to as it is."""
    config = config_of(text_settings(json.loads((folder / "config.json").read_text())))
    tensors = tensors_of(load_file(folder / "model.safetensors"), config, is_old)
    write(path, architecture_of(config), keys_of(config, is_old), tensors, matrix_type)


def write(
    path: Path, architecture: str, keys: dict[str, Any], tensors: dict[str, Tensor], kind: Type
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(f"{architecture}.{key}", value)
        elif value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("none")
    for name, values in tensors.items():
        if not values.is_floating_point():
            writer.add_tensor(name, values.to(torch.int32).numpy())
            continue
        is_matrix = values.ndim > 1 and name.endswith(".weight")
        stored = kind if is_matrix and not name.endswith(KEPT_IN_F32) else Type.F32
        data = gguf.quants.quantize(values.float().contiguous().numpy(), stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
