"""Mistakes that can be made in any model, to see whether one gives an engine's wrong values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

Mistake = Callable[[Any, ExitStack], None]
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": F.silu,
    "GELU in its tanh form": partial(F.gelu, approximate="tanh"),
    "the exact GELU": F.gelu,
    "GELU in its sigmoid form": lambda x: x * torch.sigmoid(1.702 * x),
    "ReLU": torch.relu,
    "ReLU squared": lambda x: torch.relu(x).square(),
    "a plain sigmoid": torch.sigmoid,
    "left out": torch.clone,
}


def scale_biases(factor: float, model: Any, stack: ExitStack) -> None:
    for module in model.modules():
        if isinstance(bias := getattr(module, "bias", None), torch.nn.Parameter):
            stack.callback(setattr, bias, "data", bias.data)
            bias.data = bias.data * factor


def norms_of(model: Any) -> list[Any]:
    return [it for it in model.modules() if "norm" in type(it).__name__.lower()]


def set_epsilon(epsilon: float, model: Any, stack: ExitStack) -> None:
    for norm in norms_of(model):
        for name in ["eps", "variance_epsilon"]:
            if hasattr(norm, name):
                stack.enter_context(patch.object(norm, name, epsilon))


def change_norm_weights(change: Callable[[Tensor], Tensor], model: Any, stack: ExitStack) -> None:
    for norm in norms_of(model):
        if isinstance(weight := getattr(norm, "weight", None), torch.nn.Parameter):
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = change(weight.data)


# By what a step must hold for them to matter. Each text completes "… matches when".
MISTAKES: dict[str, dict[str, Mistake]] = {
    "bias": {
        "the bias is dropped": partial(scale_biases, 0.0),
        "the bias is added twice": partial(scale_biases, 2.0),
    },
    "norm": {
        "the norm's epsilon is 1e-5": partial(set_epsilon, 1e-5),
        "the norm's epsilon is 1e-6": partial(set_epsilon, 1e-6),
        "the norm has no epsilon": partial(set_epsilon, 0.0),
        "1 is added to the norm's weights, as Gemma does, once too often": partial(
            change_norm_weights, lambda weight: weight + 1
        ),
        "the norm's weights lack the 1 that should be added to them": partial(
            change_norm_weights, lambda weight: weight - 1
        ),
    },
}


# A replay puts one of these in the place of the model's own.
OTHER_ACTIVATIONS = {f"the activation is {name}": it for name, it in FUNCTIONS.items()}


def mistakes_for(holds: set[str]) -> list[str]:
    texts = [text for kind in sorted(holds) for text in MISTAKES.get(kind, {})]
    return texts + list(OTHER_ACTIVATIONS) if "activation" in holds else texts


@contextmanager
def mistaken(model: Any, text: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in MISTAKES.values():
            if text in kind:
                kind[text](model, stack)
        yield
