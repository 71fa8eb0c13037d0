"""Where each hook is found in a transformers model. No arithmetic of the model is restated here."""

import sys
from typing import Any

import torch
from torch import Tensor

from problems import InputError
from recorder import Recorder

DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def child(module: Any, *names: str) -> Any:
    """The first of these that the module has, or None. Families name the same part differently."""
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def on_attention(recorder: Recorder, prefix: str, attention: Any) -> None:
    if hasattr(attention, "qkv_proj"):
        queries = attention.o_proj.in_features
        keys = (attention.qkv_proj.out_features - queries) // 2
        recorder.on_parts(prefix, {"q": queries, "k": keys, "v": keys}, attention.qkv_proj)
    else:
        for name in "qkv":
            recorder.on_output(prefix + name, getattr(attention, f"{name}_proj"))
    recorder.on_input(prefix + "attn", attention.o_proj)
    recorder.on_output(prefix + "attn_out", attention.o_proj)

    def hear(rotated: Any, *arguments: Any) -> None:
        kept = dict(zip(["q_rope", "k_rope"], rotated, strict=True))
        # Families order the axes differently at these norms, but alike here.
        if hasattr(attention, "q_norm"):
            kept |= {"q_norm": arguments[0], "k_norm": arguments[1]}
        for name, heads in kept.items():
            recorder.keep(prefix + name, heads.transpose(1, 2))

    modeling = sys.modules[type(attention).__module__]
    if hasattr(modeling, "apply_rotary_pos_emb"):
        recorder.on_calls(attention, modeling, "apply_rotary_pos_emb", hear)


def on_state_space(recorder: Recorder, prefix: str, mixer: Any) -> None:
    inner, size = mixer.A_log.shape
    selectors = {"ssm_dt_low": mixer.dt_proj.in_features, "ssm_b": size, "ssm_c": size}
    recorder.on_parts(prefix, {"ssm_in": inner, "ssm_gate": inner}, mixer.in_proj)
    recorder.on_input(prefix + "ssm_conv", mixer.x_proj)
    recorder.on_parts(prefix, selectors, mixer.x_proj)
    for name in ["dt", "b", "c"]:
        if norm := child(mixer, f"{name}_layernorm"):
            recorder.on_output(f"{prefix}ssm_{name}_norm", norm)
    recorder.on_input(prefix + "ssm_scan", mixer.out_proj)
    recorder.on_output(prefix + "ssm_out", mixer.out_proj)

    def hear(_: Tensor, steps: Tensor) -> None:
        by_channel = steps.shape[1] == inner
        recorder.keep(prefix + "ssm_dt", steps.transpose(1, 2) if by_channel else steps)

    recorder.on_calls(mixer, torch.nn.functional, "softplus", hear)


def on_dense(recorder: Recorder, prefix: str, block: Any) -> None:
    if hasattr(block, "gate_up_proj"):
        inner = block.down_proj.in_features
        recorder.on_parts(prefix, {"ffn_gate": inner, "ffn_up": inner}, block.gate_up_proj)
    else:
        recorder.on_output(prefix + "ffn_gate", block.gate_proj)
        recorder.on_output(prefix + "ffn_up", block.up_proj)
    recorder.on_input(prefix + "ffn_act", block.down_proj)
    recorder.on_output(prefix + "ffn_out", block.down_proj)


def on_experts(recorder: Recorder, prefix: str, block: Any) -> None:
    """transformers runs one expert after another, with two products for each."""
    products: list[tuple[Tensor, Tensor]] = []

    def regroup(_: Any, inputs: Any, __: Any) -> None:
        rows, chosen, weights = inputs
        # An expert takes its tokens by their place among the choices, and then in order.
        places, tokens = torch.unravel_index(
            chosen.T.flatten().argsort(stable=True), chosen.T.shape
        )
        if not products or not torch.cat([it for it, _ in products[::2]]).allclose(
            rows[tokens], rtol=0, atol=0, equal_nan=True
        ):
            raise InputError("this version of transformers runs experts in a way that is not known")
        gate, up = torch.cat([it for _, it in products[::2]]).chunk(2, -1)
        act, out = (torch.cat(side) for side in zip(*products[1::2], strict=True))
        rising = chosen.argsort(stable=True)
        order = (tokens * chosen.shape[1] + rising.argsort()[tokens, places]).argsort()
        for name, values in {"gate": gate, "up": up, "act": act, "out": out}.items():
            recorder.keep(f"{prefix}expert_{name}", values[order])
        recorder.keep(prefix + "experts", chosen.gather(1, rising))
        recorder.keep(prefix + "expert_weights", weights.gather(1, rising))

    def hear(output: Tensor, rows: Tensor, *_: Any) -> None:
        products.append((rows, output))

    recorder.on_output(prefix + "router", child(block, "gate", "router"))
    recorder.on_calls(block.experts, torch.nn.functional, "linear", hear)
    recorder.enter_context(block.experts.register_forward_hook(regroup))
    recorder.on_output(prefix + "ffn_out", block)


def on_layer(recorder: Recorder, prefix: str, layer: Any) -> None:
    recorder.on_output(prefix + "attn_norm", child(layer, "input_layernorm", "norm"))
    recorder.on_output(prefix + "resid_post", layer)
    if hasattr(layer, "self_attn"):
        on_attention(recorder, prefix, layer.self_attn)
    else:
        on_state_space(recorder, prefix, child(layer, "mamba", "mixer"))
    if (block := child(layer, "mlp", "feed_forward")) is None:
        return
    norm = child(layer, "pre_feedforward_layernorm", "pre_ff_layernorm", "post_attention_layernorm")
    recorder.on_input(prefix + "resid_mid", norm)
    recorder.on_output(prefix + "ffn_norm", norm)
    (on_experts if hasattr(block, "experts") else on_dense)(recorder, prefix, block)
    if hasattr(layer, "post_feedforward_layernorm"):
        recorder.on_output(prefix + "attn_out_norm", layer.post_attention_layernorm)
        recorder.on_output(prefix + "ffn_out_norm", layer.post_feedforward_layernorm)


def record(
    model: Any, tokens: list[int], positions: list[int] | None = None, precision: str = "f32"
) -> dict[str, Tensor]:
    """Every hook as `[tokens, width]`. The model's weights are cast to `precision`."""
    # Casting the whole model would round RoPE's frequencies too, which loading it does not.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPES[precision])
    ids, body = torch.tensor([tokens]), model.base_model
    with torch.no_grad(), Recorder(len(tokens)) as recorder:
        recorder.on_input("embed", body.layers[0])
        recorder.on_output("final_norm", child(body, "norm", "norm_f", "final_layernorm"))
        for index, layer in enumerate(body.layers):
            on_layer(recorder, f"layers.{index}.", layer)
        output = model(
            input_ids=ids,
            position_ids=torch.tensor([positions or list(range(len(tokens)))]),
            # Without a mask, a jump in the positions is taken for the start of another sequence.
            attention_mask=torch.ones_like(ids),
            use_cache=False,
        )
        recorder.keep("logits", output.logits)
    return recorder.hooks
