"""Calls that are replayed without the model's Python code, and calls that must not be, against the stock model."""

import copy
import gc
import pickle
import random
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from neurowave import accelerate
from neurowave.errors import NeurowaveError
from neurowave.fusion.deferral import recorder, tape
from neurowave.fusion.deferral.tape import Tape
from tests.helpers.accelerated_models import assert_near, list_tensors, round_parameters
from tests.helpers.random_networks import norse

pytestmark = pytest.mark.slow

CALL_COUNT = 4  # the second is recorded
SCALE = 1.0
LOG = []


@dataclass
class Settings:
    gain: float = 1.0


def keep_value(model, x):
    return x


class Network(nn.Module):
    """`transform(model, spikes)` runs between the two layers, and `finish(model, outputs)` after the loop."""

    offset = 0.0

    def __init__(self, transform=keep_value, finish=keep_value):
        super().__init__()
        self.transform, self.finish = transform, finish
        self.fc1, self.fc2 = round_parameters(nn.Linear(6, 6)), round_parameters(nn.Linear(6, 6))
        self.rate = nn.Parameter(torch.full((6,), 250.0))
        self.lif = norse.LIFCell(norse.LIFParameters(tau_mem_inv=self.rate, v_th=torch.tensor(0.1)))
        self.readout, self.settings, self.gains = norse.LICell(), Settings(), [1.0]
        self.log, self.count, self.last, self.mask = [], 0, None, torch.ones(6)

    def forward(self, x, state=None):
        readout_state, outputs = None, []
        for t in range(len(x)):
            spikes, state = self.lif(self.fc1(x[t]), state)
            voltage, readout_state = self.readout(self.fc2(self.transform(self, spikes)), readout_state)
            outputs.append(voltage)
        return self.finish(self, torch.stack(outputs)), state


@pytest.fixture
def replays(monkeypatch):
    """A list with an item for each replayed call."""
    torch.manual_seed(0)
    calls, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: calls.append(None) or replay(*args))
    return calls


def create_spikes(step_count=5):
    return (torch.rand(step_count, 4, 6) < 0.5).float()


def assert_same_calls(model, fast, create_arguments=lambda: (create_spikes(),), call_count=CALL_COUNT):
    """Each call has other inputs, and the weights change between calls."""
    for index in range(call_count):
        arguments, results = create_arguments(), []
        for network in (model, fast):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(index)
            values = list_tensors(network(*copy.deepcopy(arguments)))
            loss = sum((value * torch.randn(value.shape)).sum() for value in values)
            results.append((values, torch.autograd.grad(loss, list(network.parameters()), allow_unused=True)))
            next(network.parameters()).data += 1 / 64
        assert results[0][0][0].std() > 0
        torch.testing.assert_close(results[1][0], results[0][0], rtol=0, atol=0)
        for actual, expected in zip(results[1][1], results[0][1], strict=True):
            assert_near(actual, expected)


def create_pair(*args):
    model = Network(*args)
    return model, accelerate(copy.deepcopy(model))


def test_a_loop_on_another_device_is_replayed(replays):
    """Norse's scalar initial voltages stay on the CPU."""
    fast = accelerate(Network()).to("meta")
    for _ in range(CALL_COUNT):
        fast(create_spikes().to("meta"))
    assert len(replays) == CALL_COUNT - 2


def write_rows(model, outputs):
    rows, total = torch.zeros(outputs.shape), torch.zeros_like(outputs[0])
    for t in range(len(outputs)):
        rows[t] = outputs[t]
        total += outputs[t]
    return rows, {"total": total, "count": len(outputs)}


def store_output(model, outputs):
    model.last = outputs.detach()
    return outputs


def scale_without_gradient(model, x):
    with torch.no_grad():
        scale = x + 1
    return x * scale


REPLAYED = {
    "plain": (),
    "random": (lambda model, x: F.dropout(x, 0.5) + (torch.rand(x.shape) < 0.5).float(),),
    "without gradient": (scale_without_gradient,),
    "operators after the loop": (keep_value, lambda model, x: F.log_softmax(x.max(0)[0], dim=1)),
    "views": (keep_value, lambda model, x: (x, x.view(-1), x[1:].detach())),
    "writes": (keep_value, write_rows),
}


@pytest.mark.parametrize("chunk_size", [48, 2**20])
@pytest.mark.parametrize("name", REPLAYED)
def test_call_is_replayed(name, chunk_size, replays, monkeypatch):
    monkeypatch.setattr(recorder, "CHUNK_SIZE", chunk_size)
    assert_same_calls(*create_pair(*REPLAYED[name]))
    assert len(replays) == CALL_COUNT - 2


def test_replay_takes_a_state_and_assigns_attributes(replays):
    model, fast = create_pair(keep_value, store_output)
    assert_same_calls(model, fast, lambda: (create_spikes(), norse.LIFFeedForwardState(*torch.rand(2, 4, 6))))
    assert replays
    assert torch.equal(fast.last, model.last)


def count_calls(model, x):
    model.count += 1
    return x * model.count


def count_in_tensor(model, x):
    model.mask += 1
    return x * model.mask


def append_to_list(model, x):
    model.log.append(x)
    return x * len(model.log)


def import_module(model, x):
    import random

    return x * random.randint(1, 99)


