"""What is particular to each library's modules: hidden state, recorded voltages and the options that are refused."""

import copy
from importlib import import_module

import pytest
import snntorch
import snntorch.utils
import torch
from torch import nn

import neurowave
from neurowave.utils.norse_import import norse
from tests.helpers.library_networks import BatchFirst, StepLoop, import_library, run_from_rest


@pytest.fixture(autouse=True)
def set_up_export(monkeypatch):
    monkeypatch.setattr("neurowave.tracing.step_counts.MAX_PROBED_STEPS", 4)
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def create_input():
    return 1.5 * torch.randn(8, 2, 5) + 0.6


def export_and_compare(model, tmp_path, target="gpu"):
    """Returns the names of the bundle's neuron models, for the target `gpu`."""
    x = create_input()
    bundle = neurowave.export(model, target=target, example=x, out=tmp_path / "bundle")
    expected = run_from_rest(model, x)
    assert all(output.std() > 0 for output in expected)
    torch.testing.assert_close(bundle.run(x).output, expected, atol=1e-4, rtol=1e-4)
    return [op.neuron_model.name for op in bundle.segments[0].trace.ops if op.neuron_model]


def record_snntorch_steps(x, neurons):
    snntorch.utils.reset(nn.Sequential(neurons))
    return tuple(map(torch.stack, zip(*[neurons(step) for step in x], strict=True)))


SNNTORCH_OPTIONS = {
    "Leaky": {},
    "Lapicque": {},
    "Synaptic": {"alpha": 0.5},
    "RLeaky": {"linear_features": 5},
    "RSynaptic": {"alpha": 0.5, "linear_features": 5},
}


@pytest.mark.slow
@pytest.mark.parametrize("reset_mechanism", ["subtract", "zero", "none"])
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in SNNTORCH_OPTIONS), *((name, {"reset_delay": False}) for name in ("Leaky", "Synaptic"))],
)
def test_snntorch_spikes_currents_and_voltages(name, options, reset_mechanism, tmp_path):
    options = options | SNNTORCH_OPTIONS[name] | {"reset_mechanism": reset_mechanism, "init_hidden": True}
    neurons = getattr(snntorch, name)(beta=0.7, threshold=torch.linspace(0.4, 1, 5), output=True, **options)
    export_and_compare(Net(record_snntorch_steps, neurons), tmp_path)


def run_two_steps_per_input(x, neurons):
    voltage, spikes = neurons.init_leaky(), []
    for step in x:
        for _ in range(2):
            spike, voltage = neurons(step, voltage)
        spikes.append(spike)
    return torch.stack(spikes)


def run_from_nonzero_voltage(x, neurons):
    voltage, spikes = torch.full_like(x[0], 0.5), []
    for step in x:
        spike, voltage = neurons(step, voltage)
        spikes.append(spike)
    return torch.stack(spikes)


@pytest.mark.slow
@pytest.mark.parametrize("function", [run_two_steps_per_input, run_from_nonzero_voltage])
def test_target_gpu_inlines_neurons_whose_state_a_chip_refuses(function, tmp_path):
    model = Net(function, snntorch.Leaky(0.5))
    with pytest.raises(neurowave.InputError, match="state"):
        neurowave.export(model, example=create_input(), out=tmp_path / "bundle")
    bundle, x = neurowave.export(model, "gpu", example=create_input(), out=tmp_path / "bundle"), create_input()
    assert torch.equal(bundle.run(x).output, model(x))


def test_snntorch_clamps_beta_and_scales_its_spikes(tmp_path):
    neurons = snntorch.Leaky(torch.linspace(-0.2, 1.2, 5), graded_spikes_factor=0.5, output=True)
    export_and_compare(Net(record_snntorch_steps, neurons), tmp_path)


@pytest.mark.slow
def test_a_readout_that_does_not_reset_is_an_integrator_on_the_chip(tmp_path):
    def forward(x, weights, neurons):
        return record_snntorch_steps(weights(x), neurons)[1][-1]

    model = Net(forward, nn.Linear(5, 4), snntorch.Leaky(0.9, reset_mechanism="none", output=True))
    assert export_and_compare(model, tmp_path) == ["integrator"]
    x = (create_input() > 0).float()
    bundle = neurowave.export(model, example=x, out=tmp_path / "chip")
    assert bundle.summary.cores == 1
    torch.testing.assert_close(bundle.run(x).output, run_from_rest(model, x), atol=0.05, rtol=0)


def create_spikingjelly(name, **options):
    return getattr(import_library("spikingjelly"), name)(**options)


def create_sinabs(name, **options):
    import_library("sinabs")
    return getattr(import_module("sinabs.layers"), name)(**options)


VOLTAGE_READOUTS = {
    "SpikingJelly's v_seq": lambda: Net(
        lambda x, node: (node(x), node.v_seq), create_spikingjelly("LIFNode", step_mode="m", store_v_seq=True)
    ),
    "SpikingJelly's last v": lambda: Net(
        lambda x, node: (node(x), node.v), create_spikingjelly("IFNode", v_reset=None, step_mode="m")
    ),
    "an infinite threshold": lambda: Net(
        lambda x, node: torch.stack([(node(step), node.v)[1] for step in x]),
        create_spikingjelly("LIFNode", v_threshold=float("inf")),
    ),
    "Sinabs's recordings": lambda: Net(
        lambda x, layer: (layer(x.transpose(0, 1)).transpose(0, 1), layer.recordings["v_mem"].transpose(0, 1)),
        create_sinabs("IAF", min_v_mem=-1.0, record_states=True),
    ),
    "Sinabs's ExpLeak": lambda: BatchFirst(create_sinabs("ExpLeak", tau_mem=3.0)),
    "Norse's recorded states": lambda: Net(lambda x, lif: lif(4 * x)[1].v, norse.LIF(record_states=True)),
}


