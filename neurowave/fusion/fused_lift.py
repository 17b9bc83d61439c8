"""Norse's `Lift`, running each of its layers on all steps at once wherever that gives the same result."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from neurowave.fusion.fused_neurons import FusedNeurons
from neurowave.fusion.linear import apply_linear, to_convolution_layout
from neurowave.fusion.module_copy import FusedModuleMixin
from neurowave.fusion.pooling import apply_max_pool
from neurowave.kernels.dispatch import is_plain_tensor
from neurowave.utils.norse_import import norse
from neurowave.utils.torch_internals import has_hooks

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_SPATIAL = ("Conv", "ConvTranspose", "AvgPool", "MaxPool", "LPPool", "AdaptiveAvgPool", "AdaptiveMaxPool")
_ANY_RANK = (nn.Linear, nn.Identity, nn.Flatten, nn.Upsample, nn.GroupNorm, nn.ReLU, nn.GELU, nn.Sigmoid, nn.Tanh)

# Layers that treat each sample alone, and the minimum rank of an input whose first axis is the batch.
_BATCHED_RANK: dict[type, int] = {
    **{getattr(nn, f"{name}{rank}d"): rank + 2 for name in _SPATIAL for rank in (1, 2, 3)},
    **dict.fromkeys((nn.PixelShuffle, nn.PixelUnshuffle, nn.ZeroPad2d), 4),
    **dict.fromkeys((*_ANY_RANK, *_NORMS, *_DROPOUTS), 2),
}


def is_chain(module: Any) -> bool:
    """Whether it only passes each member's output to the next."""
    has_plain_forward = type(module).forward in (nn.Sequential.forward, norse.SequentialState.forward)
    return has_plain_forward and not getattr(module, "return_hidden", False) and "forward" not in vars(module)


def _is_fused_cell(module: Any) -> bool:
    return isinstance(module, FusedNeurons) and isinstance(module, norse.module.snn.SNNCell)


def is_fused_sequence(module: Any) -> bool:
    return isinstance(module, FusedNeurons) and isinstance(module, norse.module.snn.SNN)


def _iter_layers(module: Any) -> Iterator[nn.Module]:
    if is_chain(module) and not has_hooks(module):
        for member in module:
            yield from _iter_layers(member)
    else:
        yield module


def get_unsupported_reason(lift: Any) -> str | None:
    """Why a `Lift` must run all of its layers one step at a time, if it must."""
    for layer in _iter_layers(lift.lifted_module):
        name = type(layer).__name__
        if has_hooks(layer):
            return f"its {name} has hooks, which expect one step at a time"
        if not _is_fused_cell(layer) and (
            type(layer) not in _BATCHED_RANK
            or "forward" in vars(layer)
            or getattr(layer, "inplace", False)
            or getattr(layer, "return_indices", False)
            or getattr(layer, "start_dim", 1) < 1
        ):
            return f"its {name} is not known to give the same result on all steps at once"
    return None


def find_stepped_layers(lift: Any) -> list[nn.Module]:
    """Batch norm takes each step's own statistics, and dropout draws each step's own random numbers."""
    return [layer for layer in _iter_layers(lift.lifted_module) if isinstance(layer, _NORMS + _DROPOUTS)]


def can_reorder(lifts: list[Any]) -> bool:
    """Another order of steps and layers would reorder two dropouts' draws, or the updates of a norm used twice."""
    layers = [layer for lift in lifts for layer in find_stepped_layers(lift) if layer.training]
    return len({"random" if isinstance(layer, _DROPOUTS) else layer for layer in layers}) == len(layers)


def _must_step(layer: nn.Module) -> bool:
    if isinstance(layer, _NORMS):
        return layer.training or layer.running_mean is None
    return isinstance(layer, _DROPOUTS) and layer.training


def run_over_time(layer: Any, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    if _is_fused_cell(layer):
        if result := layer.forward_sequence(x, state):
            return result
        outputs = []
        for step in x.unbind():
            output, state = layer(step, state)
            outputs.append(output)
        return torch.stack(outputs), state
    if is_chain(layer):
        state = [None] * len(layer) if state is None else state
        for index, member in enumerate(layer):
            x, next_state = run_over_time(member, x, state[index])
            state[index] = next_state
        return x, state if isinstance(layer, norse.SequentialState) else None
    if _must_step(layer) or x.dim() <= _BATCHED_RANK[type(layer)]:
        # Dropout's draws follow the memory layout. Indexing would give each step's gradient a sequence of 0s.
        return torch.stack([layer(step) for step in x.contiguous().unbind()]), None
    if isinstance(layer, nn.Linear):
        return apply_linear(x, layer.weight, layer.bias), None
    samples = x.flatten(0, 1)
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        samples = to_convolution_layout(samples, layer.kernel_size, layer.stride, layer.groups)
    if isinstance(layer, nn.MaxPool2d):
        settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        return apply_max_pool(samples, *settings, ceil_mode=layer.ceil_mode).unflatten(0, x.shape[:2]), None
    return layer(samples).unflatten(0, x.shape[:2]), None


class FusedLift(FusedModuleMixin):
    lifted_module: nn.Module
    is_stateful: bool

    def forward_fused(self, x: Any) -> Any:
        sequence, state = x if isinstance(x, tuple) else (x, None)
        if not is_plain_tensor(sequence) or get_unsupported_reason(self) or not can_reorder([self]):
            return None
        output, state = run_over_time(self.lifted_module, sequence, state if self.is_stateful else None)
        return (self.restore_layout(output), state) if self.is_stateful else self.restore_layout(output)
