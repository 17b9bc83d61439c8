"""Maps neuron models to the parameters of Xylo's neuron, or explains why it cannot.

Xylo filters every input through a current, fires several spikes a step, and subtracts its threshold before the leak.
A model that differs is held in the currents instead, with a voltage that has no memory (`dash_mem` is 0):

- The model's voltage is one current or, if the model has a current too, the difference of two.
- The reset is a connection from the neuron to itself, so it may have any size.
- For one spike a step, the threshold is half the voltage's range, and the bias restores the model's threshold.
"""

from dataclasses import dataclass, replace

import numpy as np

from neurowave.backends.xylo.program import MAX_DASH, MAX_HIDDEN_SPIKES
from neurowave.errors import Refusal
from neurowave.graph.nodes import Neurons
from neurowave.neurons.lif import INTEGRATOR, INTEGRATOR_PARAMETERS
from neurowave.neurons.subtracting import (
    HYSTERETIC_LIF,
    INCLUSIVE_SUBTRACTING_LIF,
    MULTI_SPIKE_LIF,
    SUBTRACTING_LIF,
)

MAX_LEAK_RATIO = 1.21  # between a model's leak rate and the chip's
EXPONENTIAL_TOLERANCE = 0.01  # relative, for a decay of exp(-1 / tau) whose tau is a power of two, as in Rockpool
SUPPORTED_MODELS = INTEGRATOR, SUBTRACTING_LIF, INCLUSIVE_SUBTRACTING_LIF, HYSTERETIC_LIF, MULTI_SPIKE_LIF
FINETUNE_HINT = "`neurowave train finetune` makes that change and retrains the model"
_LEAK_NAMES = {
    "leak_rate": ("voltage", "beta", "tau_mem"),
    "current_leak_rate": ("current", "alpha", "tau_syn"),
}


@dataclass(frozen=True)
class NeuronForm:
    """A layer's chip parameters in the model's units. The last axis of each array is the neurons."""

    dash_syn: np.ndarray  # (2, neurons)
    dash_mem: np.ndarray
    gains: np.ndarray  # (2, neurons): the factor from a model's weight to each current's
    reset_weight: np.ndarray  # from the neuron to its own first current
    threshold: np.ndarray  # infinite for a neuron whose voltage is read
    bias: np.ndarray
    is_single_spike: np.ndarray  # whether the quantizer moves the threshold to half the voltage's range
    is_strict: np.ndarray  # whether the model needs `voltage > threshold`

    @classmethod
    def create_uniform(cls, size: int, gain: float, reset_weight: float, threshold: float, bias: float) -> "NeuronForm":
        """Neurons with one current that halves on each step, and a voltage without memory."""
        ones, flags = np.ones(size), np.zeros(size, bool)
        dashes = np.outer([1, 0], ones).astype(int)
        return cls(dashes, dashes[1], gain * dashes, reset_weight * ones, threshold * ones, bias * ones, flags, flags)


def compute_dash(leak_rate: np.ndarray) -> np.ndarray:
    """The shift whose leak rate, `2 ** -dash`, is nearest in ratio."""
    return np.rint(-np.log2(np.clip(leak_rate, 2.0**-MAX_DASH, 1))).astype(int)


def check_neurons(name: str, node: Neurons, chip_name: str, current_count: int) -> Refusal | None:
    parameters = _flatten_parameters(node)
    if "v_reset" in parameters or parameters.get("resets_to_zero", np.zeros(1)).any():
        reason = f"its neurons ({node.model.name}) reset to a value, and Xylo resets only by subtraction"
        hint = (
            "Use reset_mechanism='subtract' in snnTorch, v_reset=None in SpikingJelly, MembraneSubtract in Sinabs or "
            f"LIFBox with reset_subtract in Norse. {FINETUNE_HINT}"
        )
        return Refusal(chip_name, name, "reset", reason, hint)
    if node.model not in SUPPORTED_MODELS:
        reason = f"Xylo has no neuron for the model {node.model.name}"
        return Refusal(chip_name, name, "neuron_type", reason, "Use LIF neurons that reset by subtraction")
    for key, nearest in _find_nearest_leak_rates(node, parameters).items():
        if not (is_near := _is_near(parameters[key], nearest)).all():
            index = int(is_near.argmin())
            return _create_leak_refusal(chip_name, name, key, parameters[key][index], nearest[index])
    if node.model is INTEGRATOR:
        return None
    if np.isfinite(parameters.get("v_min", -np.inf)).any():
        reason = "its voltage has a lower bound, and Xylo's has none"
        return Refusal(chip_name, name, "v_min", reason, f"Use min_v_mem=None. {FINETUNE_HINT}")
    if (parameters["threshold"] <= parameters["v_leak"]).any():
        reason = "its threshold is not above its resting voltage, and Xylo's must be"
        return Refusal(chip_name, name, "threshold", reason, "Raise the threshold")
    if (lower_neurons(node, current_count, is_output=False)[0].threshold <= 0).any():
        reason = "its neurons have no reset, which Xylo can omit only with two currents of different time constants"
        return Refusal(chip_name, name, "reset", reason, "Reset by subtraction")
    return None


