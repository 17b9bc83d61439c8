import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.sparse import csr_array

from neurowave.backends.loihi.engine.engine import Engine
from neurowave.backends.loihi.lava import driver, environment
from neurowave.backends.loihi.lava.driver import run_in_lava
from neurowave.backends.loihi.program import (
    WIDE_MAX,
    AdaptiveLif,
    ConvConnection,
    Input,
    PassThroughNeurons,
    Program,
    SparseConnection,
)
from neurowave.backends.loihi.serialization import write_program
from neurowave.errors import InputError, NeurowaveError
from tests.helpers.reference_simulator import (
    create_fixed_point_lif,
    create_graded_program,
    create_random_program,
    create_stateful_program,
    simulate,
)

pytestmark = pytest.mark.lava
needs_proc = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="finds processes through /proc")


def assert_lava_equals_reference(program, inputs):
    expected, run = simulate(program, inputs), run_in_lava(program, inputs)
    assert run.emitted.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(run.emitted[name], values, err_msg=name)
    return run.emitted


def create_identity(source, target, size, weight=1, exponent=0, lag=0):
    return SparseConnection(source, target, csr_array(weight * np.eye(size, dtype=np.int8)), exponent, lag)


def create_conv(source, target, shape, weight, result, groups=1, exponent=0):
    return ConvConnection(source, target, shape, weight, (1, 1), (0, 0), (1, 1), groups, result, (0, 1, 2), exponent)


def list_group_members(group):
    """The live processes in a process group."""
    return [pid for pid, _, pgid in list_processes() if pgid == group]


def list_processes():
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, group = path.read_text().rpartition(")")[2].split()[:3]
            if state != "Z":
                yield int(path.parent.name), int(parent), int(group)


def list_shared_memory(pid):
    return [Path(word) for word in Path(f"/proc/{pid}/maps").read_text().split() if "/psm_" in word]


