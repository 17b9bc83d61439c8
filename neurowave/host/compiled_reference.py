"""Runs a chip segment's float form on large batches, with each layer's whole sequence in one CPU kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurowave.graph.convolution import compute_output_size
from neurowave.graph.shapes import Pair
from neurowave.graph.trace import DELAY, NEURONS, Op
from neurowave.host.interpreter import HostSegment, call_op, resolve_argument
from neurowave.host.stateful_operators import VOLTAGES, apply_delay
from neurowave.kernels.codegen import generate_steps
from neurowave.kernels.cpu.reference_layers import add_sparse_convolution, add_sparse_products, create_scan

MAX_SPARSE_DENSITY = 0.2  # of a linear layer's input, above which a dense product is faster
DENSITY_ROW_COUNT = 32  # the steps from which that density is estimated


@dataclass(frozen=True)
class CompiledReference(HostSegment):
    """Its trace is from `trace_nodes`, in float64. It starts from rest."""

    @cached_property
    def is_supported(self) -> bool:
        """Whether each cycle is one layer of neurons with a matrix from its last output."""
        return all(len(ops) == 1 or self._is_recurrent_layer(ops) for ops, _ in self._plan)

    def _is_recurrent_layer(self, ops: Sequence[Op]) -> bool:
        names = [op.name for op in ops]
        match ops:
            case [Op(operator="neurowave.delay") as delay, Op(operator="aten.linear"), *sums, neurons]:
                return (
                    neurons.operator == NEURONS
                    and all(op.function in ("add", "reshape") for op in sums)
                    and all(
                        [name for name in op.input_names if name in names] == [names[index - 1]]
                        for index, op in enumerate(ops)
                    )
                    and self._find_cycle_outputs(ops) == {neurons.name}
                    and bool((self.constants[delay.input_names[1]] == 1).all())
                )
        return False

    def run_samples(self, inputs: Mapping[str, Tensor], steps: int) -> dict[str, Tensor]:
        """The samples are concatenated in time, which only neurons and delays have to undo."""
        values: dict[str, Any] = self.constants | {name: x.flatten(0, 1) for name, x in inputs.items()}
        for ops, dead_names in self._plan:
            *feedback_ops, op = ops
            weight = np.empty((0, 0))
            if feedback_ops:  # without feedback, they give the rest of the neurons' input
                _, linear, *sums = feedback_ops
                weight, row_count = self._transposed_weights[linear.name], steps * len(next(iter(inputs.values())))
                values[linear.name] = self.constants[linear.input_names[2]].expand(row_count, 1, -1)
                for sum_op in sums:
                    values[sum_op.name] = call_op(sum_op, values, self.constants)
            if op.neuron_model and op.neuron_model.state_names:
                values |= _scan_neurons(op, values, weight, steps, op.name + VOLTAGES in self.trace.outputs)
            elif op.operator == DELAY:
                x, delays = resolve_argument(op.args, values)
                values[op.name] = torch.cat([apply_delay(sample, delays) for sample in x.split(steps)])
            elif op.name in self._transposed_weights:
                values[op.name] = self._apply_linear(op, values)
            elif op.operator == "aten.conv2d":
                values[op.name] = _convolve(*resolve_argument(op.args, values))
            else:
                values[op.name] = call_op(op, values, self.constants)
            for name in dead_names:
                values.pop(name, None)
        return {name: values[name].unflatten(0, (-1, steps)) for name in self.trace.outputs}

    @cached_property
    def _transposed_weights(self) -> dict[str, np.ndarray]:
        ops = (op for op in self.trace.ops if op.operator == "aten.linear")
        return {op.name: self.constants[op.input_names[1]].T.contiguous().numpy() for op in ops}

    def _apply_linear(self, op: Op, values: Mapping[str, Any]) -> Tensor:
        x, _, bias = resolve_argument(op.args, values)
        rows = x[:: max(len(x) // DENSITY_ROW_COUNT, 1)]
        if rows.count_nonzero() > MAX_SPARSE_DENSITY * rows.numel():
            return call_op(op, values, self.constants)
        totals = bias.repeat(len(x), 1)
        add_sparse_products(x.flatten(1).contiguous().numpy(), self._transposed_weights[op.name], totals.numpy())
        return totals[:, None]


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    """`x` is (rows, 1, channels, height, width). PyTorch's float64 convolution is slower even on dense input."""
    sizes, tables = compute_output_size(x.shape[3:], weight.shape[2:], stride, padding, dilation), []
    for axis, size in enumerate(sizes):
        offsets = padding[axis] - dilation[axis] * np.arange(weight.shape[2 + axis])
        index, remainder = np.divmod(np.arange(x.shape[3 + axis])[:, None] + offsets, stride[axis])
        tables.append(np.where((remainder == 0) & (index >= 0) & (index < size), index, -1))
    totals = bias.repeat(len(x), *sizes, 1)
    add_sparse_convolution(
        x[:, 0].unflatten(1, (groups, -1)).contiguous().numpy(),
        weight.unflatten(0, (groups, -1)).movedim(1, -1).contiguous().numpy(),
        *tables,
        totals.unflatten(-1, (groups, -1)).numpy(),
    )
    return totals.movedim(-1, 1)[:, None]


def _scan_neurons(
    op: Op, values: Mapping[str, Any], recurrent_weight: np.ndarray, step_count: int, records_voltages: bool
) -> dict[str, Tensor]:
    model, (x, *arguments) = op.neuron_model, resolve_argument(op.args, values)
    assert model is not None
    parameters = dict(zip(model.parameter_names, arguments, strict=True))
    steps = generate_steps(model, (), model.state_names, None, is_differentiable=False)

    def stack_rows(rows: Sequence[Any]) -> np.ndarray:
        return np.array([np.broadcast_to(np.asarray(row), x.shape[1:]).ravel() for row in rows], np.float64)

    state = stack_rows(model.create_state(SimpleNamespace(**parameters)))
    parameter_rows = stack_rows([parameters[name] for name in steps.parameter_names])
    outputs, voltages = x.new_empty(x.shape), x.new_empty(len(x) if records_voltages else 0, *x.shape[1:])
    scan = create_scan(steps.forward, tuple(model.state_names), len(parameter_rows))
    inputs, output_rows, voltage_rows = (y.flatten(1).contiguous().numpy() for y in (x, outputs, voltages))
    for start in range(0, len(x), step_count):
        rows = slice(start, start + step_count)
        scan(inputs[rows], recurrent_weight, state.copy(), parameter_rows, output_rows[rows], voltage_rows[rows])
    return {op.name: outputs, op.name + VOLTAGES: voltages}
