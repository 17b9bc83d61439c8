"""Run a chip program on Lava's stock processes and fixed-point models. Needs lava-nc 0.10.0 and h5py.

INPUTS and OUTPUTS hold an integer dataset of (samples, steps, neurons) for each population, under its percent-encoded
name. OUTPUTS has the latency removed, and its attribute `stepping_s` holds the seconds spent in stepping alone.

With --hardware it runs on Loihi 2, which needs Intel's Lava extension, and records only the populations that outputs
read. That mode has never run on a board.
"""

import argparse
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from multiprocessing.connection import wait
from threading import Condition, Event, Thread
from types import SimpleNamespace as Node
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

import h5py
import numpy as np
from lava.magma.compiler.channels import pypychannel
from lava.magma.core.decorator import implements, requires
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU
from lava.magma.core.run_conditions import RunSteps
from lava.magma.core.run_configs import Loihi2HwCfg, Loihi2SimCfg
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from lava.proc.atrlif.process import ATRLIF
from lava.proc.conv.process import Conv
from lava.proc.graded.process import GradedReluVec, GradedVec
from lava.proc.io import sink
from lava.proc.io.source import RingBuffer
from lava.proc.lif.process import LIF, LIFReset
from lava.proc.sdn.process import Delta, Sigma, SigmaDelta
from lava.proc.sparse.process import DelaySparse, Sparse
from scipy.sparse import csr_matrix

FORMAT_VERSION = 3
WARMUP_STEPS = 1  # Lava prepares its weights during the first step, so that step has no data and is not timed
CHANNEL_SIZE = 2  # messages; Lava's default of 64 only costs shared memory
SELECT_TIMEOUT_S = 0.2  # after which a waiting Lava process probes its channels again
GRADED_BITS, WIDE_BITS = 16, 24
INT8_MAX = 127  # Lava's Conv stores its groups and its geometry as int8
DECAY_ONE, ACTIVATION_GAIN = 4096, 64
# For each type of population, the fields that are scalars in Lava.
PROCESS_PARAMETERS = {"Lif": ("du", "dv", "vth"), "AdaptiveLif": ("du", "dv", "vth", "dr", "dtheta", "theta_step")}
MAX_SPLIT_CONNECTIONS = 128  # each is a forked process, and their count is quadratic in the number of groups

GroupKey = tuple[str, int]  # a population's name, and the index of a group of its neurons with equal parameters
VariableUpdates = defaultdict[
    int, list[tuple[Any, Any]]
]  # maps a chip step to the (variable, value) pairs to set before it


@dataclass(frozen=True)
class Timeline:
    """Maps samples to chip steps. Unless `is_streaming` is set, the pipeline drains between samples."""

    sample_count: int
    step_count: int
    latency: int
    is_streaming: bool
    is_padded: bool = False

    @property
    def reset_interval(self) -> int:
        """Loihi 2 takes only a power of two."""
        return 1 << (self.step_count - 1).bit_length() if self.is_padded else self.step_count

    @property
    def duration(self) -> int:
        return int(self.compute_chip_steps(self.latency)[-1, -1]) + 1

    def compute_chip_steps(self, start: int) -> np.ndarray:
        """Return the chip step of each (sample, step), for a population that starts at chip step `start`."""
        period = self.reset_interval if self.is_streaming else self.step_count + self.latency
        return WARMUP_STEPS + start + period * np.arange(self.sample_count)[:, None] + np.arange(self.step_count)

    def create_stream(self, values: np.ndarray, start: int) -> np.ndarray:
        """Scatter `values` of (samples, steps, ...) into (chip steps, ...), with zeros between the samples."""
        stream = np.zeros((self.duration, *values.shape[2:]), np.int32)
        stream[self.compute_chip_steps(start)] = values
        return stream


class Board(NamedTuple):
    """The classes of the hardware mode: Intel's, or for a dry run their stand-ins on the CPU."""

    input_adapter: Any
    conv_input_adapter: Any
    output_adapter: Any
    create_run_config: Any
    is_silicon: bool