@pytest.mark.parametrize("case", VOLTAGE_READOUTS)
def test_voltage_readouts(case, tmp_path):
    export_and_compare(VOLTAGE_READOUTS[case](), tmp_path)


STATEFUL_MODELS = {
    "snntorch": (lambda: StepLoop(snntorch.Leaky(0.9, init_hidden=True)), "mem"),
    "spikingjelly": (lambda: nn.Sequential(create_spikingjelly("LIFNode", step_mode="m")), "v"),
    "sinabs": (lambda: BatchFirst(create_sinabs("IAF")), "v_mem"),
}


@pytest.mark.parametrize("library", STATEFUL_MODELS)
def test_export_neither_reads_nor_changes_hidden_state(library, tmp_path):
    create_model, attribute = STATEFUL_MODELS[library]
    model, x = create_model(), create_input()
    expected = model(x)
    state = getattr(model[0], attribute)
    values = state.clone()
    bundle = neurowave.export(model, target="gpu", example=x, out=tmp_path / "bundle")
    assert torch.equal(bundle.run(x).output, expected)
    assert getattr(model[0], attribute) is state
    assert torch.equal(state, values)
    assert not torch.equal(model(x), expected)


def test_export_does_not_reset_another_snntorch_model(tmp_path):
    other = snntorch.Leaky(0.5, init_hidden=True)
    other(torch.ones(3))
    model = Net(record_snntorch_steps, snntorch.Leaky(0.5, output=True))
    neurowave.export(model, target="gpu", example=create_input(), out=tmp_path / "bundle")
    assert other.mem.tolist() == [1, 1, 1]


@pytest.mark.parametrize("library", STATEFUL_MODELS)
def test_accelerate_fuses_a_library_or_gives_the_reason(library):
    model, x = STATEFUL_MODELS[library][0](), create_input()
    reference, accelerated = copy.deepcopy(model), neurowave.accelerate(model)
    report = accelerated.acceleration
    assert library in report.left_alone["0"] if library == "sinabs" else "0" in report.fused
    assert torch.equal(accelerated(x), reference(x))


class SquaringLeaky(snntorch.Leaky):
    def _base_state_function(self, input_):
        return self.mem + input_**2


def test_an_early_snntorch_release_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(snntorch, "__version__", "0.9.1")
    with pytest.raises(neurowave.InputError, match=r"snnTorch 0\.9\.1 is installed"):
        neurowave.export(create_hidden_leaky(), example=create_input(), out=tmp_path / "bundle")


def change_reset_mechanism():
    neurons = snntorch.Leaky(0.5, reset_delay=False, init_hidden=True)
    neurons.reset_mechanism = "zero"
    return StepLoop(neurons)


def create_hidden_leaky(**options):
    return StepLoop(snntorch.Leaky(0.5, init_hidden=True, **options))


def create_non_spiking_surrogate():
    return pytest.importorskip("spikingjelly.activation_based.surrogate").ATan(spiking=False)


REFUSED_MODELS = {
    "inhibition": lambda: create_hidden_leaky(inhibition=True),
    "state_quant": lambda: create_hidden_leaky(state_quant=torch.round),
    "spike_grad": lambda: create_hidden_leaky(spike_grad=torch.sigmoid),
    "threshold is negative": lambda: create_hidden_leaky(threshold=-1.0),
    "reset_mechanism was changed": change_reset_mechanism,
    "overrides Leaky._base_state_function": lambda: StepLoop(SquaringLeaky(0.5, init_hidden=True)),
    r"\(Alpha\) is a snntorch neuron": lambda: StepLoop(snntorch.Alpha(0.9, 0.8, init_hidden=True)),
    "current is used": lambda: Net(lambda x, lif: lif(x)[1].i, norse.LIF()),
    "surrogate_function": lambda: StepLoop(
        create_spikingjelly("IFNode", surrogate_function=create_non_spiking_surrogate())
    ),
    "overrides LIFNode": lambda: StepLoop(create_spikingjelly("LIAFNode", act=torch.relu, threshold_related=True)),
    "reset_value": lambda: BatchFirst(
        create_sinabs("IAF", reset_fn=import_library("sinabs").activation.MembraneReset(0.5))
    ),
    "firing_rate is used": lambda: Net(lambda x, iaf: iaf(x.transpose(0, 1)) * iaf.firing_rate, create_sinabs("IAF")),
}


@pytest.mark.filterwarnings("ignore:Inhibition")
@pytest.mark.parametrize("message", REFUSED_MODELS)
def test_options_without_a_model_are_refused_by_name(message, tmp_path):
    with pytest.raises(neurowave.InputError, match=message):
        neurowave.export(REFUSED_MODELS[message](), example=create_input(), out=tmp_path / "bundle")
