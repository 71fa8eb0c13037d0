"""The fixtures whose config.json has its makers' keys, and not those that transformers saves."""

from typing import Any

Settings = dict[str, Any]

SIZES = {"vocab_size": 101, "hidden_size": 36, "num_hidden_layers": 2}
TOKENS = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
BASE: Settings = SIZES | TOKENS | {"max_position_embeddings": 4096}
BASE |= {"num_attention_heads": 6, "num_key_value_heads": 2}
YARN = {"factor": 8.0, "original_max_position_embeddings": 512, "beta_fast": 32, "beta_slow": 1}

# fmt: off
QWEN: Settings = BASE | {
    "head_dim": 12, "num_attention_heads": 4, "rms_norm_eps": 3e-5, "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "linear_key_head_dim": 7, "linear_value_head_dim": 7, "full_attention_interval": 2,
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.5,
             "mrope_section": [1, 1, 1], "mrope_interleaved": True}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 9,
                "shared_expert_intermediate_size": 13}
GEMMA: Settings = BASE | {
    "intermediate_size": 22, "num_attention_heads": 4, "head_dim": 6, "global_head_dim": 12,
    "sliding_window": 4, "rms_norm_eps": 3e-5, "tie_word_embeddings": True, "pad_token_id": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 3e4,
                           "partial_rotary_factor": 0.5},
    },
}
GRANITE: Settings = BASE | {
    "embedding_multiplier": 5, "residual_multiplier": 0.263, "attention_multiplier": 0.3,
    "logits_scaling": 3, "rms_norm_eps": 3e-5, "rope_theta": 700, "tie_word_embeddings": True,
}
GRANITE_MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 12, "mamba_n_groups": 1, "mamba_d_state": 6,
                 "mamba_d_conv": 4, "mamba_expand": 2, "mamba_chunk_size": 8}
NEMOTRON: Settings = BASE | {
    "head_dim": 10, "intermediate_size": 26, "mamba_num_heads": 6, "mamba_head_dim": 7,
    "n_groups": 3, "ssm_state_size": 6, "conv_kernel": 4, "chunk_size": 8,
    "layer_norm_epsilon": 3e-5, "time_step_limit": [0.0, float("inf")],
}
GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3,
           "moe_intermediate_size": 9, "routed_scaling_factor": 2.5}
DEEPSEEK: Settings = BASE | {
    "num_attention_heads": 3, "num_key_value_heads": 3, "intermediate_size": 26,
    "kv_lora_rank": 14, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 9,
    "first_k_dense_replace": 1, "n_shared_experts": 2, "rope_theta": 700, "rms_norm_eps": 3e-5,
    "tie_word_embeddings": False,
}
MAMBA_3: Settings = {"d_model": 36, "vocab_size": 101, "pad_vocab_size_multiple": 8,
                     "rms_norm": True, "residual_in_fp32": True, "fused_add_norm": True}

