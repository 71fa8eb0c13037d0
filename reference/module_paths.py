"""Where transformers holds the modules that GGUF has names for.

A name that ends in .weight, .bias or .scale is that of one tensor, and its path is the tensor's.
"""


def inside(parent: str, modules: dict[str, str]) -> dict[str, str]:
    return {name: f"{parent}.{path}" for name, path in modules.items()}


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
BACKBONE = {"token_embd": "embeddings", "output_norm": "norm_f", "attn_norm": "norm"}
MAMBA_2 = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
EXPERTS = {
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
}
SHARED = {f"ffn_{kind}_shexp": f"{kind}_proj" for kind in ["gate", "up", "down"]}
ROUTER = {"ffn_gate_inp": "gate", "exp_probs_b.bias": "gate.e_score_correction_bias"}
DEEPSEEK_MIXTURE = inside("mlp", ROUTER | EXPERTS | inside("shared_experts", SHARED))
LATENT_MIXTURE = ROUTER | {
    "ffn_up_exps.weight": "experts.up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "ffn_up_shexp": "shared_experts.up_proj",
    "ffn_down_shexp": "shared_experts.down_proj",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
}

DELTA_NET = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    # Qwen3-Next has these two in place of the four above.
    "ssm_in": "in_proj_qkvz",
    "ssm_ba": "in_proj_ba",
}
QWEN_MIXTURE = EXPERTS | inside("shared_expert", SHARED)
QWEN_HYBRID = (
    inside("linear_attn", MAMBA_2 | DELTA_NET)
    | inside("mlp", QWEN_MIXTURE | {"ffn_gate_inp_shexp": "shared_expert_gate"})
    | {"post_attention_norm": "post_attention_layernorm"}
)

GEMMA_4 = {
    **SANDWICH_NORMS,
    **EXPERTS,
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}

LFM_2 = {
    "output_norm": "embedding_norm",
    "token_embd_norm": "embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    **{f"shortconv.{name}": f"conv.{name}" for name in ["in_proj", "conv", "out_proj"]},
    "ffn_norm": "ffn_norm",
    **inside("feed_forward", {"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"} | EXPERTS),
    **inside("feed_forward", {"ffn_gate_inp": "gate", "exp_probs_b.bias": "expert_bias"}),
}

GRANITE_MIXTURE = {
    **inside("block_sparse_moe", EXPERTS | {"ffn_gate_inp": "router"}),
    **inside("mamba", MAMBA_2),
    # Without experts, the shared expert is the layer's MLP.
    **dict.fromkeys(["ffn_up", "ffn_up_shexp"], "shared_mlp.input_linear"),
    **dict.fromkeys(["ffn_down", "ffn_down_shexp"], "shared_mlp.output_linear"),
}

NEMOTRON_MIXERS = {
    **MAMBA_2,
    **LATENT_MIXTURE,
    **{f"attn_{kind}": f"{kind}_proj" for kind in "qkv"},
    "attn_output": "o_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
}
NEMOTRON_H = BACKBONE | inside("mixer", NEMOTRON_MIXERS)

MAMBA_3_MIXERS = {
    **MAMBA_2,
    **{f"ssm_{kind}.bias": f"{kind.upper()}_bias" for kind in "bc"},
    **{f"ssm_{kind}_norm": f"{kind.upper()}_norm" for kind in "bc"},
    **{f"ssm_mimo_{kind}": f"mimo_{kind}" for kind in "xzo"},
    "attn_qkv": "in_proj",
    "attn_output": "out_proj",
}
MAMBA_3 = {
    **BACKBONE,
    "token_embd": "embedding",
    "ffn_norm": "norm2",
    **inside("mixer", MAMBA_3_MIXERS),
    **inside("mlp", LATENT_MIXTURE | {"ffn_up": "fc1", "ffn_down": "fc2"}),
}

LATENT_ATTENTION = {
    "attn_q_a": "q_a_proj",
    "attn_q_a_norm": "q_a_layernorm",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_kv_a_norm": "kv_a_layernorm",
    "attn_kv_b": "kv_b_proj",
}
DEEPSEEK_2 = DEEPSEEK_MIXTURE | inside("self_attn", LATENT_ATTENTION)

COMPRESSOR = {"kv": "kv_proj", "gate": "gate_proj", "ape.weight": "position_bias"}
COMPRESSOR |= {"norm": "kv_norm"}
COMPRESSED_ATTENTION = {
    "attn_sinks.weight": "sinks",
    "attn_q_a": "q_a_proj",
    "attn_q_a_norm": "q_a_norm",
    "attn_q_b": "q_b_proj",
    "attn_kv": "kv_proj",
    "attn_kv_a_norm": "kv_norm",
    "attn_output_a": "o_a_proj",
    "attn_output_b": "o_b_proj",
    **{f"attn_compressor_{name}": f"compressor.{it}" for name, it in COMPRESSOR.items()},
    **{f"indexer_compressor_{name}": f"compressor.indexer.{it}" for name, it in COMPRESSOR.items()},
    "indexer.attn_q_b": "compressor.indexer.q_b_proj",
    "indexer.proj": "compressor.indexer.scorer.weights_proj",
}
MIXING = ["fn", "base", "scale"]
DEEPSEEK_4 = {
    **DEEPSEEK_MIXTURE,
    **inside("self_attn", COMPRESSED_ATTENTION),
    **{f"hc_{side}_{it}.weight": f"{side}_hc.{it}" for side in ["attn", "ffn"] for it in MIXING},
    **{f"output_hc_{it}.weight": f"hc_head.hc_{it}" for it in MIXING},
    "ffn_gate_tid2eid.weight": "mlp.gate.tid2eid",
}