def lower_neurons(node: Neurons, current_count: int, is_output: bool) -> tuple[NeuronForm, list[str]]:
    """The chip's parameters, and each way in which they depart from the model, other than by rounding.

    `is_output` selects the chip's output neurons, which have one current, no connection to themselves and one spike.
    """
    parameters = _flatten_parameters(node)
    leak_rates = _find_nearest_leak_rates(node, parameters)
    voltage_dash, current_dash = (compute_dash(leak_rates[key]) for key in _LEAK_NAMES)
    voltage_decay, current_decay = 1 - 0.5**voltage_dash, 1 - 0.5**current_dash
    ratios = {key: rate / parameters[key].clip(min=0.5**MAX_DASH) for key, rate in leak_rates.items()}
    departures = [
        f"the time constant of its {_LEAK_NAMES[key][0]} is rounded by up to {error:.0%}"
        for key, ratio in ratios.items()
        if (error := abs(1 / ratio - 1).max()) >= 0.005
    ]
    # A rounded time constant keeps the charge of a spike, and an integrator's steady state.
    gain = parameters["gain"] * ratios["current_leak_rate"] * (ratios["leak_rate"] if node.model is INTEGRATOR else 1)
    has_two_filters, zeros = (voltage_dash > 0) & (current_dash > 0), np.zeros_like(gain)
    if node.model is INTEGRATOR:
        is_native, threshold, reset_weight, bias = has_two_filters, zeros + np.inf, zeros, zeros
        is_single_spike = np.zeros_like(is_native)
    else:
        max_spikes, level = parameters.get("max_spikes", zeros + 1), parameters["threshold"] - parameters["v_leak"]
        subtraction = parameters.get("subtraction", parameters["threshold"])
        subtraction = subtraction + parameters.get("delayed_subtraction", 0) / voltage_decay.clip(min=0.5)
        is_plain = np.isclose(subtraction, level) & ((max_spikes == 1) | (parameters["v_leak"] == 0))
        is_separable = (voltage_dash != current_dash) & (current_count > 1) & (not is_output)
        is_native = has_two_filters & (~is_separable | (is_plain & (max_spikes > 1)))
        is_single_spike = ~is_native & (max_spikes == 1)
        threshold = np.select([is_native, is_single_spike], [subtraction, level], parameters["threshold"])
        offset = (subtraction - level) * (1 - voltage_decay)  # raises the voltage by as much as the threshold
        bias = np.select([is_native, is_single_spike], [offset, 0], parameters["v_leak"])
        reset_weight = np.where(is_native | (voltage_dash == 0), 0, -subtraction)
        chip_max_spikes = np.where(is_single_spike | is_output, 1, MAX_HIDDEN_SPIKES)
        if (differs := chip_max_spikes != max_spikes.clip(max=MAX_HIDDEN_SPIKES)).any():
            counts = chip_max_spikes[differs][0], max_spikes[differs][0]
            departures.append("its limit of spikes a step is {}, and the model's is {:g}".format(*counts))
        if (is_native & ~is_plain).any():
            departures.append("its voltage is offset to match the model's reset, and starts without that offset")
        if node.model is HYSTERETIC_LIF:
            departures.append("it also fires on a step that starts above the threshold")
    is_difference = has_two_filters & ~is_native
    first_dash = np.where(is_native | (voltage_dash == 0), current_dash, voltage_dash).clip(min=1)
    gain = gain / np.where(is_difference, voltage_decay - current_decay, 1 - 0.5**first_dash)
    form = NeuronForm(
        np.stack([first_dash, current_dash * is_difference]),
        voltage_dash * is_native,
        np.stack([gain, -gain * is_difference]),
        reset_weight,
        threshold,
        bias,
        is_single_spike,
        np.full(len(gain), node.model in (SUBTRACTING_LIF, HYSTERETIC_LIF)),
    )
    return form, departures


