"""Runs a model with an engine's values put in place, and keeps what each step makes of them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from arithmetic import Arithmetic
from listener import Listener, Site
from problems import InputError
from steps import ACTIVATIONS, Step, is_activation

# Attention's weights grow with the square of the tokens.
LONGEST_WITH_WEIGHTS = 256


def as_rows(tensor: Tensor, token_axis: int) -> Tensor:
    return tensor.movedim(token_axis, 0).reshape(tensor.shape[token_axis], -1)


class Replay(Listener):
    """`values` replace the outputs of steps, once those are kept.

    With a `seed`, each value is first moved by up to one rounding, so that errors fall anew.
    """

    def __init__(
        self,
        model: Any,
        steps: list[Step],
        precision: str,
        values: Mapping[str, Tensor] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(model)
        self.steps = {step.site: step for step in steps}
        self.choices = {site: (it, axis, k) for it in steps for site, axis, k in it.choices}
        self.arithmetic = Arithmetic(precision)
        self.values = values or {}
        self.random = None if seed is None else torch.Generator().manual_seed(seed)
        self.activation: Callable[[Tensor], Tensor] | None = None
        self.length = 0
        self.outputs: dict[str, Tensor] = {}
        # For each choice of experts: its step, how many are taken, and each token's scores.
        self.scores: dict[Site, tuple[Step, int, Tensor]] = {}

    def record(self, tokens: list[int], positions: list[int] | None) -> dict[str, Tensor]:
        """Each step's output as `[tokens, width]`, in the order of execution."""
        self.length = len(tokens)
        try:
            with self.arithmetic.weights_of(self.model):
                self.run(torch.tensor([tokens]), positions)
        except (IndexError, RuntimeError, TypeError, ValueError) as cause:
            raise InputError(
                f"transformers cannot run this model on these {len(tokens)} tokens in "
                f"{self.arithmetic.precision} ({cause}); check that they fit its context"
            ) from cause
        return self.outputs

    def compute(self, op: str, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if self.activation and op in ACTIVATIONS:
            return self.activation(arguments[0])
        return self.arithmetic.compute(op, function, arguments, keywords)

    def has_rows(self, tensor: Tensor, axis: int) -> bool:
        return axis < tensor.ndim and tensor.shape[axis] == self.length

    def hear(self, site: Site, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        call = self.calls[-1]
        if self.activation and site.op == "output" and is_activation(call.module):
            tensor = self.activation(call.inputs[0])
        step = self.steps.get(site)
        is_too_large = step and step.is_square and self.length > LONGEST_WITH_WEIGHTS
        if step and self.has_rows(tensor, step.token_axis) and not is_too_large:
            tensor = self.keep_and_replace(step, tensor)
        if (choice := self.choices.get(site)) and self.has_rows(tensor, choice[1]):
            scores = tensor.movedim(choice[1], 0).reshape(self.length, -1, tensor.shape[-1])
            self.scores[site] = (choice[0], choice[2], scores.to(torch.float64, copy=True))
        return tensor

    def keep_and_replace(self, step: Step, tensor: Tensor) -> Tensor:
        rows = as_rows(tensor, step.token_axis)
        self.outputs[step.name] = rows.to(torch.float32, copy=True).contiguous()
        new = self.values.get(step.name, rows)
        if self.random is not None and not step.is_table:
            unit = torch.finfo(self.arithmetic.dtype).eps / 2
            new = new * (1 + unit * (2 * torch.rand(new.shape, generator=self.random).double() - 1))
        if new is rows:
            return tensor
        replaced = torch.empty_like(tensor)
        by_token = replaced.movedim(step.token_axis, 0)
        by_token.copy_(new.reshape(by_token.shape))
        return replaced


def near_ties(exact: Replay, rounded: Replay) -> dict[str, list[int]]:
    """For each step that chooses experts, the tokens whose choice rounding could tip."""
    unit = torch.finfo(rounded.arithmetic.dtype).eps / 2
    found: dict[str, set[int]] = {}
    for site, (step, taken, scores) in exact.scores.items():
        if taken < scores.shape[-1] and site in rounded.scores:
            best = scores.topk(taken + 1)
            moved = (rounded.scores[site][2] - scores).nan_to_num().abs().gather(-1, best.indices)
            doubt = 4 * (moved.amax(-1) + unit * best.values[..., -2].abs())
            is_near = (best.values[..., -2] - best.values[..., -1] <= doubt).any(-1)
            found.setdefault(step.name, set()).update(is_near.nonzero().flatten().tolist())
    return {name: sorted(tokens) for name, tokens in found.items()}
