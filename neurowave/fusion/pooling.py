"""Max pooling on a whole sequence."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from neurowave.kernels.dispatch import MIN_COMPILED_SIZE

MAX_WINDOW_SIZE = 4  # of the kernel, which unrolls its window


def apply_max_pool(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **options: Any
) -> Tensor:
    """`F.max_pool2d`, on a batch. The `options` have no effect where its windows tile `x`."""
    size = kernel_size if isinstance(kernel_size, int) else kernel_size[0]
    settings = (kernel_size, size), (stride or size, size), (padding, 0), (dilation, 1)
    is_tiling = 1 < size <= MAX_WINDOW_SIZE and all(
        value in (expected, (expected,) * 2) for value, expected in settings
    )
    is_large = x.is_cpu and x.dtype == torch.float32 and x.numel() >= MIN_COMPILED_SIZE
    if is_tiling and is_large and x.is_contiguous(memory_format=torch.channels_last):
        from neurowave.kernels.cpu.max_pool import pool_maxima  # imports Numba

        if (y := pool_maxima(x, size)) is not None:
            return y
    return F.max_pool2d(x, kernel_size, stride, padding, dilation, **options)
