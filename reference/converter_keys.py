"""The keys that llama.cpp's converter writes for each family. It drops other settings."""

from typing import Any

from families import FAMILIES, architecture_of

# A value of None is not written. An int becomes a u32, and a float an f32.
Keys = dict[str, Any]
UNLIMITED = 1 << 20
GATINGS = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}


def keys_of(config: Any, is_old: bool) -> Keys:
    family = FAMILIES[config.model_type].name
    # llama.cpp needs this key where there is no tokenizer to count.
    keys = {"vocab_size": config.vocab_size}
    if family == "mamba2":
        return keys | mamba2(config)
    keys |= base(config.to_dict() | {"num_hidden_layers": config.num_hidden_layers})
    own = next(it for start, it in OWN_KEYS.items() if family.startswith(start))
    return keys | own(config) | (old_deepseek2(config) if is_old else {})


def base(settings: dict[str, Any]) -> Keys:
    def first(*names: str) -> Any:
        return next((settings[it] for it in names if settings.get(it) is not None), None)

    ropes = settings.get("rope_parameters") or {}
    rope = ropes.get("full_attention") or ropes.get("compress") or ropes
    keys = {
        "block_count": settings["num_hidden_layers"],
        "context_length": settings["max_position_embeddings"],
        "embedding_length": settings["hidden_size"],
        "feed_forward_length": first("intermediate_size"),
        "attention.head_count": settings["num_attention_heads"],
        "attention.head_count_kv": first("num_key_value_heads"),
        "attention.key_length": first("head_dim"),
        "attention.value_length": first("head_dim"),
        "attention.layer_norm_rms_epsilon": first("rms_norm_eps", "norm_eps"),
        "attention.layer_norm_epsilon": first("layer_norm_epsilon"),
        "rope.freq_base": real(ropes.get("main", rope).get("rope_theta")),
        "rope.freq_base_swa": real(ropes.get("sliding_attention", {}).get("rope_theta")),
        "expert_count": first("num_local_experts", "num_experts", "n_routed_experts"),
        "expert_used_count": first("num_experts_per_tok", "top_k_experts"),
        "expert_group_count": first("n_group"),
        "expert_group_used_count": first("topk_group"),
        "expert_gating_func": GATINGS.get(first("scoring_func")),
    }
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": real(rope["factor"]),
        }
    if rope.get("rope_type") == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys |= {f"rope.scaling.yarn_{it}": real(rope.get(it)) for it in ["beta_fast", "beta_slow"]}
    return keys


def real(number: float | None) -> float | None:
    return None if number is None else float(number)


def scan(kernel: int, inner: int, state: int, heads: int, groups: int) -> Keys:
    names = ["conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count"]
    sizes = [kernel, inner, state, heads, groups]
    return {f"ssm.{name}": size for name, size in zip(names, sizes, strict=True)}


def kv_heads_by_layer(config: Any) -> Keys:
    counts = [config.num_key_value_heads * (it == "full_attention") for it in config.layer_types]
    return {"attention.head_count_kv": counts}


def qwen(config: Any) -> Keys:
    rope, heads = config.rope_parameters, config.linear_num_value_heads
    extra = getattr(config, "mtp_num_hidden_layers", 0)
    inner, state = heads * config.linear_value_head_dim, config.linear_key_head_dim
    keys = scan(config.linear_conv_kernel_dim, inner, state, heads, config.linear_num_key_heads)
    if config.model_type != "qwen3_next":
        keys["rope.dimension_sections"] = [*rope.get("mrope_section", [11, 11, 10]), 0]
    return keys | {
        "block_count": config.num_hidden_layers + extra,
        "nextn_predict_layers": extra or None,
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "expert_shared_feed_forward_length": getattr(
            config, "shared_expert_intermediate_size", None
        ),
    }


