"""Runs a trace in PyTorch."""

from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from neurowave.errors import InputError
from neurowave.formats.tensor_file import read_tensors, write_tensors
from neurowave.graph.nodes import Graph
from neurowave.graph.trace import DELAY, STEPS, Op, Trace
from neurowave.graph.traversal import sort_components
from neurowave.host.operator_overrides import OPERATOR_OVERRIDES
from neurowave.host.operators import find_operator, get_operator
from neurowave.host.stateful_operators import VOLTAGES, DelayLine, NeuronLayer, create_stepper
from neurowave.utils.limits import NODES, check_limit

START_STEP = "#start"  # among a run's values, the number of steps that earlier chunks had
# A float reference repays loading its kernels from this step count, or from this count of values in a batch.
MIN_COMPILED_STEPS, MIN_COMPILED_VALUES = 200, 2**20
# Host segments compute in float32.
_DTYPES = {name: dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)} | {
    "float64": torch.float32
}
# What PyTorch and Python raise for arguments that an operator cannot take, or when out of memory.
OPERATOR_ERRORS = (
    RuntimeError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    MemoryError,
)


@dataclass(frozen=True)
class HostSegment:
    trace: Trace
    constants: dict[str, Tensor]
    graph: Graph | None = None  # if it is a chip segment's float form, the graph that `trace` computes

    @classmethod
    def create(cls, trace: Trace, constants: Mapping[str, Tensor]) -> Self:
        """Keeps only the `constants` that `trace` reads, with floats as float32."""
        used = {name: constants[name] for op in trace.ops for name in op.input_names if name in constants}
        return cls(trace, {name: x.float() if x.is_floating_point() else x for name, x in used.items()})

    def run(
        self, values: Mapping[str, Tensor], steps: int, state: dict[str, Tensor] | None = None, start_step: int = 0
    ) -> dict[str, Tensor]:
        """The trace's outputs. Inputs and outputs have one more axis than was traced, in front: the samples.

        The run resumes after `start_step` steps from the entries of `state`, and replaces them with new tensors.
        """
        inputs = {name: values[name] for name in self.trace.inputs}
        if state is None and self._uses_compiled_reference(len(next(iter(inputs.values()))), steps):
            return self._compiled_reference.run_samples(inputs, steps)

        def run_sample(sample: dict[str, Tensor], sample_state: dict[str, Tensor]) -> tuple[dict[str, Tensor], ...]:
            return self.run_sample(sample, steps, None if state is None else sample_state, start_step), sample_state

        is_cuda = next(iter(inputs.values())).is_cuda  # TF32 keeps only 10 bits of a value
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if is_cuda else nullcontext():
            outputs, new_state = _map_axis_0(run_sample, inputs, state or {})
        if state is not None:
            state |= new_state
        return outputs

    def run_sample(
        self, inputs: dict[str, Tensor], steps: int, state: dict[str, Tensor] | None = None, start_step: int = 0
    ) -> dict[str, Tensor]:
        values: dict[str, Any] = {**self.constants, **inputs, STEPS: steps, START_STEP: start_step}
        for ops, dead_names in self._plan:
            layers = {
                op.name: self._create_layer(op, values, state or {}) for op in ops if op.name in self._stateful_names
            }
            if len(ops) > 1:
                values |= self._run_cycle(ops, layers, values)
            elif layers:
                values[ops[0].name] = layers[ops[0].name](resolve_argument(ops[0].args[0], values))
            else:
                values[ops[0].name] = self.evaluate_op(ops[0], values, state)
            for layer in layers.values():
                values |= layer.get_recording() if isinstance(layer, NeuronLayer) else {}
                if state is not None:
                    state |= layer.get_state()
            for name in dead_names:
                values.pop(name, None)
        return {name: values[name] for name in self.trace.outputs}

    def evaluate_op(self, op: Op, values: Mapping[str, Any], state: dict[str, Tensor] | None) -> Any:
        """The result of an op that is neither stateful nor in a cycle."""
        return call_op(op, values, self.constants)

    @cached_property
    def _plan(self) -> list[tuple[list[Op], list[str]]]:
        """The groups of ops in execution order: one op, or one cycle. Each has the tensors that it uses last."""
        ops = {op.name: op for op in self.trace.ops}
        components = sort_components(
            ops, ((name, op.name) for op in ops.values() for name in op.input_names if name in ops)
        )
        plan: list[tuple[list[Op], list[str]]] = [([ops[name] for name in names], []) for names, _ in components]
        last_uses = {name: dead_names for group, dead_names in plan for op in group for name in op.input_names}
        for name in last_uses.keys() - self.trace.outputs:
            last_uses[name].append(name)
        return plan

    def _uses_compiled_reference(self, sample_count: int, steps: int) -> bool:
        if self.graph is None:
            return False
        value_count = sample_count * steps * sum(prod(node.shape) for node in self.graph.nodes.values())
        is_large = steps >= MIN_COMPILED_STEPS or value_count >= MIN_COMPILED_VALUES
        return is_large and self._compiled_reference.is_supported

    @cached_property
    def _compiled_reference(self) -> Any:
        from neurowave.host.compiled_reference import CompiledReference  # Numba is slow to import

        return CompiledReference(self.trace, self.constants)

    @cached_property
    def _stateful_names(self) -> set[str]:
        ops = self.trace.ops
        return {op.name for op in ops if op.operator == DELAY or (op.neuron_model and op.neuron_model.state_names)}

    @cached_property
    def _distinct_delays(self) -> dict[str, list[int]]:
        ops = (op for op in self.trace.ops if op.operator == DELAY)
        return {op.name: [int(x) for x in resolve_argument(op.args[1], self.constants).unique().tolist()] for op in ops}

    @cached_property
    def _input_names(self) -> dict[str, list[str]]:
        """The non-constant inputs of each op."""
        return {op.name: [name for name in op.input_names if name not in self.constants] for op in self.trace.ops}

    def _create_layer(self, op: Op, values: Mapping[str, Any], state: Mapping[str, Tensor]) -> NeuronLayer | DelayLine:
        if op.operator == DELAY:
            return DelayLine(op.name, resolve_argument(op.args[1], values), self._distinct_delays[op.name], state)
        stepper = create_stepper(op.kwargs["model"], resolve_argument(op.args[1:], values))
        return NeuronLayer(op.name, stepper, state, op.name + VOLTAGES in self.trace.outputs)

    def _find_cycle_outputs(self, ops: Sequence[Op]) -> set[str]:
        """The results of `ops` that are read outside them."""
        names = {op.name for op in ops}
        return names & set(self.trace.outputs).union(*(x for name, x in self._input_names.items() if name not in names))

    def _run_cycle(
        self, ops: list[Op], layers: Mapping[str, NeuronLayer | DelayLine], values: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        """Run `ops` one step at a time. Returns the results that are read outside the cycle."""
        names, input_names = {op.name for op in ops}, self._input_names
        results: dict[str, list[Tensor]] = {name: [] for name in self._find_cycle_outputs(ops)}
        external = {name: values[name] for op in ops for name in input_names[op.name] if name not in names}
        delay_lines = [(op, layer) for op in ops if isinstance(layer := layers.get(op.name), DelayLine)]
        dtype = get_float_dtype(self.constants)
        zeros = {op.name: line.steps.new_zeros(1, *op.kwargs["shape"], dtype=dtype) for op, line in delay_lines}
        step_values: dict[str, Any] = self.constants | {STEPS: 1}
        for step in range(values[STEPS]):
            step_values |= {name: x[step : step + 1] for name, x in external.items()}
            for op in ops:
                if isinstance(layer := layers.get(op.name), DelayLine):
                    step_values[op.name] = layer.read_step(zeros[op.name])
                elif layer:
                    step_values[op.name] = layer(step_values[input_names[op.name][0]])
                else:
                    step_values[op.name] = call_op(op, step_values, self.constants)
            for op, line in delay_lines:
                line.history.append(step_values[input_names[op.name][0]])
            for name, steps in results.items():
                steps.append(step_values[name])
        return {name: torch.cat(steps) for name, steps in results.items()}

    def write(self, path: Path) -> None:
        write_tensors(path, self.trace, self.constants)

    @classmethod
    def read(cls, path: Path, device: torch.device) -> Self:
        trace, constants = read_tensors(path, Trace)
        defined_names, op_names = {*trace.inputs, *constants}, {op.name for op in trace.ops}
        check_limit(path, len(trace.ops), NODES, "operators")
        if not trace.inputs or len(defined_names | op_names | {STEPS}) <= len(trace.inputs) + len(constants) + len(
            trace.ops
        ):
            raise InputError(f"{path} is damaged: it has no input, or two of its tensors have one name.")
        for op in trace.ops:
            if not all(isinstance(name, str) for name in op.input_names):
                raise InputError(f"{path} is damaged: {op.name} names a tensor by something other than text.")
            if find_operator(op.operator) is None:
                raise InputError(f"{path} names the operator {op.operator}, which neurowave does not run.")
            if not (defined_names | op_names if op.operator == DELAY else defined_names).issuperset(op.input_names):
                raise InputError(f"{path} is damaged: {op.name} reads a tensor that is not there.")
            defined_names.add(op.name)
        if not defined_names.issuperset(trace.outputs):
            raise InputError(f"{path} is damaged: nothing in it makes one of its outputs.")
        layouts = {
            name: torch.channels_last if x.dim() == 4 else torch.preserve_format for name, x in constants.items()
        }
        return cls(trace, {name: x.to(device, memory_format=layouts[name]) for name, x in constants.items()})


def get_float_dtype(constants: Mapping[str, Tensor]) -> torch.dtype:
    """The dtype that a trace with these constants computes in."""
    return next((x.dtype for x in constants.values() if x.is_floating_point()), torch.float32)


def summarize_error(error: Exception) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__).rstrip(".")