class CpuAdapter(AbstractProcess):
    """A stand-in for an embedded I/O adapter. One with `mask` drops the sign extension, as a 24-bit message does."""

    def __init__(self, shape: tuple[int, ...], num_message_bits: int, mask: int = -1) -> None:
        super().__init__(shape=shape, mask=mask if num_message_bits else 1)
        self.inp, self.out = InPort(shape=shape), OutPort(shape=shape)


@implements(proc=CpuAdapter, protocol=LoihiProtocol)
@requires(CPU)
class CpuAdapterModel(PyLoihiProcessModel):
    inp = LavaPyType(PyInPort.VEC_DENSE, np.int32)
    out = LavaPyType(PyOutPort.VEC_DENSE, np.int32)

    def run_spk(self) -> None:
        self.out.send(self.inp.recv().astype(np.int32) & self.proc_params["mask"])


def load_board(is_dry_run: bool) -> Board:
    if is_dry_run:
        output_adapter = partial(CpuAdapter, mask=2**WIDE_BITS - 1)
        return Board(CpuAdapter, CpuAdapter, output_adapter, partial(Loihi2SimCfg, select_tag="fixed_pt"), False)
    try:
        from lava.proc.embedded_io import spike
    except ImportError as error:
        sys.exit(
            f"--hardware needs Intel's Lava extension for Loihi, which Intel gives to its research partners: {error}. "
            "Add --dry-run to run the same process graph on the CPU."
        )
    return Board(spike.PyToNxAdapter, spike.PyToN3ConvAdapter, spike.NxToPyAdapter, Loihi2HwCfg, True)


def read_program(path: str) -> Node:
    def decode(fields: dict[str, Any]) -> Any:
        node = Node(**fields)
        if node.kind == "dict":
            return dict(node.items)
        if node.kind == "array":
            return file[node.path][()]
        if node.kind == "csr":
            return csr_matrix((node.data, node.indices, node.indptr), shape=node.shape, dtype=np.int32)
        return node

    with h5py.File(path, "r") as file:
        if file.attrs["version"] > FORMAT_VERSION:
            sys.exit(f"{path} has format version {file.attrs['version']}, and this runner reads {FORMAT_VERSION}.")
        return json.loads(file["program"][()].tobytes(), object_hook=decode)


