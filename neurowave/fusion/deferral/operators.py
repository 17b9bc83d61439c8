"""The operators that can be deferred, and how each takes all steps at once."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from neurowave.adapters.base import OUTPUT
from neurowave.fusion.deferral.deferred_tensor import iter_tensors
from neurowave.fusion.deferral.groups import CallGroup, gather_operands, gather_sequence, resolve_operand
from neurowave.fusion.deferral.signatures import ResultType, map_leaves, may_be_size
from neurowave.fusion.linear import apply_linear, to_convolution_layout
from neurowave.fusion.pooling import apply_max_pool

Function = Callable[..., Any]
_OPERAND = object()  # in a call's arguments, it stands for the next operand
_SET_REQUIRES_GRAD = vars(Tensor.__base__)["requires_grad"].__set__


def _find_functions(names: str, owners: Iterable[Any] = (torch, Tensor, F)) -> set[Function]:
    return {getattr(owner, name) for owner in owners for name in names.split() if callable(getattr(owner, name, None))}


# Layers treat each sample alone, and only their first argument varies. Each has the rank of its batched input.
LAYER_RANKS: dict[Function, int] = {
    function: rank + 2
    for name in ("conv", "conv_transpose", "avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool")
    for rank in (1, 2, 3)
    for function in _find_functions(f"{name}{rank}d", [F])
}
LAYERS = {*LAYER_RANKS, *_find_functions("linear batch_norm group_norm layer_norm interpolate", [F])}
WEIGHTED_LAYERS = _find_functions("linear conv1d conv2d conv3d", [F])  # deferred even on an ordinary tensor
ELEMENTWISE = _find_functions("add sub mul div neg abs pow __pow__ __rsub__ __rdiv__ relu gelu sigmoid tanh clone")
RESHAPES = _find_functions("view reshape flatten unflatten squeeze unsqueeze contiguous")
VIEWS = RESHAPES | _find_functions("__getitem__ permute transpose detach")
CONVERSIONS = _find_functions("float to", [Tensor])  # deferred only where they return their input
DEFERRABLE = (
    LAYERS | ELEMENTWISE | VIEWS | CONVERSIONS | _find_functions("cat stack sum mean matmul softmax log_softmax")
)
DROPOUTS = _find_functions("dropout dropout1d dropout2d dropout3d", [F])
OUT_OF_PLACE: dict[Function, Function] = {
    getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in ("add", "sub", "mul", "div", "relu")
}
WRITES = _find_functions("__setitem__ add_ copy_", [Tensor])
SHAPE_ONLY = _find_functions("zeros_like ones_like full_like new_zeros new_ones new_full")
_VALUE_READERS = _find_functions("item equal __bool__ __float__")
READ_ONLY = (
    (DEFERRABLE - {F.batch_norm})
    | SHAPE_ONLY
    | _VALUE_READERS
    | _find_functions("unbind select narrow expand expand_as split chunk repeat movedim view_as reshape_as type_as t")
    | _find_functions("zeros ones full eye rand randn rand_like randn_like bernoulli tensor as_tensor")
    | _find_functions("exp log sqrt square softplus clamp clip gt ge lt le eq max min amax amin argmax einsum mm bmm")
)
_REPLAYED_PROPERTIES = {getattr(Tensor, name).__get__ for name in ("T", "mT", "data", "requires_grad")}
GRADIENT_FUNCTIONS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}  # their hooks can do anything


def mutates_argument(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("out") is not None or bool(kwargs.get("inplace"))


def is_read_only(function: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call leaves its arguments' values as they are. Norse enables the gradient of each initial state."""
    if function in READ_ONLY:
        return not mutates_argument(kwargs)
    return getattr(function, "__name__", "") == "__get__" or (function == _SET_REQUIRES_GRAD and args[1])


def can_replay(function: Function, args: Any, kwargs: dict[str, Any], is_input: Callable[[Tensor], bool]) -> bool:
    """Whether the call changes no tensor, and no tensor's values reach Python or decide the shape of its result.

    A replay checks the value of a size that `is_input`, such as Norse's `hidden_size`.
    """
    if function in _VALUE_READERS or not is_read_only(function, args, kwargs):
        return False
    if function not in READ_ONLY and function != _SET_REQUIRES_GRAD:
        return function in _REPLAYED_PROPERTIES
    if function in (Tensor.__getitem__, F.interpolate):
        return not any(True for _ in iter_tensors((args[1:], kwargs)))
    return all(not may_be_size(x) or (x.is_cpu and is_input(x)) for x in iter_tensors((args, kwargs)))


