"""Users' own loops over time, against the stock model."""

import copy
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from neurowave import accelerate
from neurowave.errors import NeurowaveError
from neurowave.fusion.deferral import recorder
from neurowave.fusion.linear import to_convolution_layout
from tests.helpers.accelerated_models import assert_same_training_step, count_scans, round_parameters
from tests.helpers.random_networks import norse

STEP_COUNT = 8


def create_cell():
    return norse.LIFCell(norse.LIFParameters(v_th=torch.tensor(0.1)))


def keep_value(model, x, t):
    return x


class Network(nn.Module):
    """`transform(model, spikes, t)` runs between the two layers, and `prepare(model, x, t)` before the first."""

    def __init__(self, transform=keep_value, prepare=keep_value):
        super().__init__()
        self.transform, self.prepare = transform, prepare
        self.fc1, self.fc2, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.lif1, self.lif2, self.log = create_cell(), create_cell(), []
        round_parameters(self)

    def forward(self, x, state1=None, state2=None):
        outputs, self.log = [], []
        self.buffer, self.array = torch.zeros(x.shape), np.zeros(x.shape[1:], np.float32)
        self.previous = torch.zeros(x.shape[1:])
        for t in range(len(x)):
            spikes, state1 = self.lif1(self.fc1(self.prepare(self, x[t], t)), state1)
            self.previous, state2 = self.lif2(self.fc2(self.transform(self, spikes, t)), state2)
            outputs.append(self.previous)
        return torch.stack(outputs), state1, state2, self.log, self.buffer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def create_spikes(step_count=STEP_COUNT, *shape):
    return (torch.rand(step_count, *(shape or (4, 6))) < 0.5).float()


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


apply_double = Double.apply


def record_spikes(model, x, t):
    model.log += [x, x.view(-1), x.sum()]
    return x


def write_row(model, x, t):
    model.buffer[t] = x
    return x


def accumulate_in_place(model, x, t):
    model.buffer += x
    return x


def read_written_row(model, x, t):
    model.buffer[t] = x
    return model.buffer[t] + model.buffer[t - 1]


def change_through_view(model, x, t):
    x = x * 1
    x[:, :2].mul_(2)
    return x


def change_base_of_view(model, x, t):
    x = x * 1
    view = x.view(2, -1)
    x += 1
    return view.view(x.shape)


def change_after_use(model, x, t):
    x = x * 1
    result = x + 1
    x.mul_(3)
    return result + x


def change_threshold(model, x, t):
    model.lif2.p = model.lif2.p._replace(v_th=torch.tensor(0.1 + t / 8))
    return x


def change_threshold_in_place(model, x, t):
    model.lif2.p.v_th.fill_(0.1 + t / 8)
    return x


def change_bias(model, x, t):
    model.fc2.bias.data += 0.25
    return x


def count_without_gradient(model, x, t):
    with torch.no_grad():
        constant = x * 2
    return x + constant


def use_autocast(model, x, t):
    with torch.autocast("cpu"):
        return model.fc1(x).float()


def clip_gradient(model, x, t):
    if (x := x * 1).requires_grad:
        x.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return x


def use_another_thread(model, x, t):
    is_grad_enabled = torch.is_grad_enabled()
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(torch.set_grad_enabled(is_grad_enabled)(lambda: x * 2)).result()


def reuse_tensor(model, x, t):
    model.buffer.data[0] = x
    return model.buffer.data[0]


def reuse_array(model, x, t):
    model.array[:] = np.arange(6) % (t + 1)
    return torch.from_numpy(model.array)


def call_as_extension(function, *args):
    """As a C++ extension that is not registered as an operator does."""
    with torch._C.DisableTorchFunction():
        return function(*args)


def refill_in_extension(model, x, t):
    model.input = model.input if t else torch.empty(x.shape)
    return call_as_extension(model.input.copy_, x)