def read_inputs(path: str, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    with h5py.File(path, "r") as file:
        inputs = {name: file[quote(name, safe="")][()] for name in sizes}
    leading_shape = next(iter(inputs.values())).shape[:2]
    for name, values in inputs.items():
        if values.shape != (*leading_shape, sizes[name]) or values.ndim != 3 or not values.size:
            sys.exit(f"{path}: input {name!r} has shape {values.shape}, not (samples, steps, {sizes[name]}).")
    return inputs


def write_outputs(path: str, outputs: dict[str, np.ndarray], stepping_s: float) -> None:
    with h5py.File(path, "w") as file:
        file.update({quote(name, safe=""): values for name, values in outputs.items()})
        file.attrs["stepping_s"] = stepping_s


def can_stream(program: Node) -> bool:
    """Return whether `LIFReset` alone separates the samples of `program`."""
    keeps_state = any(
        population.kind in ("AdaptiveLif", "SigmaDelta")
        or (population.kind == "Lif" and (population.initial_u.any() or population.initial_v.any()))
        for population in program.populations.values()
    )
    return not keeps_state and not any(connection.lag for connection in program.connections)


def split_population(population: Node, start: int, uses_arrays: bool) -> list[Node]:
    """Split `population` into one group per combination of its `PROCESS_PARAMETERS`.

    With `uses_arrays`, only `theta_step` splits it. Lava's CPU models compute elementwise with arrays of the others.
    """
    size = prod(population.shape)
    fields: dict[str, Any] = vars(population) | {"neurons": np.arange(size), "start": start}
    arrays = {field: np.broadcast_to(x, size) for field, x in fields.items() if isinstance(x, np.ndarray)}
    scalar_fields = PROCESS_PARAMETERS.get(population.kind, ())
    parameters = [arrays[field] for field in scalar_fields if field == "theta_step" or not uses_arrays]
    if not parameters:
        return [Node(**fields | arrays)]
    combinations, group_indices = np.unique(parameters, axis=1, return_inverse=True)
    return [
        Node(**fields | {field: values[group_indices == group_index] for field, values in arrays.items()})
        for group_index in range(combinations.shape[1])
    ]


def split_program(program: Node, is_silicon: bool) -> tuple[dict[GroupKey, Node], list[Node]]:
    """Return the neuron groups, each of which runs as one process, and the nonzero connections between them."""
    for uses_arrays in (False,) if is_silicon else (False, True):
        groups_by_population = {
            name: split_population(population, program.start[name], uses_arrays)
            for name, population in program.populations.items()
        }
        counts = {name: len(groups) for name, groups in groups_by_population.items()}
        if sum(counts[x.source] * counts[x.target] - 1 for x in program.connections) <= MAX_SPLIT_CONNECTIONS:
            break
    connections = []
    for connection in program.connections:
        for i, source in enumerate(groups_by_population[connection.source]):
            for j, target in enumerate(groups_by_population[connection.target]):
                weight = (
                    connection.weight
                    if connection.kind == "Conv"
                    else connection.weight[target.neurons][:, source.neurons]
                )
                if connection.kind == "Conv" or weight.count_nonzero():
                    endpoints = {"source": (connection.source, i), "target": (connection.target, j)}
                    connections.append(Node(**vars(connection) | endpoints | {"weight": weight}))
    return {
        (name, group_index): group
        for name in groups_by_population
        for group_index, group in enumerate(groups_by_population[name])
    }, connections


def build_sigma_delta(group: Node) -> Any:
    if group.process == "Sigma":
        return Sigma(shape=group.neurons.shape)
    options = dict(
        shape=group.neurons.shape, vth=group.threshold, spike_exp=group.spike_exponent, state_exp=group.state_exponent
    )
    return Delta(**options) if group.process == "Delta" else SigmaDelta(bias=group.bias.astype(np.int32), **options)


def build_group(group: Node, values: Any, timeline: Timeline) -> Any:
    shape = group.neurons.shape
    if group.kind == "Input":
        return RingBuffer(data=timeline.create_stream(values, group.start).T)
    if group.kind == "Relay":
        threshold = getattr(group, "threshold", None)
        return GradedVec(shape=shape, vth=0) if threshold is None else GradedReluVec(shape=shape, vth=threshold)
    if group.kind == "SigmaDelta":
        return build_sigma_delta(group)
    arrays = {field: getattr(group, field).astype(np.int32) for field in PROCESS_PARAMETERS[group.kind]}
    parameters = {field: values if np.ptp(values) else int(values[0]) for field, values in arrays.items()}
    options = dict(shape=shape, bias_mant=group.bias_mantissa, bias_exp=group.bias_exponent)
    if group.kind == "AdaptiveLif":  # which takes its decays as fractions
        decays = {"delta_i": "du", "delta_v": "dv", "delta_r": "dr", "delta_theta": "dtheta"}
        options |= {name: parameters[field] / DECAY_ONE for name, field in decays.items()}
        return ATRLIF(theta_0=parameters["vth"], theta_step=parameters["theta_step"], **options)
    options |= parameters
    if timeline.is_streaming:  # Lava counts steps from 1
        return LIFReset(reset_interval=timeline.reset_interval, reset_offset=WARMUP_STEPS + group.start + 1, **options)
    return LIF(**options)


def merge_groups(weight: np.ndarray, groups: int) -> tuple[np.ndarray, int]:
    """Return an equivalent `weight` and group count of at most 127, merging adjacent groups with zero weights."""
    merge_factor = next(n for n in range(1, groups + 1) if groups % n == 0 and groups // n <= INT8_MAX)
    block_indices = np.arange(len(weight)) // (len(weight) // groups) % merge_factor
    blocks = [weight * (block_indices == index)[:, None, None, None] for index in range(merge_factor)]
    return np.concatenate(blocks, axis=-1), groups // merge_factor


def connect_conv(conv: Node, port: Any, target: Any, bits: int, is_silicon: bool) -> Any:
    if max(*conv.weight.shape[1:3], *conv.stride, *conv.padding, *conv.dilation) > INT8_MAX:
        sys.exit(f"The convolution into {conv.target[0]!r} has a kernel, stride, padding or dilation above {INT8_MAX}.")
    # The CPU model ignores `weight_exp`. The chip needs it, with even mantissas as in `connect_sparse`.
    shift = 1 if is_silicon else conv.exponent
    # Lava flips the kernel. It treats both spatial axes alike, so height may come first.
    weight, groups = merge_groups(conv.weight[:, ::-1, ::-1].astype(np.int32) << shift, conv.groups)
    synapses = Conv(
        weight=weight,
        weight_exp=conv.exponent - shift,
        input_shape=port.shape,
        stride=conv.stride,
        padding=conv.padding,
        dilation=conv.dilation,
        groups=groups,
        num_message_bits=bits,
    )
    port.connect(synapses.s_in)
    result = synapses.a_out
    if list(conv.axes) != sorted(conv.axes):
        result = result.reshape(tuple(conv.split)).transpose(tuple(conv.axes))
    result.flatten().connect(target.a_in)
    return synapses


def connect_sparse(sparse: Node, port: Any, target: Any, delay: int, bits: int) -> Any:
    # Lava floors mixed-sign weights to even numbers, so doubled weights stay exact.
    weights = sparse.weight * 2
    weights.sum_duplicates()
    weights.eliminate_zeros()
    options = dict(weights=weights, weight_exp=sparse.exponent - 1, num_message_bits=bits)
    # Lava would expand a scalar delay into a dense matrix.
    synapses = DelaySparse(delays=(weights != 0).astype(int) * delay, **options) if delay else Sparse(**options)
    port.connect(synapses.s_in)
    synapses.a_out.connect(target.a_in)
    return synapses


def get_message_bits(source: Node) -> int:
    """Return the `num_message_bits` of `source`. In Lava, 0 means binary spikes."""
    if source.kind in ("Relay", "SigmaDelta"):
        return WIDE_BITS if getattr(source, "wide", False) else GRADED_BITS
    return GRADED_BITS if source.kind == "Input" and source.graded else 0


def connect(connection: Node, groups: dict[GroupKey, Node], processes: dict[GroupKey, Any], board: Board | None) -> Any:
    source, target = groups[connection.source], groups[connection.target]
    port, bits, is_conv = processes[connection.source].s_out, get_message_bits(source), connection.kind == "Conv"
    if is_conv:
        port = port.reshape(tuple(connection.input_shape))
    if board and source.kind == "Input":
        adapter = (board.conv_input_adapter if is_conv else board.input_adapter)(
            shape=port.shape, num_message_bits=bits
        )
        port.connect(adapter.inp)
        port = adapter.out
    if is_conv:
        return connect_conv(connection, port, processes[connection.target], bits, bool(board and board.is_silicon))
    delay = target.start - source.start + connection.lag - 1
    return connect_sparse(connection, port, processes[connection.target], delay, bits)


def find_connected_components(keys: list[GroupKey], connections: list[Node]) -> list[set[GroupKey]]:
    """Partition `keys` into connected components. A Lava runtime runs only one component."""
    components = [{key} for key in keys]
    for connection in connections:
        endpoints = {connection.source, connection.target}
        merged_component = set().union(*(component for component in components if component & endpoints))
        components = [component for component in components if not component & endpoints] + [merged_component]
    return components


def list_state_variables(process: Any, group: Node) -> list[tuple[Any, Any, Any]]:
    """Return each state or bias variable of `process`, its value while idle, and its value when a sample starts."""
    initial_values: dict[str, Any] = {}
    if isinstance(process, (LIF, ATRLIF)):
        current = "u" if isinstance(process, LIF) else "i"
        initial_values = {current: group.initial_u, "v": group.initial_v}
    if isinstance(process, ATRLIF):
        initial_values["r"] = group.initial_r
    if isinstance(process, (Sigma, SigmaDelta)):
        initial_values["sigma"] = group.initial_sigma
    if isinstance(process, (Delta, SigmaDelta)):
        initial_values |= {"act": group.initial_activation, "residue": 0}
    variables = [(getattr(process, name), 0, value) for name, value in initial_values.items()]
    if isinstance(process, ATRLIF):
        variables.append((process.theta, ACTIVATION_GAIN * process.theta_0.init, 0))
    for bias in (getattr(process, name) for name in ("bias_mant", "bias") if hasattr(process, name)):
        if np.any(bias.init):
            variables.append((bias, 0, bias.init))
            bias.init = 0
    return variables


def schedule_state_resets(timeline: Timeline, neurons: list[tuple[Any, Node]], synapses: list[Any]) -> VariableUpdates:
    """Unless streaming, return updates that clear all state between samples and keep each process idle until it starts.

    `neurons` pairs each process with its `start` and initial state. Each initial bias is set to 0.
    """
    updates: VariableUpdates = defaultdict(list)
    if timeline.is_streaming:
        return updates
    variables = [(list_state_variables(process, group), group.start) for process, group in neurons]
    for step in timeline.compute_chip_steps(0)[1:, 0]:
        updates[step] += [(synapse.a_buf if isinstance(synapse, Conv) else synapse.a_buff, 0) for synapse in synapses]
        updates[step] += [(variable, idle) for entries, _ in variables for variable, idle, _ in entries]
    for entries, start in variables:
        for step in timeline.compute_chip_steps(start)[:, 0]:
            updates[step] += [(variable, initial) for variable, _, initial in entries if np.any(initial)]
    return updates


def set_variables(updates: list[tuple[Any, Any]]) -> None:
    for variable, values in updates:
        variable.set(np.broadcast_to(values, variable.shape))


def exit_on_crash(children: list[Any], finished: Event) -> None:
    """Exit when one of `children` terminates before `finished` is set, because the others would block forever."""
    ready_sentinels = wait([child.sentinel for child in children])
    if finished.is_set():
        return
    for child in children:
        if child.sentinel in ready_sentinels:
            _, trace = getattr(child, "exception", None) or (None, "")
            print(f"{trace}One of Lava's processes died (pid {child.pid}).", file=sys.stderr, flush=True)
    for child in children:
        child.kill()
    os._exit(1)


def exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGTERM)


def run_and_record(
    recorded: list[tuple[Any, Node]], timeline: Timeline, updates: VariableUpdates
) -> tuple[list[np.ndarray], float]:
    """Run, and return each process's output as (samples, steps, ...), and the seconds elapsed after the warm-up.

    `recorded` pairs each process with its `start` and its `integrator` flag. Spikes are read through Lava's external
    pipes, as in its `Extractor`. Only voltages use a sink, because `Var.get` sends one message per value.
    """
    duration = timeline.duration
    ports, readers = [process.s_out for process, _ in recorded], {}
    for index, (process, group) in enumerate(recorded):
        process.s_out.flag_external_pipe(buffer_size=CHANNEL_SIZE)
        if getattr(group, "integrator", False):
            readers[index] = sink.Read(buffer=duration)
            readers[index].connect_var(process.v)
    root = recorded[0][0]
    root.create_runtime(Loihi2SimCfg(select_tag="fixed_pt"), compile_config={"pypy_channel_size": CHANNEL_SIZE})
    finished = Event()
    Thread(target=exit_on_crash, args=(multiprocessing.active_children(), finished), daemon=True).start()

    recordings = [np.empty((duration, *port.shape), np.int32) for port in ports]
    for start, end in pairwise(sorted({0, WARMUP_STEPS, *map(int, updates), duration})):
        if start == WARMUP_STEPS:
            start_time = time.perf_counter()
        set_variables(updates[start])
        root.run(RunSteps(end - start, blocking=False))
        for step in range(start, end):
            for port, values in zip(ports, recordings, strict=True):
                values[step] = port.external_pipe_csp_recv_port.recv()
            print(f"step {step + 1} of {duration}", end="\r" if sys.stdout.isatty() else "\n", flush=True)
        root.wait()
    elapsed_s = time.perf_counter() - start_time
    for index, reader in readers.items():
        recordings[index][:] = np.moveaxis(reader.data.get(), -1, 0)
    finished.set()
    root.stop()
    return [
        values[timeline.compute_chip_steps(group.start)]
        for values, (_, group) in zip(recordings, recorded, strict=True)
    ], elapsed_s


def connect_sink(process: Any, group: Node, duration: int, board: Board) -> Any:
    """Return a buffer on the host that receives the spikes of `process`."""
    port = process.s_out
    if group.kind != "Input":
        adapter = board.output_adapter(shape=port.shape, num_message_bits=WIDE_BITS if get_message_bits(group) else 0)
        port.connect(adapter.inp)
        port = adapter.out
    buffer = sink.RingBuffer(shape=port.shape, buffer=duration)
    port.connect(buffer.a_in)
    return buffer


def run_on_board(
    recorded: list[tuple[Any, Node]], timeline: Timeline, updates: VariableUpdates, board: Board
) -> tuple[list[np.ndarray], float]:
    """As `run_and_record`, through the I/O adapters. With an integrator, it pauses after each step to read `v`."""
    duration, root = timeline.duration, recorded[0][0]
    voltages = {process: list[np.ndarray]() for process, group in recorded if getattr(group, "integrator", False)}
    sinks = {
        process: connect_sink(process, group, duration, board) for process, group in recorded if process not in voltages
    }
    root.create_runtime(board.create_run_config())
    try:
        for start, end in pairwise(
            sorted({*(range(duration) if voltages else (0, WARMUP_STEPS)), *map(int, updates), duration})
        ):
            if start == WARMUP_STEPS:
                start_time = time.perf_counter()
            set_variables(updates[start])
            root.run(RunSteps(end - start))
            for process, values in voltages.items():
                values.append(process.v.get())
        elapsed_s = time.perf_counter() - start_time
        recordings = voltages | {process: buffer.data.get().T for process, buffer in sinks.items()}
    finally:
        root.stop()
    shift = 32 - WIDE_BITS  # extends the sign
    return [
        np.asarray(recordings[process]).astype(np.int32)[timeline.compute_chip_steps(group.start)] << shift >> shift
        for process, group in recorded
    ], elapsed_s


def run_program(
    program: Node, inputs: dict[str, np.ndarray], requested: set[str], board: Board | None = None
) -> tuple[dict[str, np.ndarray], float]:
    sample_count, step_count, _ = next(iter(inputs.values())).shape
    if board and sample_count > 1 and not can_stream(program):  # a new runtime also clears the synapses' buffers
        samples = ({name: values[[index]] for name, values in inputs.items()} for index in range(sample_count))
        results, times_s = zip(*(run_program(program, sample, requested, board) for sample in samples), strict=True)
        return {name: np.concatenate([result[name] for result in results]) for name in requested}, sum(times_s)
    outputs = {
        name: np.empty((sample_count, step_count, prod(program.populations[name].shape)), np.int32)
        for name in requested
    }
    groups, connections = split_program(program, bool(board and board.is_silicon))
    record, stepping_s = partial(run_on_board, board=board) if board else run_and_record, 0.0
    for component in find_connected_components(list(groups), connections):
        if not (recorded := sorted(key for key in component if key[0] in requested)):
            continue
        latency = max(groups[key].start for key in component)
        timeline = Timeline(sample_count, step_count, latency, can_stream(program), is_padded=bool(board))
        processes = {key: build_group(groups[key], inputs.get(key[0]), timeline) for key in sorted(component)}
        synapses = [
            connect(connection, groups, processes, board)
            for connection in connections
            if connection.source in component
        ]
        neurons = [(process, groups[key]) for key, process in processes.items()]
        updates = schedule_state_resets(timeline, neurons, synapses)
        recordings, elapsed_s = record([(processes[key], groups[key]) for key in recorded], timeline, updates)
        stepping_s += elapsed_s
        for key, values in zip(recorded, recordings, strict=True):
            outputs[key[0]][..., groups[key].neurons] = values
    return outputs, stepping_s


class PollingCondition(Condition):
    """Replaces the condition variable of Lava's `CspSelector`, which can miss a notification and then block forever.

    A port notifies it only if its queue was empty at a probe, and the queue can drain before the message is added.
    """

    def wait(self, timeout: float | None = SELECT_TIMEOUT_S) -> bool:
        return super().wait(timeout)


def initialize_runner(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the arguments that all runners share to `parser`, parse them, and prepare this process for Lava."""
    for name in ("inputs", "outputs"):
        parser.add_argument(name, metavar=f"{name.upper()}.h5", nargs="?")
    parser.add_argument("--check", metavar="VECTORS.npz", help="run these test vectors, and exit with 1 on a mismatch")
    parser.add_argument("--supervised", action="store_true", help="end this process group when stdin closes")
    options = parser.parse_intermixed_args()
    if not (options.outputs if options.check is None else options.inputs is None):
        parser.error("give either INPUTS.h5 and OUTPUTS.h5, or --check")
    if options.supervised:
        Thread(target=exit_with_parent, daemon=True).start()
    pypychannel.Condition = PollingCondition

    # Lava opens about a dozen descriptors for each process. macOS refuses an unlimited soft limit.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (2**16 if hard_limit == resource.RLIM_INFINITY else hard_limit, hard_limit)
        )
    return options


def check_vectors(path: str, run: Callable[[list[np.ndarray]], list[np.ndarray]]) -> None:
    """Exit with status 1 unless `run` maps the inputs in `path` to its outputs."""
    if TYPE_CHECKING:
        from . import neurowave_vectors as vectors
    else:
        import neurowave_vectors as vectors  # only here, so that a copy of this file runs alone

    vectors.check_outputs(path, run(vectors.read_arrays(path, "input")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", metavar="PROGRAM.h5")
    parser.add_argument("--outputs-only", action="store_true", help="record only the populations that outputs read")
    parser.add_argument("--hardware", action="store_true", help="run on Loihi 2")
    parser.add_argument("--dry-run", action="store_true", help="run the process graph of --hardware on the CPU")
    options = initialize_runner(parser)
    board = load_board(options.dry_run) if options.hardware or options.dry_run else None
    program = read_program(options.program)
    sizes = {
        name: prod(population.shape) for name, population in program.populations.items() if population.kind == "Input"
    }
    sources = [output.source for output in program.outputs.values()]

    def run_vectors(inputs: list[np.ndarray]) -> list[np.ndarray]:
        if [values.shape[-1] for values in inputs] != list(sizes.values()):
            sys.exit(
                f"{options.check} is for another program: its inputs do not have the sizes {list(sizes.values())}."
            )
        outputs, _ = run_program(program, dict(zip(sizes, inputs, strict=True)), set(sources), board)
        return [outputs[name] for name in sources]

    if options.check:
        check_vectors(options.check, run_vectors)
    else:
        requested = set(sources) if options.outputs_only or board else program.populations.keys() - sizes.keys()
        write_outputs(options.outputs, *run_program(program, read_inputs(options.inputs, sizes), requested, board))


if __name__ == "__main__":
    main()
