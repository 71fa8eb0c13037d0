"""Faults in experts and in state-space layers."""

import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from scripts.faults.planters import (
    Planter,
    TorchFault,
    attribute_of,
    module,
    output_of,
    parameter_of,
)

Routing = tuple[Tensor, Tensor, Tensor]


def routing(change: Callable[[Tensor, Tensor, Tensor], Routing], path: str = "mlp.gate") -> Planter:
    """`change` gets the scores, the weights and the experts of layer 1."""

    def plant(model: Any) -> None:
        module(model, 1, path).register_forward_hook(lambda _, __, output: change(*output))

    return plant


def ranked(merit: Callable[[Tensor], Tensor], skip: int = 0) -> Planter:
    """Chooses by another merit, or passes over some of the best; the weights follow the choice."""

    def change(scores: Tensor, _: Tensor, right: Tensor) -> Routing:
        chosen = merit(scores).topk(right.shape[1] + skip).indices[:, skip:]
        return scores, scores.gather(1, chosen).softmax(-1), chosen

    return routing(change)


def unweighted(model: Any) -> None:
    experts = module(model, 1, "mlp.experts")
    forward = experts.forward
    experts.forward = lambda rows, chosen, weights: forward(rows, chosen, torch.ones_like(weights))


def function(name: str, wrap: Callable[..., Tensor]) -> Planter:
    """Replaces a function of the model's module; `wrap` gets the right one first."""

    def plant(model: Any) -> Any:
        modeling = sys.modules[type(model).__module__]
        right = getattr(modeling, name)
        return patch.object(modeling, name, lambda *given, **named: wrap(right, *given, **named))

    return plant


def in_chunks(convolve: Callable[..., Tensor], rows: Tensor, *rest: Any, **named: Any) -> Tensor:
    return torch.cat([convolve(chunk, *rest, **named) for chunk in rows.split(16, -1)], -1)


def forgetful(scan: Callable[..., Tensor], *given: Tensor, **named: Any) -> Tensor:
    """Starts again after 20 tokens. The time steps are heard once, for all tokens."""
    rows, steps, rates, b, c = given
    steps = torch.nn.functional.softplus(steps + named["delta_bias"][:, None])
    parts = [
        scan(rows[..., part], steps[..., part], rates, b[..., part], c[..., part], named["D"], gate)
        for part in [slice(20), slice(20, None)]
        for gate in [named["z"][..., part]]
    ]
    return torch.cat(parts, -1)


def mixer_parameter(name: str, change: Callable[[Tensor], Tensor]) -> Planter:
    def plant(model: Any) -> None:
        parameter = model.backbone.layers[1].mixer.get_parameter(name)
        parameter.data = change(parameter.data).contiguous()

    return plant


CHOICE, WEIGHTS = ["layers.1.experts"], ["layers.1.expert_weights"]
CONV, SCAN = ["layers.1.ssm_conv"], ["layers.1.ssm_scan"]

# fmt: off
BLOCK_FAULTS = [
    TorchFault("Experts' weights not renormalised", "qwen3-moe", WEIGHTS, "not renormalised",
               attribute_of(1, "mlp.gate", "norm_topk_prob", False)),
    TorchFault("Jamba's weights renormalised, as Mixtral's are", "jamba", WEIGHTS,
               "which this model does not do",
               routing(lambda scores, weights, chosen: (scores, weights / weights.sum(-1, True),
                                                        chosen), "feed_forward.router")),
    TorchFault("Experts sorted the wrong way", "mixtral", CHOICE, "lowest scores",
               ranked(torch.neg)),
    TorchFault("The best expert passed over", "qwen3-moe", CHOICE, None, ranked(torch.clone, 1)),
    TorchFault("Experts chosen from scores rounded to eighths", "qwen3-moe", CHOICE, None,
               ranked(lambda scores: (8 * scores).round())),
    TorchFault("Experts loaded in the order of their names", "qwen3-moe", ["layers.1.expert_out"],
               "10 before 2", parameter_of(1, "mlp.experts.down_proj",
                                           lambda it: it[sorted(range(12), key=str)])),
    TorchFault("Mixtral's w1 and w3 swapped", "mixtral",
               ["layers.1.expert_gate", "layers.1.expert_up"], "weights of layers.1.expert_up",
               parameter_of(1, "mlp.experts.gate_up_proj", lambda it: it.roll(20, 1))),
    TorchFault("Experts' outputs added without weights", "mixtral", ["layers.1.ffn_out"],
               "without their weights", unweighted),
    TorchFault("Weights not renormalised, in a trace without routing", "qwen3-moe",
               ["layers.1.ffn_out"], None, attribute_of(1, "mlp.gate", "norm_topk_prob", False),
               recorded="*.ffn_*"),
    TorchFault("The convolution's taps reversed", "mamba", CONV, "reverse order",
               mixer_parameter("conv1d.weight", lambda taps: taps.flip(-1))),
    TorchFault("The convolution's history lost between chunks", "mamba", ["*.ssm_conv"],
               "between chunks of 16", function("causal_conv1d_fn", in_chunks)),
    TorchFault("The scan's state lost", "mamba", ["*.ssm_scan"], "lost before token 20",
               function("mamba_selective_scan", forgetful)),
    TorchFault("-exp applied to A twice", "mamba", SCAN, "applied to A twice",
               mixer_parameter("A_log", lambda log: -log.exp())),
    TorchFault("The skip connection dropped", "mamba-biased", SCAN, "D, is dropped",
               mixer_parameter("D", torch.zeros_like)),
    TorchFault("The time step's bias added twice", "mamba", ["layers.1.ssm_dt"], "added twice",
               mixer_parameter("dt_proj.bias", lambda bias: 2 * bias)),
    TorchFault("B's norm 1% too large", "jamba", ["layers.2.ssm_b_norm"], "scale of 1.01",
               output_of(2, "mamba.b_layernorm", lambda rows: 1.01 * rows)),
]
# fmt: on
