"""The float reference's kernels give the results of the interpreter."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import neurowave
from neurowave.backends.nir import NirBackend
from neurowave.formats.nir.writer import write_nir
from neurowave.host import interpreter
from neurowave.runtime.bundle import ArrayRun, array_to_samples
from neurowave.runtime.recording import list_neuron_layers, record_segments
from tests.helpers.random_graphs import create_random_graph, create_random_inputs, simulate_graph
from tests.helpers.random_networks import norse


@pytest.mark.slow
@pytest.mark.parametrize("density", [0.05, 0.5])
def test_a_long_recurrent_run_equals_the_interpreter_and_stock_norse(density, tmp_path, limit_probe_steps):
    torch.manual_seed(0)
    neurons = norse.LIFRecurrent(12, 10, norse.LIFParameters(v_th=torch.linspace(0.05, 0.3, 10)))
    model = norse.SequentialState(neurons, nn.Linear(10, 3), norse.LI())
    x = (torch.rand(220, 2, 12) < density).float()
    bundle = neurowave.export(model, "nir", example=x[:4], out=tmp_path / "b")
    (output,) = ArrayRun(bundle).run_batch([x])
    assert vars(bundle._stream_plan.segments[0])["_compiled_reference"].is_supported
    torch.testing.assert_close(output, bundle.run(x).output, atol=1e-7, rtol=1e-7)
    torch.testing.assert_close(output, model(x)[0])


@pytest.mark.slow
def test_random_graphs_equal_the_reference_simulator_and_the_interpreter(tmp_path, monkeypatch):
    compiled_count = 0
    for seed in range(25):
        write_nir(graph := create_random_graph(seed), tmp_path / "chip.nir")
        inputs = create_random_inputs(graph, seed, batch=3)
        shapes = {name: (1, *graph.nodes[source].shape) for name, source in graph.outputs.items()}
        segment = NirBackend().load_segment(tmp_path, SimpleNamespace(name="chip"), shapes, torch.device("cpu"))
        if not segment._compiled_reference.is_supported:
            continue
        compiled_count += 1
        values = {name: array_to_samples(torch.from_numpy(x)) for name, x in inputs.items()}
        layers = list_neuron_layers([segment])
        interpreted = record_segments([segment], [graph], values, 12, layers)
        with monkeypatch.context() as patch:
            patch.setattr(interpreter, "MIN_COMPILED_VALUES", 0)
            outputs, recorded = segment.run(values, 12), record_segments([segment], [graph], values, 12, layers)
        expected = simulate_graph(graph, inputs)
        for name, source in graph.outputs.items():
            torch.testing.assert_close(outputs[name], array_to_samples(torch.from_numpy(expected[source])))
        torch.testing.assert_close(recorded, interpreted)
    assert compiled_count >= 5
