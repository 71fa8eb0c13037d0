"""Writes fixtures/scaled: a tiny model in each published form, and what it decodes to elsewhere.

With -m, it writes one of these forms of any checkpoint instead, and the same results beside it.
"""

import argparse
import json
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from loading import open_model
from outside_quantizers import Quantizer, awq, compressed, deepseek_v4, every_code, fp8, gptq

FOLDER = Path(__file__).parents[1] / "fixtures/scaled"
TOKENS = [3, 1, 4, 1, 5]
SIZES: dict[str, Any] = {
    "vocab_size": 16,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": None,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
FORMS = {
    "fp8-blocks": ("llama", fp8((48, 64))),
    "fp8-static": ("llama", fp8(None)),
    "fp8-stacked": ("qwen3_moe", fp8((24, 32), "ue8m0")),
    "fp8-fp4": ("llama", deepseek_v4((32, 32))),
    "fbgemm": ("llama", every_code(torch.float8_e4m3fn, {"quant_method": "fbgemm_fp8"})),
    "modelopt-e5m2": ("llama", every_code(torch.float8_e5m2, {"quant_algo": "FP8"})),
    "gptq-2": ("llama", gptq(2, 32, sym=False)),
    "gptq-3": ("gpt_neox", gptq(3, 32, sym=False)),
    "gptq-4": ("llama", gptq(4, 64, sym=True)),
    "gptq-4-act-order": ("phi3", gptq(4, 32, sym=False, desc_act=True)),
    "gptq-4-v2": ("llama", gptq(4, -1, sym=False, v2=True)),
    "gptq-8": ("llama", gptq(8, 32, sym=False)),
    "awq": ("phi3", awq(32)),
    "packed-4": ("llama", compressed("pack-quantized", num_bits=4, group_size=32)),
    "packed-4-zeros": (
        "llama",
        compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    ),
    "compressed-int8": ("llama", compressed("int-quantized", num_bits=8, strategy="channel")),
    "compressed-fp8": ("llama", compressed("float-quantized", type="float", strategy="tensor")),
}
GGUF_TYPES = {
    "attn_q": ("IQ2_XXS", 4e-4),
    "attn_k": ("IQ2_XS", 4e-4),
    "attn_v": ("IQ2_S", 4e-4),
    "attn_output": ("IQ3_XXS", 2e-4),
    "ffn_gate": ("IQ3_S", 2e-4),
    "ffn_up": ("MXFP4", 0.0),
    "ffn_down": ("Q4_0", 1e-2),
}


def results(model: Any, matrices: Iterable[Any]) -> dict[str, Any]:
    """The sum of the rows' CRC-32s, which does not depend on how matrices are fused."""
    rows = (row for matrix in matrices for row in matrix.reshape(-1, matrix.shape[-1]))
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS])).logits[0, -1, : SIZES["vocab_size"]]
    return {
        "row_crcs": sum(zlib.crc32(np.ascontiguousarray(row, "<f4").tobytes()) for row in rows),
        "logits": [round(it, 6) for it in logits.tolist()],
    }


def write_checkpoint(model: Any, quantizer: Quantizer, folder: Path) -> dict[str, Any]:
    state, matrices = {}, []
    for name, parameter in model.named_parameters():
        if ".layers." not in name or parameter.ndim < 2 or name.endswith("mlp.gate.weight"):
            state[name] = parameter.data.bfloat16()
            parameter.data = state[name].float()
            continue
        parts, parameter.data = quantizer.pack(parameter.data)
        matrices.append(parameter.data.numpy())
        for part, tensor in parts.items():
            # Stacked experts' names do not end in `.weight`.
            stem, end = (name[:-6], part) if name.endswith(".weight") else (name, part[6:])
            state[stem + end] = tensor.contiguous()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(state, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"quantization_config": quantizer.settings}
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    return results(model, matrices)


def write_gguf(path: Path) -> dict[str, Any]:
    """Random blocks, enough to use every entry of the codebooks."""
    width, random = 256, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in ["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    matrices = []
    layer = {f"blk.0.{name}": form for name, form in GGUF_TYPES.items()}
    for name, (type_name, scale) in ({"token_embd": ("IQ2_S", 4e-4)} | layer).items():
        kind = gguf.GGMLQuantizationType[type_name]
        rows = SIZES["vocab_size"] if name == "token_embd" else width
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(256, size=(rows * width // length, size), dtype=np.uint8)
        if type_name == "MXFP4":
            blocks[:, 0] = random.integers(119, 123, len(blocks))
            blocks[:3, 0] = [0, 1, 2]
        else:
            blocks[:, :2] = (scale * random.random((len(blocks), 1))).astype("<f2").view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)
        matrices.append(gguf.quants.dequantize(blocks.reshape(rows, -1), kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return results(open_model(str(path)).load(), matrices)


def write_fixtures() -> None:
    expected = {}
    for form, (kind, quantizer) in FORMS.items():
        torch.manual_seed(0)
        own = {} if kind == "gpt_neox" else {"num_key_value_heads": 1}
        config = transformers.AutoConfig.for_model(
            kind, **SIZES | own | (EXPERTS if kind == "qwen3_moe" else {})
        )
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        expected[form] = write_checkpoint(model, quantizer, FOLDER / form)
    expected["mixed.gguf"] = write_gguf(FOLDER / "mixed.gguf")
    lines = [f"{json.dumps(form)}: {json.dumps(found)}" for form, found in expected.items()]
    (FOLDER / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_forms(source: Path, forms: list[str], output: Path) -> None:
    for form in forms:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        found = write_checkpoint(model, FORMS[form][1], output / form)
        (output / form / "expected.json").write_text(json.dumps(found))
        for file in source.glob("token*.json"):
            shutil.copy(file, output / form)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, help="a folder with an unquantized model")
    parser.add_argument("-o", "--output", type=Path, default=Path("target/scaled"))
    parser.add_argument("--forms", nargs="+", choices=list(FORMS), default=["gptq-4"])
    arguments = parser.parse_args()
    if arguments.model:
        write_forms(arguments.model, arguments.forms, arguments.output)
    else:
        write_fixtures()