def call_op(op: Op, values: Mapping[str, Any], constants: Container[str]) -> Any:
    function = OPERATOR_OVERRIDES.get(op.operator, get_operator(op.operator).function)

    def apply(operands: Mapping[str, Any]) -> Any:
        kwargs = {key: resolve_argument(argument, operands) for key, argument in op.kwargs.items()}
        return function(*resolve_argument(op.args, operands), **kwargs)

    if not op.each_step:
        return apply(values)
    inputs = {name: values[name] for name in op.input_names if name not in constants}
    return _map_axis_0(lambda step_inputs: apply(ChainMap(step_inputs, values)), inputs)  # type: ignore[arg-type]


def _map_axis_0(function: Callable[..., Any], *arguments: dict[str, Tensor]) -> Any:
    """`torch.vmap`, without its overhead if the axis has length 1."""
    if len(next(iter(arguments[0].values()))) != 1:
        return torch.vmap(function)(*arguments)
    return _add_axis(function(*({name: x[0] for name, x in tensors.items()} for tensors in arguments)))


def _add_axis(result: Any) -> Any:
    if isinstance(result, dict):
        return {name: x[None] for name, x in result.items()}
    return result[None] if isinstance(result, Tensor) else tuple(map(_add_axis, result))


def resolve_argument(argument: Any, values: Mapping[str, Any]) -> Any:
    """`argument` with its references to tensors, dtypes and the step count resolved."""
    match argument:
        case {"tensor": name}:
            return values[name]
        case {"steps": multiplier, "plus": offset}:
            return multiplier * values[STEPS] + offset
        case {"dtype": name}:
            return _DTYPES[name]
        case list():
            return [resolve_argument(element, values) for element in argument]
    return argument
