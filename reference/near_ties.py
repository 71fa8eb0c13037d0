"""Measures how near a run came to choosing other experts or other entries."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from recording import record


class Margins(TorchFunctionMode):
    """Watches each top-k for the gap between the last score that is in and the first left out."""

    smallest = math.inf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk):
            count, falling = result[0].shape[-1], args[0].sort(descending=True).values
            if count < falling.shape[-1]:
                # Two masked scores differ by NaN.
                gaps = (falling[..., count - 1] - falling[..., count]).nan_to_num(math.inf)
                self.smallest = min(self.smallest, float(gaps.min()))
        return result


def smallest_margin(model: Any, tokens: list[int], positions: list[int] | None) -> float:
    margins = Margins()
    with margins:
        record(model, tokens, positions)
    return margins.smallest