def gemma4(config: Any) -> Keys:
    layers = [config.per_layer_config[it] for it in range(config.num_hidden_layers)]
    local, full = (
        layers[config.layer_types.index(f"{it}_attention")] for it in ["sliding", "full"]
    )
    shared = config.num_kv_shared_layers
    widths = [config.intermediate_size] * (len(layers) - shared)
    widths += [2 * config.intermediate_size] * shared
    kv_heads = [it.num_key_value_heads for it in layers]
    sizes = ["attention.key_length", "attention.value_length", "rope.dimension_count"]
    return {
        **dict.fromkeys(sizes, full.head_dim),
        **{f"{key}_swa": local.head_dim for key in sizes},
        "attention.head_count_kv": kv_heads if len(set(kv_heads)) > 1 else kv_heads[0],
        "feed_forward_length": widths if config.use_double_wide_mlp else widths[0],
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [it != "full_attention" for it in config.layer_types],
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "final_logit_softcapping": real(config.final_logit_softcapping),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


def lfm2(config: Any) -> Keys:
    keys = kv_heads_by_layer(config) | {"shortconv.l_cache": config.conv_L_cache}
    if config.model_type == "lfm2_moe":
        return keys | {
            "expert_feed_forward_length": config.moe_intermediate_size,
            "leading_dense_block_count": config.num_dense_layers,
            "expert_gating_func": GATINGS["sigmoid"],
        }
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = int(int(2 * width / 3) * config.block_ffn_dim_multiplier)
        width += -width % config.block_multiple_of
    return keys | {"feed_forward_length": width}


def mistral3(config: Any) -> Keys:
    return {
        "rope.dimension_count": config.head_dim,
        "rope.scaling.yarn_log_multiplier": real(config.rope_parameters.get("mscale_all_dim")),
        "attention.temperature_scale": real(config.rope_parameters["llama_4_scaling_beta"]),
    }


def mamba2(config: Any) -> Keys:
    inner = config.expand * config.hidden_size
    return scan(config.conv_kernel, inner, config.state_size, config.num_heads, config.n_groups) | {
        "context_length": UNLIMITED,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "attention.layer_norm_rms_epsilon": config.layer_norm_epsilon,
    }


def granite(config: Any) -> Keys:
    keys = {
        "rope.dimension_count": config.hidden_size // config.num_attention_heads,
        "attention.scale": real(config.attention_multiplier),
        "embedding_scale": real(config.embedding_multiplier),
        "residual_scale": real(config.residual_multiplier),
        "logit_scale": real(config.logits_scaling),
        "expert_shared_feed_forward_length": getattr(config, "shared_intermediate_size", 0) or None,
    }
    if config.model_type != "granitemoehybrid":
        return keys
    inner, heads = config.mamba_expand * config.hidden_size, config.mamba_n_heads
    keys |= scan(config.mamba_d_conv, inner, config.mamba_d_state, heads, config.mamba_n_groups)
    has_rope = architecture_of(config) != "granitehybrid"
    keys |= kv_heads_by_layer(config) | {"rope.scaling.finetuned": has_rope}
    return keys if has_rope else keys | {"context_length": UNLIMITED}


def nemotron(config: Any) -> Keys:
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    heads = config.mamba_num_heads
    inner = heads * config.mamba_head_dim
    keys = scan(config.conv_kernel, inner, config.ssm_state_size, heads, config.n_groups)
    keys |= kv_heads_by_layer(config) | {
        "context_length": UNLIMITED,
        "feed_forward_length": [widths.get(it, 0) for it in config.layer_types],
        # Published configurations repeat the epsilon under a key that the converter reads.
        "attention.layer_norm_rms_epsilon": config.layer_norm_epsilon,
        "rope.dimension_count": config.hidden_size // config.num_attention_heads,
        "rope.scaling.finetuned": False,
    }
    if "moe" not in config.layer_types:
        counts = ["count", "used_count", "group_count", "group_used_count"]
        return keys | {f"expert_{it}": None for it in counts}
    shared = config.moe_shared_expert_intermediate_size
    keys |= {"expert_shared_feed_forward_length": shared, "moe_latent_size": config.moe_latent_size}
    return keys | routing(config)


def routing(config: Any) -> Keys:
    return {
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": real(config.routed_scaling_factor),
        "expert_weights_norm": config.norm_topk_prob,
    }


def deepseek2(config: Any) -> Keys:
    multiplier = config.rope_parameters.get("mscale_all_dim")
    # The converter omits a rank of 0, but llama.cpp then needs V2-Lite's number of layers.
    is_lite = config.num_hidden_layers in (26, 27)
    return routing(config) | {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.q_lora_rank": config.q_lora_rank or (None if is_lite else 0),
        "attention.kv_lora_rank": config.kv_lora_rank,
        "leading_dense_block_count": config.first_k_dense_replace,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.scaling.yarn_log_multiplier": multiplier and 0.1 * multiplier,
        "expert_weights_norm": config.norm_topk_prob or None,
    }


def old_deepseek2(config: Any) -> Keys:
    absent = ["attention.key_length_mla", "attention.value_length_mla"]
    return dict.fromkeys([*absent, "expert_group_count", "expert_group_used_count"]) | {
        "attention.head_count_kv": config.num_attention_heads,
        "attention.key_length": config.qk_head_dim,
        "attention.value_length": config.v_head_dim,
    }


def deepseek4(config: Any) -> Keys:
    ratios = [config.compress_rates.get(it, 0) for it in config.layer_types]
    limits = [real(config.swiglu_limit)] * len(ratios)
    return routing(config) | {
        "rope.dimension_count": config.qk_rope_head_dim,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.sliding_window": config.sliding_window,
        "attention.output_group_count": config.o_groups,
        "attention.output_lora_rank": config.o_lora_rank,
        # It lists the layers that predict further tokens, though it drops their tensors.
        "attention.compress_ratios": ratios + [0] * config.num_nextn_predict_layers,
        "attention.compress_rope_freq_base": real(config.compress_rope_theta),
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": config.hc_eps,
        "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


# By how the architecture's name starts.
OWN_KEYS = {
    it.__name__: it
    for it in [qwen, gemma4, lfm2, mistral3, granite, nemotron, deepseek2, deepseek4]
}
