"""The ways in which transformers saves a checkpoint, or once did, and the settings it may have."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

State = dict[str, torch.Tensor]
Saver = Callable[[Any, Path], object]
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def plainly(**options: Any) -> Saver:
    return lambda model, folder: model.save_pretrained(folder, **options)


@dataclass
class Form:
    """`settings` build the model. `edits` then change config.json, where None removes a key."""

    family: str
    save: Saver = plainly()
    settings: dict[str, Any] = field(default_factory=dict)
    edits: dict[str, Any] = field(default_factory=dict)
    # What from_pretrained needs to find the weights.
    options: dict[str, Any] = field(default_factory=dict)
    fits_gguf: bool = True

    def write(self, model: Any, folder: Path) -> None:
        self.save(model, folder)
        path = folder / "config.json"
        settings = json.loads(path.read_text()) | self.edits
        removed = [key for key, value in self.edits.items() if value is None]
        path.write_text(json.dumps({key: settings[key] for key in settings if key not in removed}))


def rewritten(change: Callable[[State], State], name: str = "model.safetensors") -> Saver:
    def save(model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        stored = load_file(folder / "model.safetensors")
        state = {key: tensor.clone() for key, tensor in change(stored).items()}
        (folder / "model.safetensors").unlink()
        (torch.save if name.endswith(".bin") else save_file)(state, folder / name)

    return save


def renamed(*pairs: tuple[str, str]) -> Saver:
    def name_of(name: str) -> str:
        return next((name.replace(old, new, 1) for old, new in pairs if old in name), name)

    return rewritten(lambda state: {name_of(name): it for name, it in state.items()})


def in_type(dtype: torch.dtype) -> Saver:
    return lambda model, folder: model.to(dtype).save_pretrained(folder)


def body_alone(model: Any, folder: Path) -> None:
    model.base_model.save_pretrained(folder)


def pickled(model: Any, folder: Path) -> None:
    """As before transformers 4.35: tied tensors are stored under both names, and share memory."""
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def pickled_shards(model: Any, folder: Path) -> None:
    model.config.save_pretrained(folder)
    state, names = model.state_dict(), [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    places = {key: names[index % 2] for index, key in enumerate(state)}
    for name in names:
        torch.save({key: state[key] for key in state if places[key] == name}, folder / name)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def named_beside_a_decoy(model: Any, folder: Path) -> None:
    rewritten(dict, "tuned.safetensors")(model, folder)
    decoy = {name: -it for name, it in load_file(folder / "tuned.safetensors").items()}
    save_file(decoy, folder / "model.safetensors")


def with_rope(family: str, **scaling: Any) -> Form:
    edits = {"rope_parameters": None, "rope_theta": 100.0, "rope_scaling": scaling}
    return Form(family, edits=edits)


def by_layer_type(full: dict[str, Any], sliding: dict[str, Any]) -> Form:
    parameters = {"full_attention": full, "sliding_attention": sliding}
    edits = {"rope_parameters": {key: it | {"rope_theta": 90.0} for key, it in parameters.items()}}
    return Form("gemma3", edits=edits, fits_gguf=sliding["rope_type"] in ("default", "dynamic"))


TIED = {"tie_word_embeddings": True}
BUFFERS = {
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6),
    "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(4, 12),
    "model.rotary_emb.original_inv_freq": torch.ones(6),
    "model.position_ids": torch.arange(4),
    "model.causal_mask": torch.ones(4, 4, dtype=torch.bool),
    "v_head.summary.weight": torch.ones(1, 48),
}
INERT = {"pretraining_tp": 2, "rope_interleaved": False, "time_step_limit": [0.0, float("inf")]}
INERT_TOO = {"loss": float("nan"), "note": 'NaN " Infinity', "per_layer_config": {}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 5, 8, 13]}
CHUNKS = {"chunk_size": 2048, "local_size": 64, "original_max_position_embeddings": 2048}
SHARDED = {"max_shard_size": "20KB"}

FORMS = {
    **{
        f"{family}: shards, as transformers 5 holds them": Form(
            family, plainly(save_original_format=False, **SHARDED)
        )
        for family in ["llama3", "mixtral", "qwen3-moe", "jamba", "mamba", "gemma3-images"]
    },
    **{
        f"{family}: the body alone": Form(family, body_alone, TIED)
        for family in ["qwen2", "gemma2", "mixtral", "mamba", "jamba", "gemma3-images"]
    },
    **{
        f"{family}: .bin": Form(family, pickled)
        for family in ["qwen2", "mamba", "mixtral", "gemma3-images"]
    },
    **{
        str(dtype): Form("gemma3", in_type(dtype))
        for dtype in [torch.float64, torch.float16, torch.bfloat16]
    },
    ".bin shards": Form("llama3", pickled_shards),
    ".bin variant": Form(
        "llama3", rewritten(dict, "pytorch_model.fp16.bin"), options={"variant": "fp16"}
    ),
    "variant": Form("llama3", plainly(variant="fp16"), options={"variant": "fp16"}),
    "variant in shards": Form(
        "llama3", plainly(variant="fp16", **SHARDED), options={"variant": "fp16"}
    ),
    "transformers_weights": Form(
        "llama3", named_beside_a_decoy, edits={"transformers_weights": "tuned.safetensors"}
    ),
    "tied, under the output's name": Form("qwen2", renamed((EMBEDDING, OUTPUT))),
    "tied, under both": Form("qwen2", rewritten(lambda it: it | {OUTPUT: it[EMBEDDING]})),
    "tied, but different": Form("qwen2", rewritten(lambda it: it | {OUTPUT: -it[EMBEDDING]})),
    "tied by the wrapper alone": Form(
        "gemma3-images", settings={"tie_word_embeddings": False}, edits=TIED
    ),
    "a wrapper's own sizes": Form("gemma3-images", edits={"final_logit_softcapping": 1.0}),
    "buffers and a value head": Form("llama3", rewritten(lambda it: it | BUFFERS)),
    "keys without effect": Form("llama3", edits=INERT | INERT_TOO),
    "default sizes": Form(
        "llama3", settings={"num_hidden_layers": 32}, edits={"num_hidden_layers": None}
    ),
    "a window that is off": Form(
        "llama3", edits={"sliding_window": 4, "use_sliding_window": False}
    ),
    "a window that Llama lacks": Form("llama3", edits={"sliding_window": 2048}),
    "Qwen's window in later layers": Form(
        "qwen3",
        edits={"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
        | {"layer_types": None},
    ),
    "Mistral with layer types": Form(
        "mistral", edits={"layer_types": ["attention", "sliding_attention"]}
    ),
    "gelu_fast": Form("gemma2", edits={"hidden_activation": "gelu_fast"}),
    "dual chunk attention": Form("qwen3", edits={"dual_chunk_attention_config": CHUNKS}),
    "linear": with_rope("llama3", type="linear", factor=3.0),
    "dynamic": with_rope("llama3", type="dynamic", factor=3.0),
    "llama3 in Qwen": with_rope("qwen3", rope_type="llama3", **LLAMA_3),
    "proportional": with_rope("llama3", rope_type="proportional"),
    "proportional, in part": with_rope(
        "llama3", rope_type="proportional", partial_rotary_factor=0.6, factor=2.0
    ),
    "longrope, short": with_rope("llama3", rope_type="longrope", factor=4.0, **FACTORS),
    "longrope, long": with_rope(
        "llama3", rope_type="longrope", original_max_position_embeddings=16, **FACTORS
    ),
    **{
        f"yarn with {', '.join(extra) or 'defaults'}": with_rope("llama3", **YARN | extra)
        for extra in list[dict[str, Any]](
            [
                {},
                {"factor": None},
                {"attention_factor": 0.9},
                {"mscale": 1.0, "mscale_all_dim": 0.5},
                {"beta_fast": 4, "beta_slow": 0.5, "truncate": False},
                {"truncate": None},
                {"finetuned": True, "attn_factor": 0.87},
            ]
        )
    },
    "by layer type: yarn, default": by_layer_type(YARN, {"rope_type": "default"}),
    "by layer type: default, yarn": by_layer_type({"rope_type": "default"}, YARN),
    "by layer type: proportional, dynamic": by_layer_type(
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        {"rope_type": "dynamic", "factor": 2.0},
    ),
    "by layer type: llama3, linear": by_layer_type(
        {"rope_type": "llama3", "original_max_position_embeddings": 64} | LLAMA_3,
        {"rope_type": "linear", "factor": 2.0},
    ),
}
