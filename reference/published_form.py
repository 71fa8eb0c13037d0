"""Makes a random model for a config.json, and saves it in the form that its makers publish."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from families import family_of
from text_model import OWN_NAMES, WRAPPERS, config_of, text_settings

# The mean and the spread of tensors, by the ends of their names. Slow decays and short time steps
# give a scan a long memory.
SPREADS = {
    ("A_log",): (-1.0, 0.7),
    ("dt_bias",): (-2.0, 0.5),
    ("e_score_correction_bias", "expert_bias"): (0.0, 0.1),
    ("layer_scalar",): (0.8, 0.1),
    (".D", "scale", "B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o"): (1.0, 0.3),
    ("sinks", "position_bias", "base"): (0.0, 1.0),
}
# These multiply by one more than a norm's weight, except in the delta net.
CENTRED_NORMS = ("qwen35", "qwen35moe", "qwen3next")
# From transformers' names to DeepSeek V4's, in this order.
DEEPSEEK_4_NAMES = {
    r"compressor\.indexer\.scorer\.": "indexer.",
    r"compressor\.indexer\.q_b_proj": "indexer.wq_b",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "kv_proj": "wkv",
    r"\b([qo])_([ab])_proj": r"w\1_\2",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    "self_attn": "attn",
    r"\.mlp\.": ".ffn.",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "e_score_correction_bias": "bias",
    r"\bgate_proj": "w1",
    r"\bdown_proj": "w2",
    r"\bup_proj": "w3",
}


def random_text_model(config_json: dict[str, Any]) -> Any:
    """Attention is sharp, and no norm, bias or buffer is neutral."""
    loader: Any = transformers.AutoModelForCausalLM
    config = config_of(text_settings(config_json))
    model = loader.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            shuffled = torch.rand(len(tensor), config.n_routed_experts).argsort()
            tensor.copy_(shuffled[:, : tensor.shape[1]])
        else:
            tensor.normal_(*spread_of(name, tensor, family_of(model).name))
    return model.eval()


def spread_of(name: str, tensor: Tensor, family: str) -> tuple[float, float]:
    for endings, spread in SPREADS.items():
        if name.endswith(endings):
            return spread
    if tensor.ndim > 1:
        return 0.0, 1.5 * max(tensor.shape[-1], 1) ** -0.5
    is_centred = family in CENTRED_NORMS and "linear_attn" not in name
    is_factor = "norm" in name and name.endswith("weight") and not is_centred
    # Gemma 4 leaves it to these to scale the scores.
    if family == "gemma4" and name.endswith(("q_norm.weight", "k_norm.weight")):
        return 1.5 * len(tensor) ** -0.25, 0.1
    return float(is_factor), 0.3


def published_tensors(model: Any, config_json: dict[str, Any]) -> dict[str, Tensor]:
    family = family_of(model)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(
            folder, save_original_format=family.name not in ("qwen35moe", "deepseek4")
        )
        saved = {
            name: it.clone() for name, it in load_file(Path(folder, "model.safetensors")).items()
        }
    if family.name == "deepseek4":
        return deepseek_4_tensors(saved)
    body, output = ("backbone." if family.name == "nemotron_h" else f"{family.body}."), ""
    if config_json.get("model_type") == "mistral3":
        body, output = "language_model.model.", "language_model."
    elif "text_config" in config_json:
        body = "model.language_model."
    if family.name == "mamba3":
        # Its authors save a tied matrix twice.
        saved["lm_head.weight"] = model.lm_head.weight.detach().clone()
    inner = {WRAPPERS.sub("", name): it for name, it in saved.items()}
    return {(output if "lm_head" in name else body) + name: it for name, it in inner.items()}


def deepseek_4_tensors(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    outer = {usual: own for own, usual in OWN_NAMES.items() if own != "embed_out.weight"}
    tensors = {}
    for name, tensor in saved.items():
        name = outer.get(name := name.removeprefix("model."), name)
        if ".experts." in name:
            stem, _, stack = name.rpartition(".")
            kinds = ["w2"] if stack == "down_proj" else ["w1", "w3"]
            parts = {
                f"{stem}.{number}.{kind}.weight": part.clone()
                for number, matrix in enumerate(tensor)
                for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True)
            }
        else:
            parts = {name: tensor}
        for name, part in parts.items():
            for pattern, replacement in DEEPSEEK_4_NAMES.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = part
    return tensors


def write_checkpoint(config_json: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_json, indent=2, sort_keys=True) + "\n")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # The library makes the file private.
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)