def wait_until(predicate):
    deadline = time.monotonic() + 120
    while not (result := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.large(keep=1)
def test_lava_equals_the_reference(seed):
    emitted = assert_lava_equals_reference(*create_random_program(seed))
    assert all(0.02 < values.mean() < 0.9 for name, values in emitted.items() if name.endswith(("lif", "kinds")))


@pytest.mark.parametrize("seed", range(2))
def test_graded_convolutions_wide_relays_and_thresholds(seed):
    emitted = assert_lava_equals_reference(*create_graded_program(seed))
    assert abs(emitted["wide.0"]).max() > 2**16
    assert all((emitted[name] != 0).mean() > 0.02 for name in ("narrow.0", "narrow.1", "lif"))


@pytest.mark.parametrize("seed", range(1, 1 + int(os.environ.get("NEUROWAVE_LAVA_SEEDS", "1"))))
def test_adaptive_and_sigma_delta_neurons_with_initial_states(seed):
    assert_lava_equals_reference(*create_stateful_program(seed))


def test_many_parameter_sets_run_as_one_process_for_each_population():
    """Split by parameter set, these would take thousands of processes."""
    rng, size = np.random.default_rng(0), 40
    du, dv, vth, dr = rng.integers([2000, 100, 20, 0], [4096, 2000, 100, 4096], (size, 4)).T
    lif = create_fixed_point_lif((size,), du, dv, vth)
    populations = {"x": Input((size,), True), "adaptive": AdaptiveLif(**vars(lif), dr=dr), "lif": lif}
    weight = csr_array(rng.integers(-20, 26, (size, size)))
    connections = create_identity("x", "adaptive", size), SparseConnection("adaptive", "lif", weight)
    program = Program(populations, connections, {}, {"x": 0, "adaptive": 1, "lif": 2})
    emitted = assert_lava_equals_reference(program, {"x": rng.integers(-30, 60, (1, 12, size))})
    assert all(0.02 < spikes.mean() < 0.9 for spikes in emitted.values())


def test_24_bit_relay_and_threshold_at_their_boundary_values():
    populations = {
        "x": Input((1, 1, 3), True),
        "wide": PassThroughNeurons((1, 1, 1), is_24_bit=True),
        "up": PassThroughNeurons((1,)),
    }
    populations |= {"down": PassThroughNeurons((1,)), "above": PassThroughNeurons((1,), threshold=252)}
    connections = (
        create_conv("x", "wide", (1, 1, 3), np.array([64, 0, 0]).reshape(1, 1, 1, 3), (1, 1, 1), exponent=2),
        create_conv("x", "wide", (1, 1, 3), np.array([0, 1, 0]).reshape(1, 1, 1, 3), (1, 1, 1)),
        create_identity("wide", "up", 1, weight=127, exponent=-22),
        create_identity("wide", "down", 1, weight=-127, exponent=-15),
        create_identity("wide", "above", 1, weight=127, exponent=-22),
    )
    program = Program(populations, connections, {}, dict.fromkeys(populations, 2) | {"x": 0, "wide": 1})
    inputs = {"x": np.array([[[32767, 255, 9], [-32768, 0, 9], [32600, 0, 9], [0, -1, 9]]])}
    emitted = assert_lava_equals_reference(program, inputs)
    assert emitted["wide"].ravel().tolist()[:2] == [WIDE_MAX, -WIDE_MAX - 1]
    assert emitted["up"].ravel().tolist() == [253, -254, 252, -1]
    assert emitted["above"].ravel().tolist() == [253, 0, 0, 0]
    activity = Engine(program).run(inputs, keep=emitted)
    np.testing.assert_equal(activity.emitted, emitted)
    assert not any(activity.wraps.values()) and not any(activity.overflows.values())


def test_only_outputs_are_recorded_on_request():
    program, inputs = create_random_program(3, samples=1)
    expected, run = simulate(program, inputs), run_in_lava(program, inputs, record_all=False)
    np.testing.assert_equal(
        run.emitted, {output.source: expected[output.source] for output in program.outputs.values()}
    )
    assert run.stepping_s > 0


def test_kernel_axes_exponents_many_groups_and_unconnected_populations():
    populations = {"x": Input((4, 5, 1), False), "wide": Input((1, 1, 130), False), "unused": Input((2,), True)}
    start = dict.fromkeys(populations, 0)
    populations |= {
        "taps": PassThroughNeurons((3, 3, 1)),
        "twice": PassThroughNeurons((20,)),
        "a/groups": PassThroughNeurons((260,)),
        "empty": PassThroughNeurons((20,)),
    }
    populations["alone"] = create_fixed_point_lif((1,), vth=1499, bias=3000, exponent=4)
    connections = (
        create_conv("x", "taps", (4, 5, 1), np.arange(1, 7).reshape(1, 2, 3, 1), (3, 3, 1), exponent=3),
        create_identity("x", "twice", 20, weight=6, exponent=3),
        create_identity("x", "twice", 20, weight=-1),
        create_identity("x", "empty", 20, weight=0),
        create_conv(
            "wide", "a/groups", (1, 1, 130), np.arange(260).reshape(-1, 1, 1, 1) % 99 + 1, (1, 1, 260), groups=130
        ),
    )
    start = dict.fromkeys(populations, 1) | start | {"twice": 64, "empty": 3}
    inputs = {
        "x": np.broadcast_to(np.arange(20) == 7, (2, 3, 20)),
        "wide": np.random.default_rng(0).integers(2, size=(2, 3, 130)),
        "unused": np.zeros((2, 3, 2), int),
    }
    emitted = assert_lava_equals_reference(Program(populations, connections, {}, start), inputs)
    assert (emitted["taps"][0, 0] / 8).tolist() == [6, 5, 4, 3, 2, 1, 0, 0, 0]
    assert emitted["twice"][1, 2, 7] == 47
    assert emitted["alone"][..., 0].tolist() == [[0, 1, 0]] * 2


def test_current_wraps_and_voltage_saturates():
    edge = 2**23 // 64 // 8
    x = np.random.default_rng(0).integers(-(2**15), 2**15, (2, 12, 64))
    x[0, 0, :4] = edge, edge + 1, -edge, 1 - edge
    populations = {
        "x": Input((64,), True),
        "once": create_fixed_point_lif((64,)),
        "far": create_fixed_point_lif((64,), du=0, vth=2**17 - 1),
    }
    connections = (create_identity("x", "once", 64, weight=8), create_identity("x", "far", 64, weight=20))
    program = Program(populations, connections, {}, {"x": 0, "once": 1, "far": 1})
    assert assert_lava_equals_reference(program, {"x": x})["once"][0, 0, :4].tolist() == [1, 0, 1, 0]


def test_exponent_applies_to_both_kinds_of_connection_and_a_large_bias_stays_positive():
    populations = {
        "x": Input((1, 1, 1), False),
        "conv": PassThroughNeurons((1, 1, 1)),
        "dense": PassThroughNeurons((1,)),
    }
    populations["biased"] = create_fixed_point_lif((1,), bias=3000, exponent=4, integrator=True)
    connections = (
        create_conv("x", "conv", (1, 1, 1), np.full((1, 1, 1, 1), 6), (1, 1, 1), exponent=3),
        create_identity("x", "dense", 1, weight=6, exponent=3),
    )
    program = Program(populations, connections, {}, dict.fromkeys(populations, 1) | {"x": 0})
    emitted = assert_lava_equals_reference(program, {"x": np.ones((1, 1, 1), int)})
    assert {name: values.item() for name, values in emitted.items()} == {"conv": 48, "dense": 48, "biased": 48000}
    too_large = replace(program, populations=populations | {"biased": create_fixed_point_lif((1,), bias=48000)})
    with pytest.raises(InputError, match="'biased' has a bias_mantissa out of range"):
        run_in_lava(too_large, {"x": np.ones((1, 1, 1), int)})


def test_a_lag_delivers_zeros_before_its_sample():
    """The source fires on every step, from its bias alone, and starts after one of its targets."""
    populations = {
        "x": Input((1,), False),
        "early": PassThroughNeurons((1,)),
        "busy": create_fixed_point_lif((1, 1, 1), bias=100),
    }
    populations |= {
        "conv": PassThroughNeurons((1, 1, 1)),
        "total": create_fixed_point_lif((1,), u=-7, v=5, integrator=True),
    }
    connections = (
        create_identity("busy", "early", 1, lag=3),
        replace(create_conv("busy", "conv", (1, 1, 1), np.ones((1, 1, 1, 1), int), (1, 1, 1)), lag=1),
        create_identity("busy", "total", 1, lag=2),
    )
    program = Program(populations, connections, {}, {"x": 0, "early": 1, "busy": 3, "conv": 3, "total": 6})
    emitted = assert_lava_equals_reference(program, {"x": np.zeros((2, 5, 1), int)})
    assert emitted["early"][..., 0].tolist() == [[0, 0, 0, 1, 1]] * 2
    assert emitted["conv"][..., 0].tolist() == [[0, 1, 1, 1, 1]] * 2
    assert emitted["total"][..., 0].tolist() == [[5, 5, 69, 133, 197]] * 2


def create_dense_chain(*sizes):
    rng = np.random.default_rng(0)
    populations = {"0": Input(sizes[:1], False)} | {
        str(i): create_fixed_point_lif((n,), vth=50) for i, n in enumerate(sizes) if i
    }
    weights = [csr_array(rng.integers(-20, 60, (sizes[i + 1], sizes[i]))) for i in range(len(sizes) - 1)]
    connections = tuple(SparseConnection(str(i), str(i + 1), weight) for i, weight in enumerate(weights))
    return Program(populations, connections, {}, {name: int(name) for name in populations})


@needs_proc
def test_repeated_runs_keep_no_handle_process_or_shared_memory(monkeypatch):
    program, inputs = create_dense_chain(3, 2), {"0": np.ones((1, 5, 3), int)}
    groups, segments, monitor = [], set(), driver._monitor_child

    def monitor_and_record(child, *arguments):
        groups.append(child.pid)
        segments.update(wait_until(lambda: list_shared_memory(child.pid)))
        return monitor(child, *arguments)

    monkeypatch.setattr(driver, "_monitor_child", monitor_and_record)
    handles = []
    for _ in range(3):
        assert run_in_lava(program, inputs).emitted["1"].any()
        handles.append(len(list(Path("/proc/self/fd").iterdir())))
    assert max(handles) == handles[0]
    assert wait_until(lambda: not any(map(list_group_members, groups)))
    assert not any(segment.exists() for segment in segments)


def test_a_copy_of_the_runner_works_without_neurowave(tmp_path):
    program, spikes = create_dense_chain(4, 3, 2), np.random.default_rng(0).integers(2, size=(1, 10, 4))
    shutil.copy(driver.RUNNER, tmp_path)
    (tmp_path / "neurowave.py").write_text("raise ImportError('neurowave is not installed')")
    write_program(program, tmp_path / "program.h5")
    with h5py.File(tmp_path / "inputs.h5", "w") as file:
        file["0"] = spikes
    names = driver.RUNNER.name, "program.h5", "inputs.h5", "outputs.h5"
    driver.run_supervised([str(tmp_path / name) for name in names], str(tmp_path), inactivity_timeout_s=300)
    with h5py.File(tmp_path / "outputs.h5") as file:
        assert file["2"][()].any()
        np.testing.assert_equal({name: data[()] for name, data in file.items()}, simulate(program, {"0": spikes}))


DELAYED_ENQUEUE_SCRIPT = """
import runpy, sys, threading, time
from lava.magma.compiler.channels.pypychannel import CspRecvQueue

def put_after_delay(queue, item):
    if threading.current_thread().name.startswith("service_to_process"):
        time.sleep(0.03)
    queue.put(item, block=False)

CspRecvQueue.put_nowait = put_after_delay
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_run_finishes_when_lavas_receiving_threads_are_preempted(tmp_path, monkeypatch):
    """Lava notifies nobody of a message if the one before is consumed between its probe and its `put_nowait`."""
    monkeypatch.setattr(driver, "INACTIVITY_TIMEOUT_S", 20)
    program, spikes = create_dense_chain(4, 3, 2), np.random.default_rng(0).integers(2, size=(1, 10, 4))
    write_program(program, path := tmp_path / "program.h5")
    command = ["-c", DELAYED_ENQUEUE_SCRIPT, str(driver.RUNNER), str(path)]
    result = driver.execute_runner(command, program, {"0": spikes}, str(tmp_path))
    np.testing.assert_equal(result.emitted, simulate(program, {"0": spikes}))


@pytest.mark.large
def test_130_processes_run_under_the_usual_descriptor_limit():
    names = [f"layer.{i}" for i in range(66)]
    populations = {name: PassThroughNeurons((2,)) for name in names} | {names[0]: Input((2,), True)}
    connections = tuple(create_identity(names[i], names[i + 1], 2) for i in range(65))
    program = Program(populations, connections, {}, {name: i for i, name in enumerate(names)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        emitted = run_in_lava(program, {names[0]: np.array([[[5, -7]]])}).emitted
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert emitted[names[-1]].tolist() == [[[5, -7]]]


ENDLESS_RUN = """
import signal
import numpy as np
from neurowave.backends.loihi.program import Input
from neurowave.backends.loihi.program import Program
from neurowave.backends.loihi.program import PassThroughNeurons
from neurowave.backends.loihi.lava.driver import run_in_lava
signal.signal(signal.SIGINT, signal.default_int_handler)
program = Program({"x": Input((1,), False), "relay": PassThroughNeurons((1,))}, (), {}, {"x": 0, "relay": 0})
run_in_lava(program, {"x": np.zeros((1, 10**6, 1), bool)})
"""


@needs_proc
@pytest.mark.parametrize(
    ("target", "signal_number", "message"),
    [
        ("caller", signal.SIGINT, "KeyboardInterrupt"),
        ("caller", signal.SIGTERM, "NeurowaveError: The Lava run was stopped by SIGTERM"),
        ("caller", signal.SIGKILL, ""),
        ("fork", signal.SIGKILL, "One of Lava's processes died"),
    ],
)
@pytest.mark.large(keep=2)
def test_interrupted_run_leaks_no_process_or_shared_memory(target, signal_number, message):
    environment.get_lava_directory()
    with subprocess.Popen([sys.executable, "-c", ENDLESS_RUN], stderr=subprocess.PIPE, text=True) as caller:
        try:
            (runner,) = wait_until(lambda: [pid for pid, parent, _ in list_processes() if parent == caller.pid])
            # The runner, the resource tracker, the memory manager, the relay and Lava's scheduler.
            wait_until(lambda: len(list_group_members(runner)) >= 5)
            time.sleep(0.5)
            segments = list_shared_memory(runner)
            os.kill(caller.pid if target == "caller" else max(list_group_members(runner)), signal_number)
            assert message in caller.communicate(timeout=120)[1]
        finally:
            caller.kill()
    assert wait_until(lambda: not list_group_members(runner))
    assert segments and not any(segment.exists() for segment in segments)


@pytest.fixture
def mock_runner(tmp_path, monkeypatch):
    """Replace the runner by one that forks, takes shared memory and runs `body`. Then check that both are released."""
    record_path = tmp_path / "record"

    def install(body):
        script = tmp_path / "runner.py"
        script.write_text(
            "import os, signal, sys, time\n"
            "from multiprocessing.shared_memory import SharedMemory\n"
            "memory = SharedMemory(create=True, size=8)\n"
            f"with open({str(record_path)!r}, 'w') as file: file.write(f'{{os.getpid()}} {{memory.name}}')\n"
            "if not os.fork(): time.sleep(600)\n" + body
        )
        monkeypatch.setattr(driver, "RUNNER", script)
        monkeypatch.setattr(driver, "TIMEOUT_S_PER_VALUE", 0)
        monkeypatch.setattr(driver, "TIMEOUT_S_PER_PROCESS", 0)
        monkeypatch.setattr(driver, "get_lava_environment", lambda: dict(os.environ))

    yield install
    group, segment = record_path.read_text().split()
    assert wait_until(lambda: not list_group_members(int(group)))
    assert not Path("/dev/shm", segment).exists()


@needs_proc
def test_inactivity_timeout_reports_a_hang(mock_runner, monkeypatch):
    mock_runner("os.kill(os.getpid(), signal.SIGSTOP)")
    monkeypatch.setattr(driver, "INACTIVITY_TIMEOUT_S", 2)
    with pytest.raises(NeurowaveError, match="Lava hung"):
        run_in_lava(*create_random_program(0))


@needs_proc
def test_crash_is_reported_with_its_cause(mock_runner):
    mock_runner("raise MemoryError('no room')")
    with pytest.raises(NeurowaveError, match=r"(?s)exit status 1.*MemoryError: no room"):
        run_in_lava(*create_random_program(0))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("in.graded", lambda x: x[..., :5], r"has shape .*\(samples, steps, 7\)"),
        ("in.graded", lambda x: x[:, :2], "same number of samples and steps"),
        ("in.graded", lambda x: x[0], "has shape"),
        ("in.graded", lambda x: x[:1], "same number of samples"),
        ("in.graded", lambda x: x * 100, "integers from -32768 to 32767"),
        ("in.spikes", lambda x: x * 2, "integers from 0 to 1"),
        ("in.spikes", lambda x: x / 2, "integers from 0 to 1"),
        ("extra", lambda x: x, "was given"),
    ],
)
def test_wrong_input_is_refused_before_anything_starts(name, change, message, monkeypatch):
    monkeypatch.delattr("neurowave.backends.loihi.lava.driver.run_supervised")
    program, inputs = create_random_program(0)
    with pytest.raises(InputError, match=message):
        run_in_lava(program, inputs | {name: change(inputs.get(name))})


def test_failed_install_says_why_and_can_be_retried(tmp_path, monkeypatch, capsys):
    statuses = [1, 0]

    def run_pip(command, **_):
        module = Path(command[command.index("--target") + 1], "lava/magma/compiler/var_model.py")
        module.parent.mkdir(parents=True)
        module.touch()
        return subprocess.CompletedProcess(command, statuses.pop(0), stderr="ERROR: no route to the index")

    monkeypatch.setenv("NEUROWAVE_CACHE", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", run_pip)
    with pytest.raises(NeurowaveError, match="no route to the index"):
        environment.get_lava_directory()
    assert not any(path.is_dir() for path in tmp_path.iterdir())
    assert environment.get_lava_directory() == environment.get_lava_directory() == next(tmp_path.glob("*/lava")).parent
    assert capsys.readouterr().err.count("Installing Lava") == 2


def test_too_new_a_python_is_refused(monkeypatch):
    monkeypatch.setattr(environment, "NEWEST_PYTHON", (3, 10))
    with pytest.raises(NeurowaveError, match=r"Python 3\.11 to 3\.13"):
        environment.get_lava_directory()
