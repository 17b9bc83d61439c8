"""Captures a PyTorch module, and checks that the capture is valid for inputs other than the example."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count, repeat, zip_longest
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from neurowave.backends.base import Calibration
from neurowave.data.matching import get_input_names
from neurowave.data.samples import SampleSource
from neurowave.data.sources import open_samples
from neurowave.errors import InputError
from neurowave.frontends.calibration_data import copy_port_metadata, create_calibration, open_example_and_calibration
from neurowave.frontends.layout_inference import LayoutOptions, infer_layout
from neurowave.frontends.module_graph import ModuleGraph, record_module, retry_inlined
from neurowave.frontends.module_runner import call_model, match_parameters, run_module, use_eval_mode
from neurowave.graph.ports import InputPort, Layout, OutputPort
from neurowave.graph.shapes import Shape
from neurowave.graph.trace import RANDOM, Op
from neurowave.host.operators import get_operator
from neurowave.tracing.captured_model import CapturedModel
from neurowave.tracing.step_counts import MAX_PROBED_VALUES, generalize_step_count
from neurowave.tracing.unknown_neurons import check_custom_neurons, check_neuron_libraries
from neurowave.utils.memory import freeze_existing_objects

MIN_PROBED_STEPS = 6  # the length at which a large model runs on real values, to check sample independence
NO_OPTIONS = LayoutOptions()


def capture_tile(network: nn.Module, tile: Tensor, steps: int) -> CapturedModel:
    """Capture a network that takes a batch of images, and generates its `steps` time steps internally."""
    with use_eval_mode(network):
        captured = record_module(network, [tile[None]]).reroll_loops(steps).linearize()
    port = InputPort(name=captured.trace.inputs[0], shape=tile.shape, spikes=False)
    return replace(captured, inputs=(port,), outputs=(OutputPort(name=captured.trace.outputs[0], batch_axis=0),))


def prepare_module(
    model: nn.Module, example: Any, calibrate: Any, for_host: bool = False, options: LayoutOptions = NO_OPTIONS
) -> tuple[CapturedModel, Calibration]:
    if example is None and calibrate is None:
        raise InputError(
            f"Exporting {type(model).__name__} needs an example of its input. Give --example FILE.npy or `example=`, "
            "or have the factory return (model, example)."
        )
    if not for_host:
        check_neuron_libraries(model)
    if example is None:
        source, calibrate = open_example(model, calibrate, "The calibration data", for_host, options), None
    else:
        source = open_example(model, example, "The example", for_host, options)
    fixed_steps = source.step_count if _needs_step_count(source.ports) else None
    _, calibration_source, ports = open_example_and_calibration(source, calibrate, source.ports, fixed_steps)
    inputs = [match_parameters(x, model) for x in source.read([0]).inputs]
    # Linear work on a static input runs once, on the host, so its values need not be spikes.
    spikes = [port.spikes and port.time_axis is not None for port in ports]
    captured = copy_port_metadata(capture_sequence(model, inputs, spikes, for_host, ports), ports)
    return captured, create_calibration(calibration_source, captured, None if calibrate is None else source)


def open_example(
    model: nn.Module, example: Any, description: str, for_host: bool = False, options: LayoutOptions = NO_OPTIONS
) -> SampleSource:
    """Open `example` in the layout that `model` takes it in. The result's `ports` describe that layout."""
    names, inferred = get_input_names(model.forward), list[tuple[list[InputPort], int | None]]()

    def infer_ports(
        shapes: list[Shape], sample_axis: int | None, is_time_first: bool = False
    ) -> tuple[list[InputPort], int | None]:
        if not inferred:  # later shards must match the first
            with use_eval_mode(model):
                layouts, step_shapes, step_count = infer_layout(
                    model, shapes, options, for_host, sample_axis, is_time_first
                )
            keys = chain(names.required, names.optional, repeat(None))
            ports = [
                InputPort(name=f"input{index}", shape=shape, spikes=False, key=key, **dict(layout))
                for index, (layout, shape, key) in enumerate(zip(layouts, step_shapes, keys, strict=False))
            ]
            inferred.append((ports, step_count if _needs_step_count(ports) else None))
        return inferred[0]

    source = open_samples(example, replace(names, infer_ports=infer_ports), description)
    if not inferred:  # a source that has no layout of its own
        shapes = [(source.sample_count, source.step_count, *shape) for shape in source.shapes]
        if isinstance(example, SampleSource) and {port.time_axis for port in example.ports} == {None}:
            shapes = [(source.sample_count, *shape) for shape in source.shapes]
            options = replace(options, time_axis=None, step_count=source.step_count)
        ports, fixed_steps = infer_ports(shapes, 0, is_time_first=True)
        if [port.shape for port in ports] != source.shapes or fixed_steps not in (None, source.step_count):
            return open_samples(example, ports, description, fixed_steps)
    return source.with_ports(inferred[0][0])