# The text model of each fixture.
CONFIGS: dict[str, Settings] = {
    "qwen35": QWEN | {
        "model_type": "qwen3_5_text", "num_hidden_layers": 3, "intermediate_size": 26,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "rope_parameters": QWEN_ROPE, "mtp_num_hidden_layers": 1, "tie_word_embeddings": True,
    },
    "qwen35-moe": QWEN | QWEN_EXPERTS | {
        "model_type": "qwen3_5_moe_text", "rope_parameters": QWEN_ROPE,
        "linear_num_key_heads": 3, "linear_num_value_heads": 3,
    },
    "qwen3-next": QWEN | QWEN_EXPERTS | {
        "model_type": "qwen3_next", "num_hidden_layers": 3, "full_attention_interval": 3,
        "intermediate_size": 26, "mlp_only_layers": [1], "linear_num_value_heads": 4,
        "linear_key_head_dim": 5, "linear_value_head_dim": 9, "linear_conv_kernel_dim": 3,
        "partial_rotary_factor": 0.5, "rope_theta": 700, "norm_topk_prob": True,
    },
    "gemma4": GEMMA | {
        "model_type": "gemma4_text", "num_hidden_layers": 5, "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention",
                        "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 101,
        "use_double_wide_mlp": True, "final_logit_softcapping": 2.0,
    },
    "gemma4-moe": GEMMA | {
        "model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 7,
        "top_k_experts": 3, "moe_intermediate_size": 9, "final_logit_softcapping": 30.0,
    },
    "lfm2": BASE | {
        "model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "block_ff_dim": 50,
        "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 5,
        "conv_bias": True, "conv_L_cache": 3, "norm_eps": 3e-5, "rope_theta": 700.0,
    },
    "lfm2-moe": BASE | {
        "model_type": "lfm2_moe", "num_hidden_layers": 3, "num_dense_layers": 1,
        "layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 4,
        "intermediate_size": 26, "moe_intermediate_size": 9, "num_experts": 7,
        "num_experts_per_tok": 3, "use_expert_bias": True, "norm_topk_prob": True,
        "routed_scaling_factor": 1.5, "norm_eps": 3e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 700},
    },
    "ministral3": BASE | {
        "model_type": "ministral3", "head_dim": 10, "intermediate_size": 26, "rms_norm_eps": 3e-5,
        "tie_word_embeddings": False,
        "rope_parameters": YARN | {"rope_type": "yarn", "type": "yarn", "rope_theta": 700.0,
                                   "mscale": 1.0, "mscale_all_dim": 1.0,
                                   "llama_4_scaling_beta": 0.1},
    },
    "mamba2": SIZES | TOKENS | {
        "model_type": "mamba2", "hidden_size": 30, "expand": 2, "num_heads": 6, "head_dim": 10,
        "n_groups": 2, "state_size": 5, "conv_kernel": 3, "chunk_size": 8, "use_bias": True,
        "time_step_limit": [0.05, 0.4], "layer_norm_epsilon": 3e-5,
    },
    "granite": GRANITE | GRANITE_MAMBA | {
        "model_type": "granitemoehybrid", "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope", "num_local_experts": 0, "num_experts_per_tok": 0,
        "intermediate_size": 26, "shared_intermediate_size": 26,
    },
    "granite-moe": GRANITE | {
        "model_type": "granitemoe", "intermediate_size": 9, "num_local_experts": 7,
        "num_experts_per_tok": 3,
    },
    "granite-hybrid": GRANITE | GRANITE_MAMBA | {
        "model_type": "granitemoehybrid", "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope",
        "intermediate_size": 9, "shared_intermediate_size": 13, "num_local_experts": 7,
        "num_experts_per_tok": 3,
    },
    "nemotron-h": NEMOTRON | {
        "model_type": "nemotron_h", "num_hidden_layers": 5, "hybrid_override_pattern": "M-*M-",
    },
    "nemotron-h-moe": NEMOTRON | GROUPED | {
        "model_type": "nemotron_h", "num_hidden_layers": 4, "hybrid_override_pattern": "ME*E",
        "moe_latent_size": 14, "moe_shared_expert_intermediate_size": 13, "norm_topk_prob": True,
    },
    "deepseek2-lite": DEEPSEEK | {
        "model_type": "deepseek_v2", "q_lora_rank": None, "topk_method": "greedy", "n_group": 1,
        "topk_group": 1, "n_routed_experts": 7, "num_experts_per_tok": 3,
        "moe_intermediate_size": 9, "scoring_func": "softmax", "norm_topk_prob": False,
        "rope_scaling": YARN | {"type": "yarn", "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek2": DEEPSEEK | GROUPED | {
        "model_type": "deepseek_v2", "q_lora_rank": 11, "topk_method": "group_limited_greedy",
        "scoring_func": "softmax", "norm_topk_prob": False,
    },
    "deepseek3": DEEPSEEK | GROUPED | {
        "model_type": "deepseek_v3", "q_lora_rank": 11, "topk_method": "noaux_tc",
        "scoring_func": "sigmoid", "norm_topk_prob": True, "n_shared_experts": 1,
        "num_nextn_predict_layers": 1,
        "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek4": BASE | {
        "model_type": "deepseek_v4", "hidden_size": 22, "num_hidden_layers": 3,
        "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 10, "qk_rope_head_dim": 4,
        "q_lora_rank": 11, "o_groups": 2, "o_lora_rank": 7, "sliding_window": 4,
        # transformers takes these ratios for the kinds of layer, and the next two for their rates.
        "compress_ratios": [0, 4, 128, 0], "compress_rate_csa": 2, "compress_rate_hca": 5,
        "index_n_heads": 8, "index_head_dim": 6, "index_topk": 2,
        "hc_mult": 3, "hc_sinkhorn_iters": 5, "hc_eps": 1e-4, "num_hash_layers": 1,
        "n_routed_experts": 7, "num_experts_per_tok": 3, "n_shared_experts": 1,
        "moe_intermediate_size": 9, "routed_scaling_factor": 1.5, "norm_topk_prob": True,
        "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "swiglu_limit": 1.5,
        "rope_theta": 300, "compress_rope_theta": 2000, "rope_scaling": YARN | {"type": "yarn"},
        "rms_norm_eps": 3e-5, "num_nextn_predict_layers": 1, "tie_word_embeddings": False,
    },
    "mamba3": MAMBA_3 | {
        "d_model": 30, "n_layer": 2, "d_intermediate": 100, "tie_embeddings": True,
        "attn_layer_idx": [], "attn_cfg": {},
        "ssm_cfg": {"layer": "Mamba3", "d_state": 12, "expand": 2, "headdim": 10, "ngroups": 1,
                    "rope_fraction": 0.5, "A_floor": 0.3, "chunk_size": 64, "is_mimo": False,
                    "is_outproj_norm": False},
    },
    "mamba3-hybrid": MAMBA_3 | {
        "model_type": "mamba3", "n_layer": 3, "d_intermediate": 0, "tie_embeddings": False,
        "ssm_cfg": {"layer": "Mamba3", "d_state": 6, "expand": 1, "headdim": 9, "ngroups": 2,
                    "rope_fraction": 1.0, "is_mimo": True, "mimo_rank": 3,
                    "is_outproj_norm": True},
        "attn_layer_idx": [1],
        "attn_cfg": {"num_heads": 4, "num_heads_kv": 2, "head_dim": 10, "rotary_emb_dim": 6,
                     "rotary_emb_base": 700.0, "causal": True},
        "moe_layer_idx": [0, 1],
        "moe_cfg": GROUPED | {"moe_latent_size": 14, "moe_shared_expert_intermediate_size": 13},
    },
}

# What goes around the text model of a multimodal fixture.
TOWER = {"hidden_size": 4, "intermediate_size": 4, "patch_size": 2}
WRAPPED: dict[str, Settings] = {
    "qwen35": {"model_type": "qwen3_5", "vision_config": TOWER | {
        "depth": 1, "num_heads": 1, "out_hidden_size": 36, "num_position_embeddings": 4}},
    "gemma4": {"model_type": "gemma4", "audio_config": None, "vision_config": TOWER | {
        "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 4,
        "position_embedding_size": 4}},
    "ministral3": {"model_type": "mistral3", "spatial_merge_size": 1, "vision_config": TOWER | {
        "model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 4,
        "image_size": 4}},
}

# Files in fixtures/gguf that have weights and a trace of their own, because the converter drops a
# setting of the fixture or llama.cpp refuses one: which fixture each is like, and what differs.
VARIANTS: dict[str, tuple[str, Settings]] = {
    "qwen3-next": ("qwen3-next", {"linear_key_head_dim": 9, "mlp_only_layers": []}),
    "lfm2": ("lfm2", {"conv_bias": False}),
    "lfm2-moe": ("lfm2-moe", {"routed_scaling_factor": 1.0}),
    "mamba2": ("mamba2", {"use_bias": False, "time_step_limit": [0.0, float("inf")]}),
    # Files in the old form have no keys for groups of experts.
    "deepseek2-old": ("deepseek2", {"topk_method": "greedy", "rms_norm_eps": 1e-6,
                                    "rope_scaling": CONFIGS["deepseek2-lite"]["rope_scaling"]}),
    "deepseek4": ("deepseek4", {"compress_rate_csa": 4, "compress_rate_hca": 128, "hc_mult": 4}),
}

# Wide enough for every block format, and without the settings that llama.cpp refuses or ignores.
WIDE_BASE = {"hidden_size": 256, "num_attention_heads": 8}
WIDE_MLP = WIDE_BASE | {"intermediate_size": 256}
WIDE_EXPERTS = WIDE_MLP | {"moe_intermediate_size": 32}
WIDE_QWEN: Settings = {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
                       "linear_num_key_heads": 2, "linear_num_value_heads": 8}
WIDE_QWEN_ROPE = {"rope_parameters": QWEN_ROPE | {"mrope_section": [3, 3, 2]}}
WIDE_SHARED = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 256}
WIDE_GEMMA = WIDE_MLP | {"head_dim": 32, "global_head_dim": 64}
WIDE_GRANITE = WIDE_MLP | {"mamba_n_heads": 16, "mamba_d_head": 32, "mamba_d_state": 32,
                           "shared_intermediate_size": 256}
WIDE_NEMOTRON = WIDE_MLP | {"head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 32,
                            "n_groups": 2, "ssm_state_size": 32}
WIDE_LATENT = {"moe_latent_size": 256, "moe_intermediate_size": 32,
               "moe_shared_expert_intermediate_size": 256}
WIDE_DEEPSEEK: Settings = WIDE_EXPERTS | {
    "num_key_value_heads": 8, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32,
    "v_head_dim": 32, "rms_norm_eps": 1e-6,
}
WIDE_MAMBA_3 = {"d_state": 32, "headdim": 32}
WIDENED: dict[str, Settings] = {
    "qwen35": WIDE_MLP | WIDE_QWEN | WIDE_QWEN_ROPE,
    "qwen35-moe": WIDE_BASE | WIDE_QWEN | WIDE_QWEN_ROPE | WIDE_SHARED,
    "qwen3-next": WIDE_MLP | WIDE_QWEN | WIDE_SHARED | {"mlp_only_layers": []},
    "gemma4": WIDE_GEMMA | {"hidden_size_per_layer_input": 32},
    "gemma4-moe": WIDE_GEMMA | WIDE_EXPERTS,
    "lfm2": WIDE_BASE | {"block_ff_dim": 280, "block_multiple_of": 256, "conv_bias": False},
    "lfm2-moe": WIDE_EXPERTS | {"routed_scaling_factor": 1.0},
    "ministral3": WIDE_MLP | {"head_dim": 32},
    "mamba2": {"hidden_size": 256, "num_heads": 16, "head_dim": 32, "state_size": 32,
               "use_bias": False, "time_step_limit": [0.0, float("inf")]},
    "granite": WIDE_GRANITE,
    "granite-moe": WIDE_BASE | {"intermediate_size": 32},
    "granite-hybrid": WIDE_GRANITE | {"intermediate_size": 32},
    "nemotron-h": WIDE_NEMOTRON,
    "nemotron-h-moe": WIDE_NEMOTRON | WIDE_LATENT,
    "deepseek2-lite": WIDE_DEEPSEEK,
    # llama.cpp scores a group by its two best experts, so here every group is used.
    "deepseek2": WIDE_DEEPSEEK | {"q_lora_rank": 256, "n_group": 1, "topk_group": 1},
    "deepseek3": WIDE_DEEPSEEK | {"q_lora_rank": 256},
    "deepseek4": WIDE_BASE | {
        "head_dim": 128, "qk_rope_head_dim": 16, "q_lora_rank": 256, "o_lora_rank": 128,
        "index_head_dim": 64, "hc_mult": 4, "moe_intermediate_size": 32,
        "compress_rate_csa": 4, "compress_rate_hca": 128,
    },
    "mamba3": {"d_model": 256, "d_intermediate": 256,
               "ssm_cfg": CONFIGS["mamba3"]["ssm_cfg"] | WIDE_MAMBA_3},
    "mamba3-hybrid": {
        "d_model": 256, "ssm_cfg": CONFIGS["mamba3-hybrid"]["ssm_cfg"] | WIDE_MAMBA_3,
        "attn_cfg": CONFIGS["mamba3-hybrid"]["attn_cfg"] | {"num_heads": 8, "head_dim": 32},
        "moe_cfg": GROUPED | WIDE_LATENT,
    },
}
# fmt: on


def config_json(name: str, **changes: Any) -> Settings:
    text = CONFIGS[name] | changes
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    if name not in WRAPPED:
        return text
    return WRAPPED[name] | {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
