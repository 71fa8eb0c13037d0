"""Listens to a transformers model as it runs. No arithmetic of the model is restated here."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

# Hooks by the module, inside a layer, whose output or input they are.
LAYER_OUTPUTS = {
    "attn_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_out": "mlp.down_proj",
    "resid_post": "",
}
WITH_OUTPUT_NORMS = {
    "attn_out_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_out_norm": "post_feedforward_layernorm",
}
LAYER_INPUTS = {"attn": "self_attn.o_proj", "ffn_act": "mlp.down_proj"}


def fused_outputs(layer: Any) -> dict[str, dict[str, int]]:
    """For each module that stacks several projections, their hooks and widths."""
    if not hasattr(layer.self_attn, "qkv_proj"):
        return {}
    queries, inner = layer.self_attn.o_proj.in_features, layer.mlp.down_proj.in_features
    keys = (layer.self_attn.qkv_proj.out_features - queries) // 2
    return {
        "self_attn.qkv_proj": {"q": queries, "k": keys, "v": keys},
        "mlp.gate_up_proj": {"ffn_gate": inner, "ffn_up": inner},
    }


class Recorder:
    def __init__(self) -> None:
        self.hooks: dict[str, torch.Tensor] = {}
        self.layer = 0

    def keep(self, name: str, value: Any) -> None:
        batch = value[0] if isinstance(value, tuple) else value
        self.hooks[name] = batch[0].flatten(1).to(torch.float32, copy=True).contiguous()

    def on_output(self, name: str, module: Any) -> Any:
        return module.register_forward_hook(lambda _, __, output: self.keep(name, output))

    def on_input(self, name: str, module: Any) -> Any:
        return module.register_forward_pre_hook(lambda _, inputs: self.keep(name, inputs))

    def on_parts(self, prefix: str, widths: dict[str, int], module: Any) -> Any:
        def keep_parts(_: Any, __: Any, output: Any) -> None:
            for name, part in zip(widths, output.split(list(widths.values()), -1), strict=True):
                self.keep(prefix + name, part)

        return module.register_forward_hook(keep_parts)

    def on_layer(self, index: int, layer: Any) -> Iterator[Any]:
        prefix, fused = f"layers.{index}.", fused_outputs(layer)
        has_output_norms = hasattr(layer, "pre_feedforward_layernorm")
        outputs = LAYER_OUTPUTS | (WITH_OUTPUT_NORMS if has_output_norms else {})
        yield self.on_layer_start(index, layer)
        for module, widths in fused.items():
            yield self.on_parts(prefix, widths, layer.get_submodule(module))
        for name, module in outputs.items():
            if not any(name in widths for widths in fused.values()):
                yield self.on_output(prefix + name, layer.get_submodule(module))
        for name, module in (LAYER_INPUTS | {"resid_mid": outputs["ffn_norm"]}).items():
            yield self.on_input(prefix + name, layer.get_submodule(module))

    def on_layer_start(self, index: int, layer: Any) -> Any:
        return layer.register_forward_pre_hook(lambda *_: setattr(self, "layer", index))

    def on_rotation(self, model: Any) -> Any:
        """The rotation is a function, not a module, so it is wrapped where the model finds it."""
        modeling = sys.modules[type(model).__module__]
        rotate = modeling.apply_rotary_pos_emb

        def rotate_and_keep(*arguments: Any, **keywords: Any) -> Any:
            rotated = rotate(*arguments, **keywords)
            kept = dict(zip(["q_rope", "k_rope"], rotated, strict=True))
            # Families order the axes differently at these norms, but alike here.
            if hasattr(model.model.layers[0].self_attn, "q_norm"):
                kept |= {"q_norm": arguments[0], "k_norm": arguments[1]}
            for name, heads in kept.items():
                self.keep(f"layers.{self.layer}.{name}", heads.transpose(1, 2))
            return rotated

        return patch.object(modeling, "apply_rotary_pos_emb", rotate_and_keep)

    @contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        with ExitStack() as stack:
            attach = stack.enter_context
            attach(self.on_rotation(model))
            attach(self.on_input("embed", model.model.layers[0]))
            attach(self.on_output("final_norm", model.model.norm))
            for index, layer in enumerate(model.model.layers):
                for handle in self.on_layer(index, layer):
                    attach(handle)
            yield


def record(
    model: Any, tokens: list[int], positions: list[int] | None = None, precision: str = "f32"
) -> dict[str, torch.Tensor]:
    """Every hook as `[tokens, width]`. The model's weights are cast to `precision`."""
    # Casting the whole model would round RoPE's frequencies too, which loading it does not.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPES[precision])
    ids = torch.tensor([tokens])
    recorder = Recorder()
    with torch.no_grad(), recorder.attached(model):
        output = model(
            input_ids=ids,
            position_ids=torch.tensor([positions or list(range(len(tokens)))]),
            # Without a mask, a jump in the positions is taken for the start of another sequence.
            attention_mask=torch.ones_like(ids),
            use_cache=False,
        )
    recorder.keep("logits", output.logits)
    return recorder.hooks
