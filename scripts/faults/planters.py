"""Ways to plant a fault in a transformers model, which then goes on to compute with it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from families import family_of
from scripts.faults.fault import Fault

# Changes a model, and returns a context manager if more than the model must be put back.
Planter = Callable[[Any], Any]
ROPES = ["*.q_rope", "*.k_rope"]
GELU = torch.nn.GELU(approximate="tanh")


@dataclass
class TorchFault(Fault):
    plant: Planter = lambda _: None
    precision: str = "f32"
    # Which hooks go into the trace.
    recorded: str = "*"
    retokenize: Callable[[list[int]], list[int]] = field(default=lambda tokens: tokens)
    # Factors for some weights of the model itself, on both sides, to make its values large.
    amplified: dict[str, float] = field(default_factory=dict)


def module(model: Any, layer: int, path: str) -> Any:
    return family_of(model).layers_of(model)[layer].get_submodule(path)


def output_of(layer: int, path: str, change: Callable[[Tensor], Tensor]) -> Planter:
    def plant(model: Any) -> None:
        module(model, layer, path).register_forward_hook(lambda _, __, out: change(out))

    return plant


def parameter_of(layer: int, path: str, change: Callable[[Tensor], Tensor]) -> Planter:
    def plant(model: Any) -> None:
        parameter = module(model, layer, "").get_parameter(path)
        parameter.data = change(parameter.data).contiguous()

    return plant


def attribute_of(layer: int, path: str, name: str, value: Any) -> Planter:
    return lambda model: setattr(module(model, layer, path), name, value)


def argument_of(layers: range, name: str, change: Callable[[Any, dict[str, Any]], Any]) -> Planter:
    """Replaces one of the keyword arguments that some layers are called with."""

    def plant(model: Any) -> None:
        def replace(_: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
            return arguments, keywords | {name: change(model, keywords)}

        for layer in layers:
            module(model, layer, "").register_forward_pre_hook(replace, with_kwargs=True)

    return plant


def angles(layers: range, make: Callable[[Tensor, Tensor], Tensor]) -> Planter:
    """`make` gets a column of positions and the row of frequencies."""

    def embeddings(model: Any, keywords: dict[str, Any]) -> tuple[Tensor, Tensor]:
        halves = make(keywords["position_ids"][..., None].float(), model.model.rotary_emb.inv_freq)
        both = torch.cat([halves, halves], -1).float()
        return both.cos(), both.sin()

    return argument_of(layers, "position_embeddings", embeddings)


def visibility(layer: int, sees: Callable[[Tensor, Tensor], Tensor]) -> Planter:
    def mask(_: Any, keywords: dict[str, Any]) -> Tensor:
        index = torch.arange(keywords["position_ids"].shape[1])
        return torch.where(sees(index[:, None], index), 0.0, -torch.inf)[None, None]

    return argument_of(range(layer, layer + 1), "attention_mask", mask)


def together(*planters: Planter) -> Planter:
    def plant(model: Any) -> None:
        for planter in planters:
            planter(model)

    return plant
