"""Speck's neuron: integrate-and-fire with no leak, and one threshold, lower bound and reset for each core."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neurowave.graph.nodes import Neurons
from neurowave.neurons.lif import INCLUSIVE_LIF, LIF
from neurowave.neurons.subtracting import (
    HYSTERETIC_LIF,
    INCLUSIVE_SUBTRACTING_LIF,
    MULTI_SPIKE_LIF,
    SUBTRACTING_LIF,
    UNBOUNDED,
)

SUPPORTED_MODELS = LIF, INCLUSIVE_LIF, SUBTRACTING_LIF, INCLUSIVE_SUBTRACTING_LIF, HYSTERETIC_LIF, MULTI_SPIKE_LIF
MAX_LEAK_RATE = 1e-9  # a NIR file stores no leak as a very long time constant
RELATIVE_TOLERANCE = 1e-5  # float32 rounding
FINETUNE_HINT = "or adapt the model with `neurowave train finetune`"


class Dynamics(NamedTuple):
    """A layer's parameters as flat arrays. Voltages are relative to the initial one, in units of `span`."""

    span: np.ndarray  # from the initial voltage to the threshold, in the model's units
    gain: np.ndarray
    v_min: np.ndarray
    resets_to_zero: np.ndarray
    reset_error: np.ndarray  # the distance of the reset from the chip's


@np.errstate(divide="ignore", invalid="ignore")
def read_dynamics(node: Neurons) -> Dynamics:
    values = {name: np.broadcast_to(x, node.shape).ravel() for name, x in node.parameters.items()}
    v_leak, threshold = values["v_leak"], values["threshold"]
    span = threshold - v_leak
    resets_to_zero = np.broadcast_to(values.get("resets_to_zero", "v_reset" in values), span.shape).astype(bool)
    subtraction = values.get("subtraction", threshold) + values.get("delayed_subtraction", 0)
    reset_error = np.where(resets_to_zero, values.get("v_reset", 0) - v_leak, subtraction - span)
    v_min = values.get("v_min", UNBOUNDED["v_min"]) - v_leak
    return Dynamics(span, values["gain"] / span, v_min / span, resets_to_zero, reset_error / span)


def is_uniform(values: np.ndarray) -> bool:
    """Whether `values` are constant along their last axis."""
    return bool(np.allclose(values, values[..., :1], rtol=RELATIVE_TOLERANCE, atol=0))


def find_unsupported_setting(node: Neurons) -> tuple[str, str, str] | None:
    """The rule, the reason and the hint if Speck lacks the dynamics of `node`."""
    parameters = node.parameters
    if node.model not in SUPPORTED_MODELS:
        reason = f"its neuron model is {node.model.name}, and the chip has only integrate-and-fire neurons"
        return "neuron_type", reason, "Use integrate-and-fire neurons, with no refractory period or adaptation"
    if (parameters["leak_rate"] == 1).all() and (parameters["threshold"] == 0.5).all():
        reason = "it takes a maximum or a threshold within each step, and the chip has no steps"
        return "pooling", reason, "Replace max pooling with average or sum pooling"
    if (leak_rate := parameters["leak_rate"].max()) > MAX_LEAK_RATE:
        reason = f"its voltage decays by a factor of {1 - leak_rate:.6g} each step, and the chip's does not decay"
        return "leak", reason, f"Use a factor of 1 (IAF, IFNode, or Leaky with beta=1), {FINETUNE_HINT}"
    if (current_leak_rate := parameters["current_leak_rate"].min()) < 1:
        reason = f"its synaptic current decays by a factor of {1 - current_leak_rate:.6g}, and the chip has no current"
        return "synaptic_current", reason, f"Use a factor of 0, {FINETUNE_HINT}"
    dynamics = read_dynamics(node)
    if dynamics.span.min() <= 0:
        return "threshold", "its threshold is not above its initial voltage", "Use a positive threshold"
    if abs(dynamics.reset_error).max() > RELATIVE_TOLERANCE or not is_uniform(dynamics.resets_to_zero):
        reason = "its reset neither subtracts the threshold nor returns to the initial voltage"
        return "reset", reason, f"Use one of these two resets, {FINETUNE_HINT}"
    if dynamics.v_min.max() > 0 or not is_uniform(dynamics.v_min):
        reason = "its minimum voltage is positive, or its ratio to the threshold differs between neurons"
        return "v_min", reason, f"Use the negative threshold as the minimum, {FINETUNE_HINT}"
    return None


def find_nearest_neurons(node: Neurons) -> Neurons:
    """The step-wise model that is closest to the chip's events: no leak, and any number of spikes in a step."""
    if node.model.output_type == "voltage" or not node.model.state_names:
        return node
    dynamics = read_dynamics(node)
    if dynamics.span.min() <= 0:
        return node
    span = dynamics.span.reshape(node.shape[0], -1).mean(1).reshape(-1, *(1,) * (len(node.shape) - 1))
    values = {
        "current_leak_rate": 1,
        "leak_rate": 0,
        "gain": node.parameters["gain"],
        "v_leak": 0,
        "threshold": span,
        "subtraction": span,
        "resets_to_zero": dynamics.resets_to_zero.mean() > 0.5,
        "max_spikes": UNBOUNDED["max_spikes"],
        "v_min": min(dynamics.v_min.mean(), 0) * span,
    }
    parameters = {name: np.asarray(values[name], float) for name in MULTI_SPIKE_LIF.parameter_names}
    nearest = replace(node, model=MULTI_SPIKE_LIF, parameters=parameters)
    return node if node.has_same_dynamics(nearest, RELATIVE_TOLERANCE) else nearest