def swap_threshold(model, x):
    model.lif.p = model.lif.p._replace(v_th=model.lif.p.v_th + 1 / 8)
    return x


NOT_REPLAYED = {
    "counter": count_calls,
    "tensor is changed": count_in_tensor,
    "list": append_to_list,
    "neuron is changed": swap_threshold,
    "random": lambda model, x: x * random.randint(1, 99),
    "NumPy": lambda model, x: x * np.random.randint(1, 99),
    "import": import_module,
    "getattr": lambda model, x: x * getattr(random, "randint".lower())(1, 99),
    "branch on a value": lambda model, x: x if x.argmax() % 2 else -x,
    "item": lambda model, x: x * x.max().item(),
    "mask": lambda model, x: x * len(x[x > 0]),
    "size from a tensor": lambda model, x: x * len(torch.zeros(x.argmax())),
    "list of the model": lambda model, x: (x, model.log),
    "seed": lambda model, x: x + torch.initial_seed(),
}


@pytest.mark.parametrize("name", NOT_REPLAYED)
def test_call_is_not_replayed(name, replays):
    assert_same_calls(*create_pair(keep_value, NOT_REPLAYED[name]))
    assert not replays


def test_output_and_global_effects_are_not_lost(replays, capsys):
    for finish in (lambda model, x: print("called") or x), (lambda model, x: LOG.append(1) or x):
        fast = accelerate(Network(finish=finish))
        for _ in range(CALL_COUNT):
            fast(create_spikes())
    assert capsys.readouterr().out.count("called") == len(LOG) == CALL_COUNT


def test_patched_layer_is_not_trusted(replays, monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight) * random.randint(1, 4))
    assert_same_calls(*create_pair())
    assert not replays


class ScaledConvolution(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return F.conv1d(x[..., None], weight, bias)[..., 0] * SCALE


def test_override_that_only_a_trusted_base_calls_is_checked(replays, monkeypatch):
    model = Network()
    model.fc2 = round_parameters(ScaledConvolution(6, 6, 1))
    fast = accelerate(copy.deepcopy(model))
    assert_same_calls(model, fast, call_count=3)
    assert replays
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert_same_calls(model, fast, call_count=1)


def test_large_call_is_not_recorded(replays, monkeypatch):
    monkeypatch.setattr(tape, "MAX_VALUE_COUNT", 200)
    assert_same_calls(*create_pair())
    assert not replays


def apply_settings(model, x):
    x = x * SCALE * model.settings.gain * model.gains[-1] * model.mask + model.offset
    return x * 2 if model.fc1.training else x


CHANGES = {
    "global": lambda model, patch: patch.setitem(globals(), "SCALE", 2.0),
    "class attribute": lambda model, patch: patch.setattr(Network, "offset", 1.0),
    "new attribute": lambda model, patch: setattr(model, "offset", 1.0),
    "nested attribute": lambda model, patch: setattr(model.settings, "gain", 2.0),
    "list": lambda model, patch: model.gains.append(2.0),
    "tensor values": lambda model, patch: model.mask.mul_(2),
    "tensor shape": lambda model, patch: setattr(model, "mask", torch.full((4, 1), 2.0)),
    "mode of a layer": lambda model, patch: model.fc1.eval(),
    "parameter": lambda model, patch: setattr(model.fc2, "bias", nn.Parameter(torch.ones(6))),
    "layer": lambda model, patch: setattr(model, "fc2", nn.Identity()),
    "method": lambda model, patch: patch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight)),
    "hook": lambda model, patch: model.fc2.register_forward_hook(lambda module, args, output: output * 2),
    "time step": lambda model, patch: setattr(model.lif, "dt", 0.002),
    "threshold values": lambda model, patch: model.lif.p.v_th.mul_(2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_between_calls_takes_effect(name, replays, monkeypatch):
    networks = create_pair(apply_settings)
    assert_same_calls(*networks, call_count=3)
    assert replays
    for network in networks:
        CHANGES[name](network, monkeypatch)
    assert_same_calls(*networks, call_count=1)


def test_recurrent_cell_is_replayed(replays):
    model = Network()
    model.lif = round_parameters(norse.LIFRecurrentCell(6, 6, model.lif.p, autapses=True), gain=1)
    assert_same_calls(model, accelerate(copy.deepcopy(model)))
    assert replays


def test_each_shape_has_a_plan(replays):
    lengths = iter([3, 5] * 3)
    assert_same_calls(*create_pair(), lambda: (create_spikes(next(lengths)),), call_count=6)
    assert len(replays) == 2


def test_replay_guards_gradients_and_keeps_no_tensor(replays):
    fast = accelerate(Network(finish=lambda model, x: (x, x * 2)))
    for _ in range(CALL_COUNT):
        (outputs, doubled), _ = fast(x := create_spikes())
    assert replays
    with pytest.raises(NeurowaveError, match="would be partial"):
        torch.autograd.grad(doubled.sum(), outputs)
    reference = weakref.ref(x.untyped_storage())
    del x, outputs, doubled, _
    gc.collect(1)
    assert reference() is None


def test_copy_of_a_replayed_model_has_its_own_parameters(replays):
    model, fast = create_pair()
    assert_same_calls(model, fast)
    assert_same_calls(copy.deepcopy(model), pickle.loads(pickle.dumps(fast)))
    assert len(replays) == 2 * (CALL_COUNT - 2)
