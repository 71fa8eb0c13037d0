"""Arrays from NumPy, torch or lists.

The package imports NumPy only where it is used, since the command starts by importing the package.
"""

from __future__ import annotations

import operator
import sys
from typing import TYPE_CHECKING, Any

from ._errors import ArgumentError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[np.float32]
else:
    Array = Any


def is_torch(value: object, class_of: str) -> bool:
    """Whether it is an instance of such a class as "nn.Module". It does not import torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, operator.attrgetter(class_of)(torch))


def to_numpy(value: Any) -> NDArray[Any]:
    """Floats that NumPy lacks, such as bf16, become f32, which holds them exactly."""
    import numpy as np

    if is_torch(value, "Tensor"):
        value = value.detach().cpu()
        is_usual = str(value.dtype) in ("torch.float16", "torch.float32", "torch.float64")
        value = (value.float() if value.is_floating_point() and not is_usual else value).numpy()
    array: NDArray[Any] = np.asarray(value)
    # As ml_dtypes defines them, for JAX.
    is_other_float = array.dtype.name.startswith(("bfloat", "float8"))
    return array.astype(np.float32) if is_other_float else array


def numbers_in(value: object) -> NDArray[Any] | None:
    """None unless it is one array of real numbers."""
    try:
        array = to_numpy(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.dtype.kind in "fiub" else None


def to_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def token_ids(tokens: Any, expected: str = "one list of token ids") -> list[int]:
    """One sequence, which may be a batch of one."""
    tokens = to_list(tokens)
    try:
        listed = [to_list(token) for token in tokens]
        is_batch = len(listed) == 1 and isinstance(listed[0], (list, tuple))
        listed = list(listed[0]) if is_batch else listed
        ids = None if bool in map(type, listed) else [operator.index(token) for token in listed]
    except TypeError:
        ids = None
    if ids is None or isinstance(tokens, bytes) or any(not 0 <= it < 2**32 for it in ids):
        raise ArgumentError(f"found {tokens!r:.100}, expected {expected}")
    return ids