REORDERED = {
    "plain": keep_value,
    "recorded": record_spikes,
    "written to a row": write_row,
    "accumulated in place": accumulate_in_place,
    "changed after use": change_after_use,
    "without gradient": count_without_gradient,
    "stacked": lambda model, x, t: torch.stack([x, x * 2], dim=-1).sum(-1),
    "detached": lambda model, x, t: x + x.detach(),
    "dropout": lambda model, x, t: F.dropout(F.dropout(x * 1, 0.5, inplace=True), 0.75, model.training),
    "noise": lambda model, x, t: x + torch.randint(2, x.shape) * torch.ones_like(x),
    "batch norm": lambda model, x, t: model.norm(x) * 0 + x,
    "views": lambda model, x, t: torch.cat([x[:, 3:], x.transpose(0, 1)[:3].permute(1, 0)], 1).contiguous().float(),
    "in-place activation": lambda model, x, t: F.relu(1 - 2 * x, inplace=True),
    "broadcast": lambda model, x, t: x * x.sum(0) - x.sum() / 8,
}
NOT_REORDERED = {
    "branch on a value": lambda model, x, t: x if x.sum() > 8 else 1 - x,
    "depends on the step": lambda model, x, t: x * t,
    "feedback": lambda model, x, t: x + model.previous,
    "custom function": lambda model, x, t: apply_double(x),
    "checkpoint": lambda model, x, t: checkpoint(lambda y: model.fc1(y) * y, x, use_reentrant=False),
    "vmap": lambda model, x, t: torch.vmap(torch.cumsum, (0, None))(x, 0),
    "torch.func": lambda model, x, t: torch.func.grad(lambda y: y.square().sum())(x),
    "NumPy": lambda model, x, t: torch.from_numpy(x.detach().numpy() * 2) + x,
    "written row is read": read_written_row,
    "changed through a view": change_through_view,
    "base of a view is changed": change_base_of_view,
    "threshold is replaced": change_threshold,
    "threshold is changed in place": change_threshold_in_place,
    "bias is changed": change_bias,
    "autocast": use_autocast,
    "gradient hook": clip_gradient,
    "another thread": use_another_thread,
}


@pytest.mark.parametrize("name", REORDERED)
def test_loop_runs_layer_by_layer(name):
    fast, result = assert_same_training_step(Network(REORDERED[name]), create_spikes())
    assert count_scans(result[0]) == 2
    assert not fast.acceleration.left_alone


@pytest.mark.parametrize("name", NOT_REORDERED)
def test_loop_that_cannot_be_reordered_has_the_same_results_and_a_reason(name, caplog):
    fast, _ = assert_same_training_step(Network(NOT_REORDERED[name]), create_spikes())
    assert "one step at a time" in fast.acceleration.left_alone[""]
    assert fast.acceleration.left_alone[""] in caplog.text


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchscript_functions_get_real_tensors():
    scripted = torch.jit.trace(lambda x: x * 2, torch.ones(1))
    assert_same_training_step(Network(lambda model, x, t: scripted(x)), create_spikes())


@pytest.mark.slow
def test_compiled_functions_get_real_tensors():
    compiled = torch.compile(lambda x, y: x * 2 + y, backend="eager")
    model = Network(lambda model, x, t: compiled(write_row(model, x, t), model.buffer[t]))
    x = create_spikes()
    assert torch.equal(accelerate(model)(x)[0], model(x)[0])


@pytest.mark.parametrize(
    "prepare", [reuse_tensor, reuse_array, refill_in_extension, lambda model, x, t: model.buffer[0]]
)
def test_input_buffers_that_the_loop_reuses(prepare):
    model, x = Network(prepare=prepare), create_spikes()
    with torch.no_grad():
        torch.testing.assert_close(accelerate(model)(x), model(x), rtol=0, atol=0)


