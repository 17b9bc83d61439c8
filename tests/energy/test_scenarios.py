"""The scenarios on real bundles, and the mappings that minimize their estimates."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn

import neurowave
from neurowave.energy.pricing import price
from neurowave.energy.remapping import remap_counts
from neurowave.energy.scenario import Scenario
from neurowave.errors import InputError
from neurowave.graph.hardware import Chip, load_profile
from tests.helpers.random_networks import Folded, norse

LOIHI, ORIN, MICROCONTROLLER = map(load_profile, ("loihi2", "orin-nano", "cortex-m4"))
SCENARIOS = Scenario(), Scenario("batched"), Scenario("real-time", 1000), Scenario("real-time", 3)
SEED_COUNT = int(os.environ.get("NEUROWAVE_MAPPING_SEEDS", "3"))
UNITS = {"input_axons_per_core": "axons", "output_axons_per_core": "axons"}


def constrain_chip(**limits):
    fields = LOIHI.model_dump()
    for name, value in limits.items():
        fields[name] = (fields[name] or {"unit": UNITS[name], "kind": "assumed", "source": "A test"}) | {"value": value}
    return Chip.model_validate(fields)


def create_lif(**parameters):
    return norse.LIF(norse.LIFParameters(v_th=torch.tensor(0.15), **parameters))


def export_recurrent(directory, spread=0.0, step_count=700):
    torch.manual_seed(0)
    parameters = norse.LIFParameters(v_th=torch.tensor(0.5), tau_mem_inv=100 * (1 + spread * torch.linspace(-1, 1, 96)))
    network = norse.SequentialState(norse.LIFRecurrent(24, 96, parameters), nn.Linear(96, 4), norse.LI())
    x = (torch.rand(step_count, 2, 24) < 0.2).float()
    bundle = neurowave.export(network, example=x, out=directory / f"spread-{spread}")
    return bundle, bundle.run(x).counts


@pytest.fixture(scope="module")
def utterance(tmp_path_factory):
    """A bundle, and its counts for two samples of 700 steps."""
    return export_recurrent(tmp_path_factory.mktemp("utterance"))


@pytest.mark.slow
def test_an_utterance_pays_static_and_idle_power_for_its_whole_duration(utterance):
    bundle, counts = utterance
    estimate = price(counts, LOIHI, bundle.summary, MICROCONTROLLER, Scenario("real-time", 1000, battery_wh=2.41)) / 2
    assert (estimate.duration_ms, estimate.causes.static, estimate.causes.idle) == approx((700, 168, 0.7))
    assert (estimate.power_mw, estimate.battery_hours) == approx((241, 10), rel=0.001)
    assert estimate.keeps_up and estimate.duty_cycle < 0.01
    assert "241 mW" in str(estimate) and "real-time" in estimate._repr_html_()


@pytest.mark.slow
def test_a_chip_with_a_sensor_input_is_charged_a_host_only_for_a_model_that_needs_one(utterance):
    bundle, counts = utterance
    sensor_input = {"value": True, "unit": "yes or no", "kind": "assumed", "source": "A test"}
    chip, scenario = Chip.model_validate(LOIHI.model_dump() | {"sensor_input": sensor_input}), SCENARIOS[2]
    assert price(counts, chip, bundle.summary, ORIN, scenario).energy.host == 0
    assert price(counts, LOIHI, bundle.summary, ORIN, scenario).causes.idle > 0
    assert price(replace(counts, host=counts.dense), chip, bundle.summary, ORIN, scenario).causes.idle > 0


@pytest.mark.slow
def test_a_gpu_launches_a_recurrent_layers_kernels_on_each_step(utterance):
    bundle, counts = utterance
    launch_mj = ORIN.time_per_launch.value * ORIN.launch_power.value / 1e6
    launch_counts = [
        price(counts, ORIN, bundle.summary, ORIN, scenario).causes.launch / 2 / launch_mj for scenario in SCENARIOS
    ]
    assert launch_counts == approx([2 + 2 * 700, 0, 4 * 700, 4 * 700])


@pytest.mark.slow
def test_a_device_that_falls_behind_draws_its_busy_power(utterance):
    bundle, counts = utterance
    estimate = price(counts, MICROCONTROLLER, bundle.summary, ORIN, Scenario("real-time", 10))
    assert estimate.keeps_up is False and estimate.duty_cycle > 10
    assert estimate.power_mw == approx(1000 * MICROCONTROLLER.power.value)


@pytest.mark.slow
@pytest.mark.parametrize("step_us", [10, 300, 1000, 100_000])
def test_the_power_range_lies_between_a_gpus_idle_and_full_power(utterance, step_us):
    bundle, counts = utterance
    estimate = price(counts, ORIN, bundle.summary, ORIN, Scenario("real-time", step_us)) / 2
    assert 1000 * ORIN.idle_power.low <= estimate.power_low_mw < estimate.power_mw
    assert estimate.power_mw - 1e-6 <= estimate.power_high_mw <= 1000 * ORIN.power.value


@pytest.mark.slow
def test_a_spread_in_time_constants_neither_lowers_the_estimate_nor_takes_a_core_per_neuron(utterance, tmp_path):
    results = utterance, export_recurrent(tmp_path, spread=0.02)
    uniform, spread = (price(counts, LOIHI, bundle.summary, ORIN).energy.total for bundle, counts in results)
    assert spread == approx(uniform, rel=0.02)  # the spikes differ slightly
    assert [bundle.summary.cores for bundle, _ in results] == [2, 2]


@pytest.mark.slow
def test_each_scenario_and_objective_gets_its_own_mapping(utterance):
    bundle, counts = utterance
    hurried = Scenario("real-time", 3)
    core_counts = [
        remap_counts(counts, LOIHI, bundle.summary, ORIN, scenario)[1].cores
        for scenario in (Scenario("real-time", 1000), hurried, Scenario("real-time", 1000, minimize="latency"))
    ]
    assert 2 == core_counts[0] < core_counts[1] < core_counts[2]
    assert price(counts, LOIHI, bundle.summary, ORIN, hurried).keeps_up


@pytest.mark.slow
def test_max_chips_limits_the_mapping_but_not_below_the_chips_needed(utterance):
    bundle, counts = utterance
    chip = constrain_chip(cores_per_chip=1)
    chip_counts = [
        remap_counts(counts, chip, bundle.summary, ORIN, Scenario(max_chips=limit))[1].chips for limit in (1, 3, None)
    ]
    assert chip_counts[:2] == [2, 3] and chip_counts[2] > 3


def export_random_network(directory, rng):
    sizes = rng.integers(8, 300, 3).tolist()
    if rng.random() < 0.4:
        channels, size = rng.integers(2, 12, 2).tolist(), int(rng.integers(6, 14))
        shape, first = (2, size, size), nn.Conv2d(2, channels[0], 3, padding=1)
        layers = [Folded(first), create_lif(), Folded(nn.Conv2d(*channels, 3)), create_lif()]
    else:
        shape, second = sizes[:1], nn.Linear(*sizes[1:])
        second.weight.data *= torch.rand_like(second.weight) < rng.choice([0.1, 1])
        tau_mem_inv = 100 + float(rng.choice([0, 60])) * torch.rand(sizes[1])
        layers = [nn.Linear(*sizes[:2]), create_lif(tau_mem_inv=tau_mem_inv), second, create_lif()]
    x = (torch.rand(12, 2, *shape) < 0.3).float()
    bundle = neurowave.export(norse.SequentialState(*layers), example=x, out=directory / "bundle")
    return bundle, bundle.run(x).counts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_adding_a_constraint_never_lowers_the_estimate(seed, tmp_path):
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    bundle, counts = export_random_network(tmp_path, rng)
    constraints = {
        "neurons_per_core": int(2 ** rng.uniform(0, 7)),
        "synapse_bytes_per_core": int(rng.integers(1200, 20_000)),
        "bytes_per_core": int(rng.integers(3000, 30_000)),
        "input_axons_per_core": int(rng.integers(300, 600)),
        "output_axons_per_core": int(rng.integers(300, 4096)),
        "parameter_sets_per_core": int(rng.integers(1, 8)),
    }
    order = rng.permutation(list(constraints)).tolist()
    chips = [constrain_chip(**{name: constraints[name] for name in order[:count]}) for count in range(len(order) + 1)]
    for scenario in (*SCENARIOS[:3], replace(SCENARIOS[0], minimize="latency")):
        host, costs = (ORIN, MICROCONTROLLER)[rng.integers(2)], []
        for chip in chips:
            try:
                estimate = price(counts, chip, bundle.summary, host, scenario)
            except InputError:  # the chip needs another compilation, or cannot hold the network
                break
            costs.append(estimate.time_ms if scenario.minimize == "latency" else estimate.energy.total)
        assert len(costs) > 1 and costs == approx(np.maximum.accumulate(costs), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [48, 61])
def test_a_search_that_does_not_converge_keeps_its_best_mapping(seed, tmp_path):
    """With 10 output axons per core, each attempt's splits need a repair, which takes one more chip."""
    torch.manual_seed(seed)
    bundle, counts = export_random_network(tmp_path, np.random.default_rng(seed))
    chip = constrain_chip(output_axons_per_core=10, cores_per_chip=16)
    unlimited_ms, one_chip_ms = (
        price(counts, chip, bundle.summary, ORIN, Scenario(minimize="latency", max_chips=limit)).time_ms
        for limit in (None, 1)
    )
    assert unlimited_ms < 0.7 * one_chip_ms


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "realtime"}, "no scenario 'realtime'.*real-time"),
        ({"name": "real-time"}, "needs --step-us"),
        ({"step_us": 10}, "--step-us is for the scenario real-time"),
        ({"name": "real-time", "step_us": float("nan")}, "--step-us is nan"),
        ({"battery_wh": 0}, "--battery-wh is 0"),
        ({"max_chips": -1}, "--max-chips is -1"),
        ({"minimize": "time"}, "no objective 'time'"),
    ],
)
def test_an_invalid_scenario_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Scenario(**arguments)
