"""Untrained classifiers as each library's users write them, with random data, for features.py."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import norse.torch as norse
import snntorch
import torch
from spikingjelly.activation_based import layer, neuron
from torch import nn

CLASS_COUNT = 8
INPUT_RATE = 0.05


class LeakyLoop(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.linears = nn.ModuleList(map(nn.Linear, widths, [*widths[1:], CLASS_COUNT]))
        self.neurons = nn.ModuleList(snntorch.Leaky(beta=0.875, threshold=0.5) for _ in widths)

    def forward(self, x):
        voltages, outputs = [neurons.init_leaky() for neurons in self.neurons], []
        for spikes in x:
            for index, (linear, neurons) in enumerate(zip(self.linears, self.neurons, strict=True)):
                spikes, voltages[index] = neurons(linear(spikes), voltages[index])
            outputs.append(spikes)
        return torch.stack(outputs)


def build_recurrent(input_count, width):
    neurons = norse.LIFRecurrent(input_count, width, norse.LIFParameters(v_th=torch.tensor(0.5)))
    return norse.SequentialState(neurons, nn.Linear(width, CLASS_COUNT), norse.LI())


def build_spikingjelly(size, width, create_neurons, has_bias):
    layers = []
    for input_count in (2, width):
        convolution = layer.Conv2d(input_count, width, 3, padding=1, bias=has_bias, step_mode="m")
        layers += [convolution, create_neurons(step_mode="m"), layer.AvgPool2d(2, step_mode="m")]
    readout = layer.Flatten(step_mode="m"), nn.Linear(width * (size // 4) ** 2, CLASS_COUNT, bias=has_bias)
    return nn.Sequential(*layers, *readout)


build_leaky = partial(build_spikingjelly, create_neurons=partial(neuron.LIFNode, v_threshold=0.3), has_bias=True)
build_speck = partial(build_spikingjelly, create_neurons=partial(neuron.IFNode, v_reset=None), has_bias=False)


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    target: str
    shape: tuple[int, ...]  # of the data, as [time, samples, ...]

    def create_model(self):
        """The weights are doubled, so that every layer fires."""
        torch.manual_seed(0)
        model = self.build().eval()
        for parameter in model.parameters():
            parameter.data *= 2
        return model

    def create_data(self):
        generator = torch.Generator().manual_seed(0)
        spikes = torch.randint(round(1 / INPUT_RATE), self.shape, generator=generator, dtype=torch.uint8) == 0
        return spikes.to(torch.uint8), torch.arange(self.shape[1]) % CLASS_COUNT


CASES = {
    "dense-small": Case(lambda: LeakyLoop(64, 32), "loihi-sim", (25, 32, 64)),
    "dense-large": Case(lambda: LeakyLoop(784, 1000), "loihi-sim", (25, 4_000, 784)),
    "recurrent-small": Case(lambda: build_recurrent(64, 32), "loihi-sim", (50, 32, 64)),
    "recurrent-large": Case(lambda: build_recurrent(700, 256), "loihi-sim", (250, 500, 700)),
    "convolutional-small": Case(lambda: build_leaky(16, 8), "loihi-sim", (10, 32, 2, 16, 16)),
    "convolutional-large": Case(lambda: build_leaky(64, 32), "loihi-sim", (16, 64, 2, 64, 64)),
    "xylo-small": Case(lambda: LeakyLoop(16, 24), "xylo-sim", (50, 32, 16)),
    "xylo-large": Case(lambda: LeakyLoop(16, 128, 96), "xylo-sim", (250, 1_000, 16)),
    "speck-small": Case(lambda: build_speck(16, 8), "speck-sim", (20, 32, 2, 16, 16)),
    "speck-large": Case(lambda: build_speck(32, 16), "speck-sim", (100, 100, 2, 32, 32)),
}