def _needs_step_count(layouts: Sequence[Layout]) -> bool:
    """Return whether an array's shape does not show its step count."""
    return any(layout.time_axis is None or layout.is_folded for layout in layouts)


@freeze_existing_objects()
def capture_sequence(
    model: nn.Module,
    example: Sequence[Tensor],
    spikes: Sequence[bool],
    for_host: bool = False,
    layouts: Sequence[Layout] = (),
) -> CapturedModel:
    """Capture `model` on an `example` of [time, batch, ...], which it takes in `layouts`; by default, unchanged.

    `spikes` has one flag per input: whether it is binary. `for_host` traces unknown neurons operator by operator.
    """
    sample, layouts = [x[:, :1] for x in example], layouts or [Layout()] * len(example)

    def record_model(inputs: list[Tensor]) -> ModuleGraph:
        return retry_inlined(
            lambda inline: record_module(model, inputs, layouts, for_host, inline).reroll_loops(len(inputs[0])),
            for_host,
        )

    def trace_model(inputs: list[Tensor]) -> CapturedModel:
        return record_model(inputs).move_time_first().linearize()

    with use_eval_mode(model):
        graph = record_model(sample)
        if layouts[0].batch_axis is None:
            batch_graph = graph
        else:
            original, batch_graph = graph.linearize(), record_model([torch.cat([x, x], dim=1) for x in sample])
            batch_original = batch_graph.linearize()
            batch_graph.move_time_first()
        generalized = captured = graph.move_time_first().linearize()
        if not for_host:
            check_custom_neurons(
                captured, [name for name, binary in zip(captured.trace.inputs, spikes, strict=True) if binary]
            )
        second_trace = trace_model([1 - x for x in sample])
        if second_trace.trace != captured.trace or not second_trace.has_same_constants(captured):
            raise InputError(
                f"{type(model).__name__} does something else each time that it is called, so no one graph describes "
                "it. Keep state between calls only in neurons, which neurowave.declare_neuron can describe, "
                "and draw random numbers only from PyTorch's default generator."
            )
        if all(layout.time_axis is not None for layout in layouts):
            generalized = generalize_step_count(captured, sample, trace_model, lambda x: run_module(model, x, layouts))
        is_large = generalized.long_trace and sum(map(prod, captured.shapes.values())) > MAX_PROBED_VALUES
        short_sample = [x[: max(generalized.min_steps, MIN_PROBED_STEPS)] for x in sample]
        outputs = _find_output_ports(
            model,
            layouts,
            batch_graph,
            *((short_sample, trace_model(short_sample)) if is_large else (sample, captured)),
        )
        if batch_graph is not graph:
            _check_batch_size_is_unused(model, original, batch_original)
    inputs = [
        InputPort(name=name, shape=x.shape[2:], spikes=binary, **layout.model_dump(include={*Layout.model_fields}))
        for name, x, binary, layout in zip(captured.trace.inputs, example, spikes, layouts, strict=True)
    ]
    seed = next((op.kwargs["seed"] for op in captured.trace.ops if op.operator == RANDOM), None)
    outputs = tuple(
        port.model_copy(update={"name": name, "seed": seed})
        for port, name in zip(outputs, captured.trace.outputs, strict=True)
    )
    return replace(generalized, inputs=tuple(inputs), outputs=outputs)


