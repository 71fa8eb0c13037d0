"""Each family's modules in transformers, under the names that GGUF gives their tensors.

Loading a checkpoint, reading a GGUF file and recording hooks all work from this table.
"""

from dataclasses import dataclass, field
from typing import Any

# The first two are in the model's body, and the rest in a layer.
USUAL_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}
SANDWICH_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
STATE_SPACE = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_x": "x_proj",
    "ssm_dt": "dt_proj",
    "ssm_dt_norm": "dt_layernorm",
    "ssm_b_norm": "b_layernorm",
    "ssm_c_norm": "c_layernorm",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_out": "out_proj",
}


@dataclass(frozen=True)
class Family:
    # GGUF's architecture, which is also the `family` in a trace's metadata.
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


def inside(parent: str, modules: dict[str, str]) -> dict[str, str]:
    return {name: f"{parent}.{path}" for name, path in modules.items()}


LLAMA = Family("llama", permutes_qk=True)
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
        {"token_embd": "embeddings", "output_norm": "norm_f", "attn_norm": "norm"}
        | inside("mixer", STATE_SPACE),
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
}


def family_of(model: Any) -> Family:
    return FAMILIES[model.config.model_type]


def model_type_of(architecture: str) -> str:
    """An unknown architecture keeps its name, for the message that refuses it."""
    return next((kind for kind, it in FAMILIES.items() if it.name == architecture), architecture)
