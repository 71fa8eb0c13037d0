"""Where each hook is found in a transformers model. No arithmetic of the model is restated here."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from families import Family, family_of
from problems import InputError
from recorder import Recorder

DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def inputs_of(projection: Any) -> int:
    return int(projection.nx if isinstance(projection, Conv1D) else projection.in_features)


def outputs_of(projection: Any) -> int:
    return int(projection.nf if isinstance(projection, Conv1D) else projection.out_features)


def on_attention(recorder: Recorder, prefix: str, family: Family, layer: Any) -> None:
    attention = family.find_parent(layer, "attn_output")
    output = family.find(layer, "attn_output")
    if fused := family.find(layer, "attn_qkv"):
        queries = inputs_of(output)
        keys = (outputs_of(fused) - queries) // 2
        groups = attention.config.num_attention_heads if family.fuses_by_head else 1
        recorder.on_parts(prefix, {"q": queries, "k": keys, "v": keys}, fused, groups)
    else:
        for name in "qkv":
            recorder.on_output(prefix + name, family.find(layer, f"attn_{name}"))
    recorder.on_input(prefix + "attn", output)
    recorder.on_output(prefix + "attn_out", output)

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
        if norm := getattr(mixer, f"{name}_layernorm", None):
            recorder.on_output(f"{prefix}ssm_{name}_norm", norm)
    recorder.on_input(prefix + "ssm_scan", mixer.out_proj)
    recorder.on_output(prefix + "ssm_out", mixer.out_proj)

    def hear(_: Tensor, steps: Tensor) -> None:
        by_channel = steps.shape[1] == inner
        recorder.keep(prefix + "ssm_dt", steps.transpose(1, 2) if by_channel else steps)

    recorder.on_calls(mixer, torch.nn.functional, "softplus", hear)


def on_dense(recorder: Recorder, prefix: str, family: Family, layer: Any) -> None:
    up = family.find(layer, "ffn_up")
    down = family.find(layer, "ffn_down")
    if gate := family.find(layer, "ffn_gate"):
        recorder.on_output(prefix + "ffn_gate", gate)
    if outputs_of(up) == inputs_of(down):
        recorder.on_output(prefix + "ffn_up", up)
    else:
        recorder.on_parts(prefix, dict.fromkeys(["ffn_gate", "ffn_up"], inputs_of(down)), up)
    recorder.on_input(prefix + "ffn_act", down)
    recorder.on_output(prefix + "ffn_out", down)


def on_experts(recorder: Recorder, prefix: str, family: Family, layer: Any) -> None:
    """transformers runs one expert after another, with two products for each."""
    block = family.find_parent(layer, "ffn_gate_inp")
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

    recorder.on_output(prefix + "router", family.find(layer, "ffn_gate_inp"))
    recorder.on_calls(block.experts, torch.nn.functional, "linear", hear)
    recorder.enter_context(block.experts.register_forward_hook(regroup))
    recorder.on_output(prefix + "ffn_out", block)


def on_layer(recorder: Recorder, prefix: str, family: Family, layer: Any) -> None:
    recorder.on_output(prefix + "attn_norm", family.find(layer, "attn_norm"))
    recorder.on_output(prefix + "resid_post", layer)
    if family.find(layer, "attn_output"):
        on_attention(recorder, prefix, family, layer)
    else:
        on_state_space(recorder, prefix, family.find_parent(layer, "ssm_out"))
    if (norm := family.find(layer, "ffn_norm")) is None:
        return
    if not getattr(layer, "use_parallel_residual", False):
        recorder.on_input(prefix + "resid_mid", norm)
    recorder.on_output(prefix + "ffn_norm", norm)
    (on_dense if family.find(layer, "ffn_down") else on_experts)(recorder, prefix, family, layer)
    if last_norm := family.find(layer, "post_ffw_norm"):
        recorder.on_output(prefix + "attn_out_norm", family.find(layer, "post_attention_norm"))
        recorder.on_output(prefix + "ffn_out_norm", last_norm)


def on_learned_positions(recorder: Recorder, family: Family, body: Any, last: int) -> None:
    table = family.find(body, "position_embd")
    if last >= table.num_embeddings:
        raise InputError(
            f"found position {last}, but this model learned positions 0 to "
            f"{table.num_embeddings - 1} only; give fewer tokens, or lower --last-positions"
        )
    recorder.on_output("token_embed", family.find(body, "token_embd"))
    recorder.on_output("position_embed", table)


def record(
    model: Any, tokens: list[int], positions: list[int] | None = None, precision: str = "f32"
) -> dict[str, Tensor]:
    """Every hook as `[tokens, width]`. The model's weights are cast to `precision`."""
    # Casting the whole model would round RoPE's frequencies too, which loading it does not.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPES[precision])
    ids = torch.tensor([tokens])
    positions = positions or list(range(len(tokens)))
    family = family_of(model)
    layers = family.layers_of(model)
    with torch.no_grad(), Recorder(len(tokens)) as recorder:
        if "position_embd" in family.modules:
            on_learned_positions(recorder, family, model.base_model, max(positions))
        recorder.on_input("embed", layers[0])
        recorder.on_output("final_norm", family.find(model.base_model, "output_norm"))
        for index, layer in enumerate(layers):
            on_layer(recorder, f"layers.{index}.", family, layer)
        output = model(
            input_ids=ids,
            position_ids=torch.tensor([positions]),
            # Without a mask, a jump in the positions is taken for the start of another sequence.
            attention_mask=torch.ones_like(ids),
            use_cache=False,
        )
        recorder.keep("logits", output.logits)
    return recorder.hooks