@torch.no_grad()
def _find_output_ports(
    model: nn.Module, layouts: Sequence[Layout], batch_graph: ModuleGraph, sample: list[Tensor], captured: CapturedModel
) -> tuple[OutputPort, ...]:
    """Find each output's axes, and check that the other samples of a batch do not affect the first or the last.

    `batch_graph` has a batch of two, unless the model has no batch axis.
    """
    shapes = [captured.shapes[name] for name in captured.trace.outputs]
    size = next(size for size in count(3) if all(size not in shape for shape in shapes))
    with_copies = call_model(model, [torch.cat([x] * size, dim=1) for x in sample], layouts)
    with_inverted = call_model(model, [torch.cat([x, *[1 - x] * (size - 2), x], dim=1) for x in sample], layouts)
    ports = []
    for index, (shape, (key, a), b) in enumerate(zip(shapes, with_copies.items(), with_inverted.values(), strict=True)):
        time, folded_axis = batch_graph.time_positions[index], None
        time_axis = "unknown" if batch_graph.step_count == 1 else time and time.axis
        axis = a.shape.index(size) if size in a.shape else 0
        if time and batch_graph.outputs[index].shape[time.axis] == 2 * time.size and size not in a.shape:
            folded_axis, is_batch_major = time.axis, time.stride == 1
            axis, time_axis = time.axis + (not is_batch_major), time.axis + is_batch_major
            a, b = (x.unflatten(time.axis, (size, -1) if is_batch_major else (-1, size)) for x in (a, b))
        elif time and batch_graph.outputs[index].shape[time.axis] != time.size:
            time_axis = None
        sample_shape = a.shape[:axis] + a.shape[axis + 1 :]
        has_batch_axis = size in a.shape and [n for n in sample_shape if n != 1] == [n for n in shape if n != 1]
        if not has_batch_axis or not all(
            a.select(axis, end).allclose(b.select(axis, end), equal_nan=True) for end in (0, -1)
        ):
            raise InputError(
                f"Output {key} of {type(model).__name__} mixes the samples on axis {layouts[0].batch_axis} of its "
                "input, and a chip runs each sample alone. Batch norm needs running statistics. If that axis is not "
                "the batch, give --batch-axis N or --batch-axis none."
            )
        has_axis = len(shape) == a.dim()
        if not has_axis and tuple(sample_shape) != shape:
            raise InputError(f"Output {key} of {type(model).__name__} loses axes in a batch of one. Avoid `squeeze()`.")
        ports.append(
            OutputPort(
                name=captured.trace.outputs[index],
                key=key if isinstance(key, str) else None,
                batch_axis=axis,
                has_axis=has_axis,
                time_axis=time_axis,  # type: ignore[arg-type]
                folded_axis=folded_axis,
            )
        )
    return tuple(ports)


def _check_batch_size_is_unused(model: nn.Module, single: CapturedModel, double: CapturedModel) -> None:
    """Only the operators that move values may know it."""

    def list_arithmetic_ops(captured: CapturedModel) -> list[Op]:
        return [
            op for op in captured.trace.ops if op.operator != RANDOM and not get_operator(op.operator).only_moves_values
        ]

    for a, b in zip_longest(list_arithmetic_ops(single), list_arithmetic_ops(double)):
        constants = (
            zip(a.input_names, b.input_names, strict=True)
            if a and b and _serialize_without_tensors(a) == _serialize_without_tensors(b)
            else None
        )
        if constants is None or any(
            x in single.constants and not _equals_broadcast(single.constants[x], double.constants.get(y))
            for x, y in constants
        ):
            raise InputError(
                f"'{(a or b).name}' in {type(model).__name__} depends on the size of the batch, and a chip runs each "
                "sample alone. Apply that to the output instead."
            )


def _serialize_without_tensors(op: Op) -> str:
    return re.sub(r'"tensor":"[^"]*"', "", op.model_dump_json(include={"operator", "args", "kwargs"}))


def _equals_broadcast(x: Tensor, target: Tensor | None) -> bool:
    is_broadcastable = (
        target is not None
        and x.dim() == target.dim()
        and all(n in (1, m) for n, m in zip(x.shape, target.shape, strict=True))
    )
    return (
        is_broadcastable
        and target is not None
        and (x.is_set_to(target) or x.expand_as(target).allclose(target, 0, 0, equal_nan=True))
    )
