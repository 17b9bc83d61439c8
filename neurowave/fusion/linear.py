"""Linear and convolutional layers on a whole sequence.

A linear layer on spikes only sums the weights that they select. Otherwise its backward pass is oneDNN's for a 1x1
convolution, which on AMD's processors with AVX-512 is up to twice as fast as MKL's matrix products. The forward pass
always keeps `F.linear`'s order of summation, since another could change a spike.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MIN_WIDTH, MIN_MAC_COUNT = 64, 2**24  # below either, reordering the weights for oneDNN takes longer than it saves
MIN_SPIKE_ROW_COUNT, MIN_SPIKE_WIDTH = 256, 16  # below either, the same holds for the kernels on spikes
_PLAIN_TYPES = Tensor, nn.Parameter
_REGISTER_VALUES = 16  # float32 values in the widest SIMD register


def to_convolution_layout(samples: Tensor, kernel_size: Sequence[int], stride: Sequence[int], groups: int) -> Tensor:
    """On the CPU, channels-last, except for a strided 1x1 convolution whose groups' channels fill no register.

    There, oneDNN's backward pass overruns a buffer. On CUDA, PyTorch 2.11's gradient of padded average pooling is wrong
    in that layout, which any later operator could inherit.
    """
    if not samples.is_cpu:
        return samples
    overruns = max(kernel_size) == 1 and max(stride) > 1 and samples.shape[1] // groups < _REGISTER_VALUES
    # Unlike `contiguous`, `to` marks one channel too.
    return samples.to(memory_format=torch.contiguous_format if overruns else torch.channels_last)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_float32 = all(
        value is None or (type(value) in _PLAIN_TYPES and value.dtype == torch.float32) for value in (x, weight, bias)
    )
    is_valid = x.dim() > 1 and weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    is_supported = x.is_cpu and is_float32 and is_valid and not torch.is_autocast_enabled("cpu")
    if is_supported and x.numel() * len(weight) >= MIN_MAC_COUNT:
        rows = x.flatten(0, -2)
        bits = _pack_input(rows, weight)
        if bits is not None or (min(weight.shape) >= MIN_WIDTH and torch.backends.mkl.is_available()):
            return _Linear.apply(rows, weight, bias, bits, len(x)).unflatten(0, x.shape[:-1])
    return F.linear(x, weight, bias)


def _pack_input(rows: Tensor, weight: Tensor) -> Any:
    """Their bits, or None if the dense product must run. It also spreads a weight that is not finite."""
    if len(rows) < MIN_SPIKE_ROW_COUNT or len(weight) < MIN_SPIKE_WIDTH or not weight.detach().sum().isfinite():
        return None
    return _import_kernels().pack_spikes(rows)


def _import_kernels() -> Any:
    return import_module("neurowave.kernels.cpu.spike_products")  # imports Numba


def _to_feature_maps(rows: Tensor, step_count: int) -> Tensor:
    """Channels-last, with a pixel for each row. On one thread, PyTorch would not give oneDNN a single feature map."""
    return rows.contiguous().view(step_count, 1, -1, rows.shape[1]).permute(0, 3, 1, 2)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, bits: Any, step_count: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.bits, ctx.step_count = bits, step_count
        return (
            F.linear(x, weight, bias) if bits is None else _import_kernels().apply_spike_linear(x, bits, weight, bias)
        )

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_gradient = ctx.saved_tensors, ctx.needs_input_grad
        if ctx.bits is not None and not torch.is_grad_enabled():
            multiply_transposed = _import_kernels().multiply_transposed_spikes
            return (
                grad_output @ weight if needs_gradient[0] else None,
                multiply_transposed(ctx.bits, x.shape[1], grad_output).T if needs_gradient[1] else None,
                grad_output.sum(0) if needs_gradient[2] else None,
                None,
                None,
            )
        grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            _to_feature_maps(grad_output, ctx.step_count),
            _to_feature_maps(x, ctx.step_count),
            weight[..., None, None],
            bias_sizes=[len(weight)],
            stride=[1, 1],
            padding=[0, 0],
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=1,
            output_mask=list(needs_gradient[:3]),
        )
        return (
            grad_x.permute(0, 2, 3, 1).reshape(x.shape) if needs_gradient[0] else None,
            grad_weight.reshape(weight.shape) if needs_gradient[1] else None,
            grad_bias if needs_gradient[2] else None,
            None,
            None,
        )
