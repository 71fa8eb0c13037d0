"""Mistakes of a port of the newer families, written by a model that had not read the verifier.

Where `dump` derives a hook from its neighbours, a fault in that operation shows at the next hook.
"""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any
from unittest.mock import patch

import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek4
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.ministral3 import modeling_ministral3 as ministral3
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen35

import mamba3_mixer as mamba3
from recorder import source_of
from scripts.faults.planters import Planter, attribute_of, module, parameter_of


@dataclass
class PortingFault:
    name: str
    fixture: str
    # The first hook that holds the fault.
    hook: str
    plant: Planter


def edited(source: ModuleType, name: str, old: str, new: str) -> Callable[..., Any]:
    """A function or `Class.method` with `old` replaced, in the text that `ast.unparse` gives."""
    node: Any = ast.parse(inspect.getsource(source))
    for part in name.split("."):
        node = next(it for it in node.body if getattr(it, "name", None) == part)
    node.decorator_list = []
    if old not in (text := ast.unparse(node)):
        raise SystemExit(f"{source.__name__}.{name} no longer has `{old}`; update the script")
    defined: dict[str, Callable[..., Any]] = {}
    exec(text.replace(old, new), vars(source), defined)
    return defined[node.name]


def in_function(source: ModuleType, name: str, old: str, new: str) -> Planter:
    return lambda _: patch.object(source, name, edited(source, name, old, new))


def in_forward(layer: int, path: str, old: str, new: str) -> Planter:
    def plant(model: Any) -> None:
        part = module(model, layer, path)
        forward = edited(source_of(part), f"{type(part).__name__}.forward", old, new)
        part.forward = MethodType(forward, part)

    return plant


def in_delta_rule(old: str, new: str) -> Planter:
    """An edited form of the rule for one token after another runs in place of the chunked one."""

    def plant(_: Any) -> Any:
        rule = edited(qwen35, "torch_recurrent_gated_delta_rule", old, new)
        return patch.object(qwen35, "torch_chunk_gated_delta_rule", rule)

    return plant


def in_mamba3(old: str, new: str) -> Planter:
    return in_function(mamba3, "scan", old, new)


def of_body(path: str, name: str, change: Callable[[Any], Any]) -> Planter:
    def plant(model: Any) -> None:
        part = model.base_model.get_submodule(path)
        setattr(part, name, change(getattr(part, name)))

    return plant


def share_first_layer(model: Any) -> None:
    module(model, 0, "self_attn").store_full_length_kv = True
    module(model, 1, "self_attn").store_full_length_kv = False


def multiply_logits(model: Any) -> None:
    model.lm_head.register_forward_hook(lambda _, __, out: out * model.config.logits_scaling**2)