def list_updated(function: Function, args: Any, kwargs: Any) -> list[Tensor]:
    """The running statistics, for batch norm in training."""
    is_training = function is F.batch_norm and kwargs["training"]
    return [statistic for statistic in args[1:3] if statistic is not None] if is_training else []


def _convert_convolution_input(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *_: Any, **__: Any
) -> Tensor:
    strides = [stride] if isinstance(stride, int) else stride
    return to_convolution_layout(x, weight.shape[2:], strides, max(1, x.shape[1] // weight.shape[1]))


class OperatorGroup(CallGroup):
    """Calls of `function` that differ only in the first `operand_count` tensors of `arguments`, `(args, kwargs)`."""

    def __init__(self, function: Function, arguments: Any, operand_count: int, result: ResultType) -> None:
        super().__init__(result.shape, result.dtype, result.device)
        self.function, self.operand_ranks = function, list[int]()

        def remove_operand(value: Any) -> Any:
            if not isinstance(value, Tensor) or len(self.operand_ranks) == operand_count:
                return value
            self.operand_ranks.append(len(value.shape))
            return _OPERAND

        self.args, self.kwargs = map_leaves(arguments, remove_operand)

    def get_inputs(self) -> dict[str, Any]:
        return super().get_inputs() | {"args": self.args, "kwargs": self.kwargs}

    def call_function(self, operands: Iterable[Tensor], function: Function | None = None) -> Tensor:
        remaining = iter(operands)
        args, kwargs = map_leaves((self.args, self.kwargs), lambda x: next(remaining) if x is _OPERAND else x)
        return (function or self.function)(*args, **kwargs)

    def compute_results(self) -> None:
        count = len(self.calls)
        if count == 1 and self.function is torch.stack and self.args:
            axis = self.args[1] if len(self.args) > 1 else self.kwargs.get("dim", self.kwargs.get("axis", 0))
            self.steps[OUTPUT] = [gather_sequence(self.calls[0]).movedim(0, axis)]
        elif count == 1 or self._can_batch():
            operands = [gather_operands(column) for column in zip(*self.calls, strict=True)]
            if any(is_varying for _, is_varying in operands):
                self.sequences[OUTPUT] = self._compute_sequence(operands)
                return
            result = self._compute_step([operand for operand, _ in operands])
            self.steps[OUTPUT] = [result] * count
            if count > 1:
                self.sequences[OUTPUT] = result.expand(count, *self.shape)
        else:
            self.steps[OUTPUT] = [self._compute_step(list(map(resolve_operand, call))) for call in self.calls]

    def _can_batch(self) -> bool:
        ranks = self.operand_ranks
        if self.function in ELEMENTWISE:  # a tensor of rank 0 has its own rules of type promotion
            columns = zip(*self.calls, strict=True)
            return all(rank or len(set(map(id, column))) == 1 for rank, column in zip(ranks, columns, strict=True))
        if self.function in LAYER_RANKS:
            return ranks[0] == LAYER_RANKS[self.function]
        if self.function is F.batch_norm and self.kwargs["training"]:  # each step has its own statistics
            return False
        if self.function is F.layer_norm:
            return ranks[0] > len(self.args[1])
        return self.function in RESHAPES or (self.function in LAYERS and ranks[0] > 1)

    def _compute_step(self, operands: list[Tensor]) -> Tensor:
        """Operands may have any memory layout, and the first axis of a layer's may have any size."""
        x = operands[0]
        if self.function in RESHAPES:
            return x.reshape(self.shape)
        if self.function is F.conv2d and x.dim() == 4:
            operands = [self.call_function(operands, _convert_convolution_input)]
        if self.function is F.max_pool2d and x.dim() == 4 and len(self.args) <= 5:
            return self.call_function(operands, apply_max_pool)
        return self.call_function(operands)

    def _compute_sequence(self, operands: list[tuple[Tensor, bool]]) -> Tensor:
        x, count = operands[0][0], len(self.calls)
        if self.function in RESHAPES:
            return x.reshape(count, *self.shape)
        if self.function in ELEMENTWISE:
            rank = len(self.shape) + 1
            return self.call_function(
                x[(slice(None), *[None] * (rank - x.dim()))] if is_varying else x for x, is_varying in operands
            )
        if self.function is F.linear and not self.kwargs and self.args[1].dim() == 2:
            return self.call_function([x.contiguous()], apply_linear)
        return self._compute_step([x.flatten(0, 1)]).unflatten(0, x.shape[:2])