def has_current_and_voltage(node: Neurons) -> bool:
    """Whether both of its states keep a part of their value, as a spiking output neuron's must."""
    return all((compute_dash(node.parameters[key]) > 0).all() for key in _LEAK_NAMES)


def find_nearest_neurons(node: Neurons, chip_name: str, current_count: int, is_output: bool) -> Neurons:
    parameters = dict(node.parameters)
    if not parameters.keys() >= set(INTEGRATOR_PARAMETERS) or "precedes_reset" in parameters:
        return node
    model = node.model
    if model not in SUPPORTED_MODELS or model is HYSTERETIC_LIF:
        model = INCLUSIVE_SUBTRACTING_LIF if model.name == "inclusive_lif" else SUBTRACTING_LIF
        subtraction = parameters["threshold"] - parameters.get("v_reset", 0)
        parameters |= {"subtraction": subtraction, "delayed_subtraction": np.zeros(())}
    elif model is MULTI_SPIKE_LIF:
        subtraction = np.where(parameters["resets_to_zero"], parameters["threshold"], parameters["subtraction"])
        max_spikes = np.where(parameters["max_spikes"] > 1, MAX_HIDDEN_SPIKES, 1.0)
        parameters |= {"subtraction": subtraction, "max_spikes": max_spikes}
    parameters |= {"resets_to_zero": np.zeros(()), "v_min": np.array(-np.inf)}
    nearest = replace(node, model=model, parameters={key: parameters[key] for key in model.parameter_names})
    for key, rate in _find_nearest_leak_rates(nearest, nearest.parameters).items():
        parameters[key] = nearest.parameters[key] = np.where(parameters[key] == 0, 0, rate)
    if check_neurons("", nearest, chip_name, current_count) or lower_neurons(nearest, current_count, False)[1]:
        if model is INTEGRATOR:
            return node
        level = parameters["threshold"] - parameters["v_leak"]
        parameters |= {"threshold": level, "subtraction": level, "v_leak": np.zeros(())}
        parameters["max_spikes"] = np.array(1.0 if is_output else MAX_HIDDEN_SPIKES)
        nearest = replace(
            node, model=MULTI_SPIKE_LIF, parameters={key: parameters[key] for key in MULTI_SPIKE_LIF.parameter_names}
        )
    return node if node.has_same_dynamics(nearest, 1e-6) else nearest


def _flatten_parameters(node: Neurons) -> dict[str, np.ndarray]:
    return {key: np.broadcast_to(values, node.shape).astype(float).ravel() for key, values in node.parameters.items()}


def _find_nearest_leak_rates(node: Neurons, parameters: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A spiking neuron cannot be without memory: a current that leaks at a rate of 1 never reaches the voltage."""
    rates = {key: 0.5 ** compute_dash(parameters[key]) for key in _LEAK_NAMES}
    if node.model is not INTEGRATOR or any((rate < 1).any() for rate in rates.values()):
        needs_memory = (rates["current_leak_rate"] == 1) | (parameters.get("delayed_subtraction", 0) != 0)
        rates["leak_rate"] = np.where(needs_memory, rates["leak_rate"].clip(max=0.5), rates["leak_rate"])
    return rates


def _is_near(leak_rate: np.ndarray, chip_rate: np.ndarray) -> np.ndarray:
    ratio = leak_rate.clip(min=0.5**MAX_DASH) / chip_rate
    is_exponential = np.isclose(leak_rate, -np.expm1(-chip_rate), rtol=EXPONENTIAL_TOLERANCE, atol=0) & (chip_rate < 1)
    return (np.maximum(ratio, 1 / ratio) <= MAX_LEAK_RATIO) | is_exponential


def _create_leak_refusal(chip_name: str, name: str, key: str, leak_rate: float, chip_rate: float) -> Refusal:
    state, decay_name, tau_name = _LEAK_NAMES[key]
    reason = (
        f"its {state} decays by a factor of {1 - leak_rate:.4g} a step, a time constant of {1 / leak_rate:.3g} steps, "
        "and Xylo's time constants are powers of two, from 2"
    )
    settings = f"{decay_name}={1 - chip_rate:.8g} in snnTorch, {tau_name}_inv={chip_rate:.8g}/dt in Norse"
    if key == "leak_rate":
        settings += f", tau={1 / chip_rate:g} in SpikingJelly"
    if chip_rate < 1:
        settings += f", {tau_name}={-1 / np.log1p(-chip_rate):.4g} in Sinabs"
    hint = f"The nearest is {1 / chip_rate:g} steps: {settings}. {FINETUNE_HINT}"
    return Refusal(chip_name, name, "time_constant", reason, hint)
