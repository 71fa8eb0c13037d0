"""The tensors in published checkpoints that running text does not need, for the fixtures."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor


def unused_tensors(config_json: dict[str, Any], used: dict[str, Tensor]) -> dict[str, Tensor]:
    text = config_json.get("text_config", config_json)
    found = tower(config_json) if "text_config" in config_json else {}
    if text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers"):
        found |= further_token_layer(text, used)
    layers = text.get("num_hidden_layers", 0)
    for layer in range(layers - text.get("num_kv_shared_layers", 0), layers):
        like = text["layer_types"].index(text["layer_types"][layer])
        for part in ["k_proj", "v_proj", "k_norm"]:
            name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
            found[name.format(layer)] = used[name.format(like)]
    dtype = next(it.dtype for it in used.values() if it.is_floating_point())
    return {name: torch.randn(it.shape).to(dtype) for name, it in found.items()}


def tower(config_json: dict[str, Any]) -> dict[str, Tensor]:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(config_json))
    with torch.device("meta"):
        whole = transformers.AutoModel.from_config(config)
    prefix = "" if config.model_type == "mistral3" else "model."
    state = whole.state_dict()
    return {prefix + name: it for name, it in state.items() if "language_model." not in name}


def further_token_layer(text: dict[str, Any], used: dict[str, Tensor]) -> dict[str, Tensor]:
    """The layer that predicts a second token, in the shape of one of the model's own."""
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    vector, joining = torch.empty(width), torch.empty(width, 2 * width)

    def copied(old: str, new: str) -> dict[str, Tensor]:
        return {
            new + name.removeprefix(old): it for name, it in used.items() if name.startswith(old)
        }

    if text["model_type"] == "deepseek_v4":
        return {f"mtp.0.{name}.weight": vector for name in ["enorm", "hnorm", "norm"]}
    if text["model_type"] == "deepseek_v3":
        stem = f"model.layers.{layers}."
        own = {"enorm": vector, "hnorm": vector, "eh_proj": joining, "shared_head.norm": vector}
        layer = copied(f"model.layers.{layers - 1}.", stem)
    else:
        stem, like = "mtp.", text["layer_types"].index("full_attention")
        own = dict.fromkeys(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], vector)
        own["fc"] = joining
        layer = copied(f"model.language_model.layers.{like}.", "mtp.layers.0.")
    return layer | {f"{stem}{name}.weight": it for name, it in own.items()}
