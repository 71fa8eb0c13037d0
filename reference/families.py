"""Each family's modules in transformers, under the names that GGUF gives their tensors.

Loading a checkpoint, reading a GGUF file and recording hooks all work from this table.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import module_paths as paths
from module_paths import BACKBONE, SANDWICH_NORMS, STATE_SPACE, USUAL_MODULES, inside


@dataclass(frozen=True)
class Family:
    # GGUF's architecture, unless `architecture_of` finds another by the model's layers.
    name: str
    # The modules that differ from USUAL_MODULES.
    modules: dict[str, str] = field(default_factory=dict)
    body: str = "model"
    layers: str = "layers"
    # The key of the norms' epsilon in config.json.
    epsilon: str = "rms_norm_eps"
    # In GGUF, the rows of the two halves of each Q and K head alternate.
    permutes_qk: bool = False
    # A layer's matrices are [inputs, outputs] in transformers, whose Conv1D holds them.
    is_transposed: bool = False
    # transformers' fused matrix holds Q, K and V for one head, then for the next.
    fuses_by_head: bool = False
    # The parts of a fused MLP's first matrix, in order.
    fused_parts: tuple[str, str] = ("gate", "up")
    # What mixes tokens in a layer that has no attention.
    recurrence: str = "mamba"

    def path(self, name: str) -> str | None:
        return self.modules.get(name) or USUAL_MODULES.get(name)

    def parent_path(self, name: str) -> str:
        return (self.path(name) or "").rpartition(".")[0]

    def find(self, owner: Any, name: str) -> Any:
        """A module of a layer or of the body, or None if this one has none."""
        return submodule(owner, self.path(name))

    def find_parent(self, layer: Any, name: str) -> Any:
        return submodule(layer, self.parent_path(name))

    def layers_of(self, model: Any) -> Any:
        return getattr(model.base_model, self.layers)


def submodule(owner: Any, path: str | None) -> Any:
    try:
        return owner.get_submodule(path) if path else None
    except AttributeError:
        return None


LLAMA = Family("llama", permutes_qk=True)
GEMMA_4 = Family("gemma4", paths.GEMMA_4)
GRANITE_MOE = Family("granitemoe", paths.GRANITE_MIXTURE, permutes_qk=True, recurrence="mamba2")
DEEPSEEK_2 = Family("deepseek2", paths.DEEPSEEK_2)
# By the `model_type` in config.json.
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "ministral": LLAMA,
    "mixtral": LLAMA,
    "smollm3": Family("smollm3", permutes_qk=True),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "qwen3_moe": Family("qwen3moe"),
    "phi3": Family("phi3", {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "gemma": Family("gemma"),
    "gemma2": Family("gemma2", SANDWICH_NORMS),
    "gemma3_text": Family("gemma3", SANDWICH_NORMS),
    "mamba": Family(
        "mamba",
        BACKBONE | inside("mixer", STATE_SPACE),
        body="backbone",
        epsilon="layer_norm_epsilon",
    ),
    "jamba": Family(
        "jamba",
        {
            "output_norm": "final_layernorm",
            "ffn_norm": "pre_ff_layernorm",
            "ffn_gate": "feed_forward.gate_proj",
            "ffn_up": "feed_forward.up_proj",
            "ffn_down": "feed_forward.down_proj",
            "ffn_gate_inp": "feed_forward.router",
        }
        | inside("mamba", STATE_SPACE),
    ),
    "gpt2": Family(
        "gpt2",
        {
            "token_embd": "wte",
            "position_embd": "wpe",
            "output_norm": "ln_f",
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
        body="transformer",
        layers="h",
        epsilon="layer_norm_epsilon",
        is_transposed=True,
    ),
    "gpt_neox": Family(
        "gptneox",
        {
            "token_embd": "embed_in",
            "output_norm": "final_layer_norm",
            "attn_qkv": "attention.query_key_value",
            "attn_output": "attention.dense",
            "ffn_up": "mlp.dense_h_to_4h",
            "ffn_down": "mlp.dense_4h_to_h",
        },
        body="gpt_neox",
        epsilon="layer_norm_eps",
        fuses_by_head=True,
    ),
    "qwen3_5_text": Family("qwen35", paths.QWEN_HYBRID, recurrence="delta_net"),
    "qwen3_5_moe_text": Family("qwen35moe", paths.QWEN_HYBRID, recurrence="delta_net"),
    "qwen3_next": Family("qwen3next", paths.QWEN_HYBRID, recurrence="delta_net"),
    "gemma4_text": GEMMA_4,
    "gemma4_unified_text": GEMMA_4,
    "lfm2": Family("lfm2", paths.LFM_2, epsilon="norm_eps", recurrence="convolution"),
    "lfm2_moe": Family("lfm2moe", paths.LFM_2, epsilon="norm_eps", recurrence="convolution"),
    "ministral3": Family("mistral3", permutes_qk=True),
    "mamba2": Family(
        "mamba2",
        BACKBONE | inside("mixer", paths.MAMBA_2),
        body="backbone",
        epsilon="layer_norm_epsilon",
        recurrence="mamba2",
    ),
    "granite": Family("granite", permutes_qk=True),
    "granitemoe": GRANITE_MOE,
    "granitemoeshared": GRANITE_MOE,
    "granitemoehybrid": replace(GRANITE_MOE, name="granitehybrid"),
    "nemotron_h": Family(
        "nemotron_h",
        paths.NEMOTRON_H,
        epsilon="layer_norm_epsilon",
        permutes_qk=True,
        recurrence="mamba2",
    ),
    "deepseek_v2": DEEPSEEK_2,
    "deepseek_v3": DEEPSEEK_2,
    "deepseek_v4": Family("deepseek4", paths.DEEPSEEK_4),
    "mamba3": Family(
        "mamba3", paths.MAMBA_3, body="backbone", fused_parts=("up", "gate"), recurrence="mamba3"
    ),
}
# The model types that run an architecture of another name. Only this Granite can go without RoPE.
READ_AS = {
    "granite": "granitemoehybrid",
    "granitemoe": "granitemoehybrid",
    "nemotron_h_moe": "nemotron_h",
}


def family_of(model: Any) -> Family:
    return FAMILIES[model.config.model_type]


def model_type_of(architecture: str) -> str:
    """An unknown architecture keeps its name, for the message that refuses it."""
    kinds = (kind for kind, it in FAMILIES.items() if it.name == architecture)
    return READ_AS.get(architecture) or next(kinds, architecture)


def architecture_of(config: Any) -> str:
    """Its name in GGUF, which is also the `family` in a trace's metadata."""
    name = FAMILIES[config.model_type].name
    if name == "granitehybrid" and "linear_attention" not in config.layer_types:
        return "granitemoe" if config.num_local_experts else "granite"
    return "nemotron_h_moe" if name == "nemotron_h" and "moe" in config.layer_types else name