def lose_convolution_state(_: Any) -> Any:
    whole = qwen35.causal_conv1d_fn

    def in_batches(channels: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return torch.cat([whole(it, *arguments, **keywords) for it in channels.split(128, -1)], -1)

    return patch.object(qwen35, "causal_conv1d_fn", in_batches)


SCAN = "layers.0.ssm_scan"
F = PortingFault

# fmt: off
FAULTS = [
    F("Delta rule: key heads tiled, not repeated", "qwen35", SCAN,
      in_delta_rule(".repeat_interleave(num_v_heads // num_k_heads, dim=2)",
                    ".repeat(1, 1, num_v_heads // num_k_heads, 1)")),
    F("Delta rule: queries not scaled", "qwen35", SCAN,
      in_delta_rule("query / query.shape[-1] ** 0.5", "query")),
    F("Delta rule: no L2 norm of the queries", "qwen35", SCAN,
      in_delta_rule("l2norm(query, dim=-1, eps=1e-06)", "query")),
    F("Delta rule: the state is read before it decays", "qwen35", SCAN,
      in_delta_rule("(last_recurrent_state * k_t.unsqueeze(-1))",
                    "(last_recurrent_state / decay_t.clamp(min=1e-30) * k_t.unsqueeze(-1))")),
    F("Delta rule: the state is lost between batches of 128", "qwen35", SCAN,
      in_delta_rule("last_recurrent_state * decay_t",
                    "last_recurrent_state * decay_t * (i % 128 > 0)")),
    F("Delta rule: the state is kept in bf16", "qwen35", SCAN,
      in_delta_rule("last_recurrent_state * decay_t",
                    "last_recurrent_state.bfloat16().float() * decay_t")),
    F("Delta rule: no dt_bias", "qwen3-next", SCAN,
      parameter_of(0, "linear_attn.dt_bias", torch.zeros_like)),
    F("Delta rule: −exp applied twice to A_log", "qwen35-moe", SCAN,
      parameter_of(0, "linear_attn.A_log", lambda log: -log.exp())),
    F("The convolution's state is lost between batches of 128", "qwen35", "layers.0.ssm_q_conv",
      lose_convolution_state),
    F("1 added to the gated norm's weights, like the other norms'", "qwen35", "layers.0.ssm_norm",
      parameter_of(0, "linear_attn.norm.weight", lambda weight: weight + 1)),
    F("Sigmoid for SiLU in the gated norm", "qwen3-next", "layers.0.ssm_gated",
      attribute_of(0, "linear_attn.norm", "activation", "sigmoid")),
    F("SiLU for sigmoid in attention's gate", "qwen35", "layers.1.attn_gated",
      in_forward(1, "self_attn", "torch.sigmoid(gate)", "F.silu(gate)")),
    F("Queries and gates split in halves, not by head", "qwen35", "layers.1.q",
      parameter_of(1, "self_attn.q_proj.weight",
                   lambda rows: rows.view(2, 4, 12, -1).transpose(0, 1).flatten(0, 2))),
    F("The shared expert is not gated", "qwen3-next", "layers.0.ffn_out",
      in_forward(0, "mlp", "F.sigmoid(self.shared_expert_gate(hidden_states_reshaped))",
                 "torch.ones_like(self.shared_expert_gate(hidden_states_reshaped))")),

    F("Attention scaled by 1/√d, not by 1", "gemma4", "layers.0.attn",
      attribute_of(0, "self_attn", "scaling", 6**-0.5)),
    F("The values are not normalised", "gemma4", "layers.0.v_norm",
      in_forward(0, "self_attn.v_norm", "self._norm(hidden_states.float())", "hidden_states")),
    F("Keys and values shared from the wrong layer", "gemma4", "layers.3.attn", share_first_layer),
    F("Proportional RoPE with the frequencies of partial RoPE", "gemma4", "layers.2.q_rope",
      of_body("rotary_emb", "full_attention_inv_freq", torch.square)),
    F("The per-layer embedding is not scaled", "gemma4", "layer_embed",
      of_body("embed_tokens_per_layer", "embed_scale", torch.ones_like)),
    F("The per-layer inputs are not divided by √2", "gemma4", "layer_inputs",
      of_body("", "per_layer_input_scale", lambda _: 1.0)),
    F("The layer's scalar is dropped", "gemma4", "layers.1.resid_post",
      attribute_of(1, "", "layer_scalar", torch.ones(1))),
    F("Where K is V, the values are taken after the keys' norm", "gemma4-moe", "layers.1.v_norm",
      in_forward(1, "self_attn", "self.v_norm(value_states)",
                 "self.v_norm(self.k_norm.weight * value_states)")),
    F("Each expert's own scale is dropped", "gemma4-moe", "layers.0.expert_weights",
      parameter_of(0, "router.per_expert_scale", torch.ones_like)),

    F("The short convolution's taps are reversed", "lfm2", "layers.0.conv",
      parameter_of(0, "conv.conv.weight", lambda taps: taps.flip(-1))),
    F("SiLU after the short convolution, as in Mamba", "lfm2", "layers.0.conv",
      in_forward(0, "conv", "self.layer_idx, **", "self.layer_idx, activation='silu', **")),
    F("B and C swapped around the short convolution", "lfm2", "layers.0.conv_in",
      in_forward(0, "conv", "B, C, x =", "C, B, x =")),
    F("The experts' bias goes into their weights", "lfm2-moe", "layers.1.expert_weights",
      in_forward(1, "feed_forward.gate", "gather(routing_weights,", "gather(scores_for_routing,")),

    F("The queries' factor is not floored", "ministral3", "layers.0.q_scaled",
      in_function(ministral3, "get_llama_4_attn_scale", "torch.floor", "")),
    F("YaRN's factor applied although the two mscales cancel", "ministral3", "layers.0.q_rope",
      of_body("rotary_emb", "attention_scaling", lambda _: 1.2079)),

    F("Mamba-2: D is dropped", "mamba2", SCAN, parameter_of(0, "mixer.D", torch.zeros_like)),
    F("Mamba-2: the time step is not clamped", "mamba2", SCAN,
      attribute_of(0, "mixer", "time_step_limit", (0.0, torch.inf))),
    F("Mamba-2: the groups of B and C tiled, not repeated", "nemotron-h", SCAN,
      in_function(nemotron, "mamba2_chunk_scan",
                  ".repeat_interleave(num_heads // num_groups, dim=2, output_size=num_heads)",
                  ".repeat(1, 1, num_heads // num_groups, 1)")),
    F("Mamba-2: no state passes between chunks of 8", "mamba2", SCAN,
      in_function(mamba2, "mamba2_chunk_scan", "Y_diag + Y_off", "Y_diag")),
    F("Mamba-2: the convolution's bias is dropped", "granite-hybrid", "layers.0.ssm_conv",
      parameter_of(0, "mamba.conv1d.bias", torch.zeros_like)),
    F("Mamba-2: one norm over all groups", "nemotron-h", "layers.0.ssm_norm",
      attribute_of(0, "mixer.norm", "group_size", 42)),
    F("Mamba-2: the norm comes before the gate", "mamba2", "layers.0.ssm_norm",
      in_forward(0, "mixer", "self.norm(scan_output, gate)",
                 "self.norm(scan_output) * F.silu(gate)")),
    F("The residual multiplier is dropped", "granite-hybrid", "layers.0.resid_mid",
      in_forward(0, "", " * self.residual_multiplier", "")),
    F("The logits are multiplied by their scaling, not divided", "granite", "logits",
      multiply_logits),
    F("ReLU for its square", "nemotron-h", "layers.1.ffn_act",
      attribute_of(1, "mixer", "act_fn", torch.nn.ReLU())),

    F("Mamba-3: Euler's rule for the trapezoid", "mamba3", SCAN,
      in_mamba3("trap.sigmoid()", "torch.ones_like(trap)")),
    F("Mamba-3: the state turns the other way", "mamba3", SCAN, in_mamba3("- 1j", "+ 1j")),
    F("Mamba-3: neighbours paired in a multi-input model", "mamba3-hybrid", SCAN,
      in_mamba3("mimo is not None", "False")),
    F("Mamba-3: the previous input does not decay", "mamba3", SCAN,
      in_mamba3("(1 - share) * delta * alpha", "(1 - share) * delta")),
    F("Mamba-3: B's bias is dropped", "mamba3", SCAN,
      parameter_of(0, "mixer.B_bias", torch.zeros_like)),

    F("Latent attention: no mscale² in the scale", "deepseek3", "layers.0.attn",
      attribute_of(0, "self_attn", "scaling", 16**-0.5)),
    F("Latent attention: the scale comes from the latent's width", "deepseek2", "layers.0.attn",
      attribute_of(0, "self_attn", "scaling", 20**-0.5)),
    F("Latent attention: RoPE pairs the halves", "deepseek3", "layers.0.q_rope",
      lambda model: setattr(model.config, "rope_interleave", False)),
    F("The latent's norm takes the model's epsilon", "deepseek2-lite", "layers.0.kv_norm",
      attribute_of(0, "self_attn.kv_a_layernorm", "variance_epsilon", 3e-5)),
    F("Routing ignores the groups", "deepseek3", "layers.1.experts",
      attribute_of(1, "mlp.gate", "topk_group", 4)),
    F("A group scores its best expert, not its best two", "deepseek3", "layers.1.experts",
      in_forward(1, "mlp.gate", "topk(2,", "topk(1,")),
    F("Routing ignores the correction bias", "nemotron-h-moe", "layers.1.experts",
      in_forward(1, "mixer.gate", " + self.e_score_correction_bias", "")),
    F("The routed scaling factor is dropped", "deepseek2", "layers.1.expert_weights",
      attribute_of(1, "mlp.gate", "routed_scaling_factor", 1.0)),

    F("The streams' mixing matrix is transposed", "deepseek4", "layers.0.resid_mid",
      in_forward(0, "", ".transpose(-1, -2)", "")),
    F("One Sinkhorn iteration too few", "deepseek4", "layers.0.attn_mix_weights",
      attribute_of(0, "attn_hc", "hc_sinkhorn_iters", 4)),
    F("The sinks are dropped", "deepseek4", "layers.0.attn",
      parameter_of(0, "self_attn.sinks", lambda sinks: torch.full_like(sinks, -1e4))),
    F("Attention's output is turned forwards, not back", "deepseek4", "layers.0.attn_unrotated",
      in_forward(0, "self_attn", "-sin", "sin")),
    F("The compressor's position bias is dropped", "deepseek4", "layers.2.entry",
      parameter_of(2, "self_attn.compressor.position_bias", torch.zeros_like)),
    F("The compressor's groups do not overlap", "deepseek4", "layers.1.entry",
      in_function(deepseek4, "compress_kv", "None] == 0", "None] >= 0")),
    F("An entry turns by its group's last position", "deepseek4", "layers.2.entry_rope",
      in_forward(2, "self_attn.compressor", "position_ids=positions",
                 "position_ids=positions + self.compress_rate - 1")),
    F("No ReLU in the indexer", "deepseek4", "layers.1.selected",
      in_forward(1, "self_attn.compressor.indexer.scorer", "F.relu(scores)", "scores")),
    F("The experts' gates and ups are not clamped", "deepseek4", "layers.0.expert_act",
      attribute_of(0, "mlp.experts", "limit", torch.inf)),
]
# fmt: on