def test_lengths_batch_sizes_modes_and_parameters_may_change():
    model = Network(REORDERED["dropout"])
    fast = accelerate(model)
    for step_count, batch_size in (8, 4), (1, 4), (5, 1), (12, 3):
        x = create_spikes(batch_size, step_count, 6).transpose(0, 1)
        results = [(torch.manual_seed(0), network(x))[1] for network in (fast, model)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
        model.train(not model.training)
        model.fc1.weight = nn.Parameter(model.fc1.weight.flip(0))
        model.lif1.dt *= 2
    with torch.inference_mode():
        torch.testing.assert_close(fast(x)[0].shape, x.shape)


def test_deferral_stops_after_a_single_step_and_resumes_after_a_loop():
    types = []
    fast = accelerate(Network(lambda model, x, t: types.append(type(x)) or x))
    scan_counts = [count_scans(fast(create_spikes(step_count))[0]) for step_count in (1, 1, 4, 4)]
    assert [tensor_type is torch.Tensor for tensor_type in types[:2]] == [False, True]
    assert scan_counts == [2, 2, 8, 2]


def test_state_is_carried_between_calls():
    model = Network()
    states = [
        type(state)(*(value.detach().requires_grad_() for value in state)) for state in Network()(create_spikes())[1:3]
    ]
    assert count_scans(assert_same_training_step(model, create_spikes(), *states)[1][0]) == 2


def test_hooks_see_every_step_and_no_deferred_tensor_outlives_an_error():
    model, outputs = Network(lambda model, x, t: x if t < 5 else 1 / 0), []
    model.fc1.register_forward_hook(lambda module, args, output: outputs.append(output))
    x = create_spikes()
    with pytest.raises(ZeroDivisionError):
        accelerate(model)(x)
    assert Counter(map(type, outputs)) == {torch.Tensor: 6}
    assert torch.equal(torch.stack(outputs), F.linear(x[:6], model.fc1.weight, model.fc1.bias))
    assert "setup_context" not in vars(type(torch.autograd.Function))


def test_a_late_gradient_hook_is_refused_and_reordering_can_be_disabled():
    def register_late(model, x, t):
        result = x * 2
        x.register_hook(torch.clone)
        return result

    with pytest.raises(NeurowaveError, match="would be partial"):
        accelerate(Network(register_late))(create_spikes())
    fast = accelerate(Network(register_late), reorder_loops=False)
    assert count_scans(fast(create_spikes())[0]) == 2 * STEP_COUNT


def test_copies_and_pickles_still_reorder():
    fast, x = accelerate(Network()), create_spikes()
    for other in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert count_scans(output := other(x)[0]) == 2
        assert torch.equal(output, fast(x)[0])


class ConvolutionalNetwork(nn.Module):
    def __init__(self, is_static):
        super().__init__()
        self.is_static = is_static
        layers = nn.Conv2d(2, 4, 3, padding=1), create_cell(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1, 2), create_cell()
        self.features, self.fc, self.readout = norse.SequentialState(*layers), nn.Linear(16, 3), norse.LICell()
        round_parameters(self)

    def forward(self, x):
        state, readout_state, total = None, None, 0
        for step in x:
            spikes, state = self.features(x[0] if self.is_static else step, state)
            voltage, readout_state = self.readout(self.fc(spikes.view(len(spikes), -1)), readout_state)
            total += voltage
        return total, state, readout_state


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("chunk_length", [1, 3, STEP_COUNT])
def test_convolutional_loop_runs_in_chunks(chunk_length, is_static, monkeypatch):
    monkeypatch.setattr(recorder, "CHUNK_SIZE", chunk_length * 2 * 4 * 8 * 8)
    fast, result = assert_same_training_step(ConvolutionalNetwork(is_static), create_spikes(STEP_COUNT, 2, 2, 8, 8))
    assert count_scans(result[0]) == 3 * -(-STEP_COUNT // chunk_length)
    assert not fast.acceleration.left_alone


def test_loop_on_another_device_runs_layer_by_layer():
    """The meta device refuses any operand on the CPU, as CUDA does."""
    fast = accelerate(ConvolutionalNetwork(False)).to("meta")
    total, *_ = fast(torch.empty(STEP_COUNT, 2, 2, 8, 8, device="meta"))
    total.sum().backward()
    assert count_scans(total) == 3 and all(parameter.grad.is_meta for parameter in fast.parameters())


def test_convolutions_on_another_device_keep_their_layout():
    """On CUDA, the gradient of padded average pooling is wrong in the channels-last layout."""
    fast = accelerate(norse.SequentialState(norse.Lift(nn.Conv2d(2, 4, 3)), norse.LI())).to("meta")
    _, (_, state) = fast(torch.empty(4, 3, 2, 6, 6, device="meta"))
    assert state.v.is_contiguous()
    samples = torch.empty(3, 2, 6, 6, device="meta")
    assert to_convolution_layout(samples, (3, 3), (1, 1), 1).is_contiguous()


class RecurrentNetwork(nn.Module):
    def __init__(self, width, records_voltage):
        super().__init__()
        self.tau_mem_inv, self.tau_syn_inv = (nn.Parameter(100 + 100 * torch.rand(width)) for _ in range(2))
        self.cell, self.records_voltage = norse.LIFRecurrentCell(6, width, autapses=True), records_voltage
        round_parameters(self.cell, gain=1)

    def forward(self, x):
        self.cell.p = norse.LIFParameters(self.tau_syn_inv, self.tau_mem_inv, v_th=torch.tensor(0.1))
        state, outputs = None, []
        for step in x:
            spikes, state = self.cell(step, state)
            outputs.append(spikes + state.v if self.records_voltage else spikes)
        return torch.stack(outputs), state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "batch_shape", "records_voltage"), [(50, (7,), False), (24, (), False), (5, (2, 3), True)]
)
def test_recurrent_cell_with_learned_time_constants_is_one_kernel(width, batch_shape, records_voltage):
    _, result = assert_same_training_step(RecurrentNetwork(width, records_voltage), create_spikes(12, *batch_shape, 6))
    assert count_scans(result[0]) == 1


class RecordingLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.cell, self.readout = nn.Linear(4, 8), norse.LIFCell(), nn.Linear(8, 2)

    def forward(self, x):
        state, spikes, outputs = None, [], []
        for step in x:
            z, state = self.cell(self.hidden(step), state)
            spikes.append(z)
            outputs.append(self.readout(z))
        return torch.stack(outputs), spikes


GRADIENT_REQUESTS = {
    "grad": lambda loss, x: torch.autograd.grad(loss, x, allow_unused=True),
    "edge": lambda loss, x: torch.autograd.grad(loss, get_gradient_edge(x), allow_unused=True),
    "inputs": lambda loss, x: loss.backward(inputs=[x]),
    "retain_grad": lambda loss, x: (x.retain_grad(), loss.backward()),
    "hook": lambda loss, x: x.register_hook(torch.clone),
}


@pytest.mark.parametrize("is_in_loss", [False, True])
@pytest.mark.parametrize("name", GRADIENT_REQUESTS)
def test_partial_gradient_of_a_returned_step_raises(name, is_in_loss):
    output, spikes = accelerate(RecordingLoop())(torch.rand(6, 3, 4))
    loss = output.sum() + (spikes[2].sum() if is_in_loss else 0)
    loss.backward(retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, output)[0], torch.ones_like(output))
    with pytest.raises(NeurowaveError, match="would be partial"):
        GRADIENT_REQUESTS[name](loss, spikes[2])


@pytest.mark.parametrize("read", [torch.clone, torch.Tensor.data_ptr])
@pytest.mark.parametrize("write", [write_row, accumulate_in_place])
def test_extension_that_reads_a_pending_write_gets_an_error(write, read):
    model = Network(lambda model, x, t: (write(model, x, t), call_as_extension(read, model.buffer))[0])
    with pytest.raises((NeurowaveError, RuntimeError), match=r"reorder_loops=False|data pointer"):
        accelerate(model)(create_spikes())
    assert type(model.buffer) is torch.Tensor
    assert model.buffer.shape == (STEP_COUNT, 4, 6)


@pytest.mark.parametrize("create_alias", [torch.Tensor.detach, torch.Tensor.numpy])
def test_alias_of_a_written_tensor_sees_each_write(create_alias):
    def read_alias(model, x, t):
        if t == 0:
            model.alias = create_alias(model.buffer)
        model.buffer[t] = x
        model.log.append(call_as_extension(lambda: torch.tensor(model.alias.tolist())))
        return x

    assert_same_training_step(Network(read_alias), create_spikes())


class WritingLoop(RecordingLoop):
    def __init__(self, shape, create_index):
        super().__init__()
        self.shape, self.create_index = shape, create_index
        self.cell = create_cell()
        round_parameters(self)

    def forward(self, x):
        state, outputs = None, torch.zeros(self.shape)
        for t, step in enumerate(x):
            outputs[self.create_index(t)], state = self.cell(self.hidden(step), state)
        return outputs, state


@pytest.mark.parametrize(
    ("shape", "create_index"),
    [
        ((9, 8, 8), lambda t: (t + 1, slice(None), ...)),
        ((8, 8, 8), lambda t: (slice(None), t)),
        ((8, 8, 8), lambda t: (..., t)),
        ((8, 8, 8), lambda t: 7 - t),
        ((8, 8, 8), lambda t: t - 8),
        ((8, 8, 8), lambda t: t // 2),
        ((8, 2, 8, 8), lambda t: t),
        ((8, 2, 8, 8), lambda t: (t, 1)),
    ],
)
def test_writes_to_slices(shape, create_index):
    _, result = assert_same_training_step(WritingLoop(shape, create_index), create_spikes(8, 8, 4))
    assert count_scans(result[0]) == 1


@pytest.mark.slow
def test_loop_runs_under_the_profiler():
    with torch.profiler.profile(record_shapes=True):
        assert_same_training_step(Network(write_row), create_spikes(3))
