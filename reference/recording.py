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
LAYER_INPUTS = {
    "attn": "self_attn.o_proj",
    "resid_mid": "post_attention_layernorm",
    "ffn_act": "mlp.down_proj",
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

    def on_layer_start(self, index: int, layer: Any) -> Any:
        return layer.register_forward_pre_hook(lambda *_: setattr(self, "layer", index))

    def on_rotation(self, model: Any) -> Any:
        """The rotation is a function, not a module, so it is wrapped where the model finds it."""
        modeling = sys.modules[type(model).__module__]
        rotate = modeling.apply_rotary_pos_emb

        def rotate_and_keep(*arguments: Any, **keywords: Any) -> Any:
            rotated = rotate(*arguments, **keywords)
            for name, heads in zip(["q_rope", "k_rope"], rotated, strict=True):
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
                attach(self.on_layer_start(index, layer))
                for name, module in LAYER_OUTPUTS.items():
                    attach(self.on_output(f"layers.{index}.{name}", layer.get_submodule(module)))
                for name, module in LAYER_INPUTS.items():
                    attach(self.on_input(f"layers.{index}.{name}", layer.get_submodule(module)))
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
