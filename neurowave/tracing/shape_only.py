"""Skips the arithmetic of large operators while tracing. A model may not branch on values, so only shapes matter."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurowave.utils.torch_internals import get_schema

MIN_VALUE_COUNT = 2**14  # a smaller operator runs faster than its shape is inferred
# PyTorch's shape inference imports its compiler, which takes as long as operators on about this many values.
WARM_UP_VALUE_COUNT = 2**26

_value_count = 0  # of the large operators of this process


def run_on_shapes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the result of `operator`. A large float32 result is zeros, whose pages are allocated only on write."""
    global _value_count
    first = args[0][0] if args and isinstance(args[0], list | tuple) and args[0] else next(iter(args), None)
    if not (isinstance(first, Tensor) and first.is_cpu and first.numel() >= MIN_VALUE_COUNT):
        return operator(*args, **kwargs)
    _value_count += first.numel()
    if _value_count > WARM_UP_VALUE_COUNT and (
        shape := _infer_shape(operator, _create_cache_key(args), _create_cache_key(tuple(kwargs.items())))
    ):
        return torch.from_numpy(np.zeros(shape, np.float32))
    return operator(*args, **kwargs)


def _create_cache_key(argument: Any) -> Any:
    """Return a hashable form of `argument`, in which each tensor is replaced by its shape and dtype."""
    if isinstance(argument, Tensor):
        return Tensor, argument.shape, argument.dtype
    return tuple(map(_create_cache_key, argument)) if isinstance(argument, list | tuple) else argument


def _create_meta_argument(description: Any) -> Any:
    if not isinstance(description, tuple):
        return description
    if description and description[0] is Tensor:
        return torch.empty(description[1], dtype=description[2], device="meta")
    return [_create_meta_argument(item) for item in description]


@lru_cache(maxsize=4096)
def _infer_shape(operator: Any, args: Any, kwargs: Any) -> torch.Size | None:
    """Return the result's shape if it is one new float32 tensor whose shape is inferable, and otherwise None."""
    if any(argument.alias_info for argument in get_schema(operator).arguments) or any(
        name in operator.name() for name in ("clone", "dropout")
    ):  # these may carry a state
        return None
    try:
        result = operator(*_create_meta_argument(args), **dict(_create_meta_argument(kwargs)))
    except (RuntimeError, LookupError, ValueError, TypeError):  # the real call gives the result, or the real error
        return None
    return result.shape if isinstance(result, Tensor) and result.dtype == torch.float32 else None
