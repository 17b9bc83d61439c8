"""Norse's neuron modules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neurowave.adapters.base import OUTPUT, FusionAdapter, NeuronSpec
from neurowave.kernels.dispatch import is_plain_tensor
from neurowave.layers.norse_surrogates import CANDIDATES, find_slope_function
from neurowave.neurons import adaptive, lif, subtracting
from neurowave.neurons.model import NeuronModel, Value
from neurowave.neurons.surrogates import Surrogate
from neurowave.utils.norse_import import norse


class _Step(NamedTuple):
    model: NeuronModel
    options: dict[str, Any]
    parameter_class: type
    state_class: Any


_lif, _box, _iaf = norse.functional.lif, norse.functional.lif_box, norse.functional.iaf
_li, _li_box, _snn = norse.functional.leaky_integrator, norse.functional.leaky_integrator_box, norse.module.snn
_refrac, _lsnn = norse.functional.lif_refrac, norse.functional.lsnn
_adex, _ex = norse.functional.lif_adex, norse.functional.lif_ex
_STATE_NAMES = {
    "i": "current",
    "v": "voltage",
    "z": OUTPUT,
    "rho": "remaining_steps",
    "b": "adapted_threshold",
    "a": "adaptation",
}
_RESET_MODELS = {
    norse.functional.reset.reset_value: lif.LIF,
    norse.functional.reset.reset_subtract: subtracting.SUBTRACTING_LIF,
}
_LEAK_FIRST, _NO_LEAK = {"order": "leak first"}, {"order": "no leak", "has_current": False}

STEPS = {  # by Norse's step function
    _lif.lif_feed_forward_step: _Step(lif.LIF, _LEAK_FIRST, _lif.LIFParameters, _lif.LIFFeedForwardState),
    _lif.lif_step: _Step(lif.LIF, _LEAK_FIRST | {"detach_reset": True}, _lif.LIFParameters, _lif.LIFState),
    _box.lif_box_feed_forward_step: _Step(
        lif.LIF, {"order": "input first", "has_current": False}, _box.LIFBoxParameters, _box.LIFBoxFeedForwardState
    ),
    _iaf.iaf_feed_forward_step: _Step(lif.LIF, _NO_LEAK, _iaf.IAFParameters, _iaf.IAFFeedForwardState),
    _iaf.iaf_step: _Step(lif.LIF, _NO_LEAK, _iaf.IAFParameters, _iaf.IAFState),
    _li.li_feed_forward_step: _Step(lif.INTEGRATOR, _LEAK_FIRST, _li.LIParameters, _li.LIState),
    _li.li_step: _Step(lif.INTEGRATOR, _LEAK_FIRST, _li.LIParameters, _li.LIState),
    _li_box.li_box_feed_forward_step: _Step(
        lif.INTEGRATOR, _LEAK_FIRST | {"has_current": False}, _li_box.LIBoxParameters, _li_box.LIBoxState
    ),
}
_UNFUSED_MODELS = {  # by Norse's step function
    _refrac.lif_refrac_feed_forward_step: adaptive.REFRACTORY_LIF,
    _refrac.lif_refrac_step: adaptive.REFRACTORY_LIF,
    _lsnn.lsnn_feed_forward_step: adaptive.ADAPTIVE_LIF,
    _lsnn.lsnn_step: adaptive.ADAPTIVE_LIF,
    _adex.lif_adex_feed_forward_step: adaptive.ADEX_LIF,
    _adex.lif_adex_step: adaptive.ADEX_LIF,
    _ex.lif_ex_feed_forward_step: adaptive.ADEX_LIF,
    _ex.lif_ex_step: adaptive.ADEX_LIF,
}


class NorseAdapter(FusionAdapter):
    module_name = "norse.torch"
    can_inline = False

    def get_neuron_classes(self) -> Sequence[type[nn.Module]]:
        return _snn.SNN, _snn.SNNCell, _snn.SNNRecurrent, _snn.SNNRecurrentCell, norse.LILinearCell

    def match_module(self, module: Any) -> NeuronSpec | str:
        """Rates are computed in Norse's own precision, as its steps do."""
        step, p = getattr(module, "activation", norse.li_step), module.p
        if step not in STEPS and step not in _UNFUSED_MODELS:
            return f"neurowave has no neuron model for its step, {getattr(step, '__name__', 'a custom one')}"
        model, options = STEPS[step][:2] if step in STEPS else (_UNFUSED_MODELS[step], {})
        adaptation, p = _read_adaptation(model, p, module.dt), getattr(p, "lif", p)
        if hasattr(p, "reset_method"):
            if p.reset_method not in _RESET_MODELS:
                return "it has a reset method of its own"
            model = _RESET_MODELS[p.reset_method]
        if model is subtracting.SUBTRACTING_LIF:
            options = options | {"has_delayed_subtraction": False}
        has_leak, has_current = options.get("order") != "no leak", options.get("has_current", True)
        leak_rate = module.dt * p.tau_mem_inv if has_leak else 0.0
        parameters = adaptation | {
            "current_leak_rate": module.dt * p.tau_syn_inv if has_current else 1.0,
            "leak_rate": leak_rate,
            "gain": leak_rate if has_leak else 1.0,
            "v_leak": p.v_leak if has_leak else p.v_reset,
        }
        if model.output_type == "spikes":
            parameters |= {"v_reset": p.v_reset, "threshold": p.v_th, "subtraction": p.v_th, "delayed_subtraction": 0.0}
        is_sequence = isinstance(module, (_snn.SNN, _snn.SNNRecurrent))
        is_feed_forward = isinstance(module, (_snn.SNN, _snn.SNNCell))
        return NeuronSpec(
            model,
            {name: parameters[name] for name in model.parameter_names},
            module.dt,
            options,
            is_sequence,
            None if is_feed_forward else module.input_weights,
            None if is_feed_forward else getattr(module, "recurrent_weights", None),
            "current" if has_current else "voltage",
            is_sequence and module.record_states,
            delays_input=model is adaptive.ADAPTIVE_LIF,
        )

    def match_surrogate(self, module: Any) -> Surrogate | str | None:
        if module.activation not in STEPS:
            return f"its step, {module.activation.__name__}, is none of LIF, LIFBox, LI, LIBox and IAF"
        step, p = STEPS[module.activation], module.p
        if step.model is lif.INTEGRATOR:
            return None
        if p.method not in CANDIDATES:
            return f"its method, '{p.method}', has no fused form"
        if slope := find_slope_function(step.parameter_class, p.method):
            return Surrogate(slope, p.alpha)
        return f"the installed Norse's '{p.method}' surrogate gradient differs from the fused one"

    def parse_arguments(self, module: Any, input_tensor: Tensor, state: Any = None) -> tuple[Tensor, dict[str, Tensor]]:
        if state is None and hasattr(module, "state_fallback"):
            state = module.state_fallback(_reduce_to_one_neuron(module, input_tensor))
            if _has_norse_fallback(module) and not input_tensor.is_cpu:
                return input_tensor, _move_scalars(_read_state(state), input_tensor.device)
        return input_tensor, _read_state(state)

    def infer_result(self, forward: Callable[..., Any], module: Any, input_tensor: Tensor, state: Any = None) -> Any:
        """Every step of a sequence has the same shapes, so only the first runs."""
        if not isinstance(module, (_snn.SNN, _snn.SNNRecurrent)) or module.record_states:
            return forward(module, input_tensor, state)
        output, state = forward(module, input_tensor[:1], state)
        return torch.cat([output] * len(input_tensor)), state

    def parse_result(self, module: Any, result: Any) -> tuple[Tensor, dict[str, Tensor]]:
        return result[0], _read_state(result[1])

    def create_result(self, module: Any, output: Tensor, state: Mapping[str, Tensor]) -> Any:
        state_class = STEPS[module.activation].state_class
        return output, state_class(*[state[_STATE_NAMES[field]] for field in state_class._fields])

    def map_constants(self, module: Any, function: Callable[[Value], Value]) -> None:
        module.p = type(module.p)(*map(function, module.p))


def _has_norse_fallback(module: Any) -> bool:
    return getattr(module.state_fallback, "__module__", "").startswith("norse.")


def _move_scalars(state: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Norse leaves some initial voltages on the CPU. Copying their gradients back would synchronize with the GPU."""
    moved = {}
    for name, x in state.items():
        if x.is_cpu and not x.dim():  # `to` would synchronize too, and `item` would prevent a replay
            moved[name] = torch.zeros((), dtype=x.dtype, device=device) + x.detach()
            if x.requires_grad:
                moved[name].requires_grad = True
    return state | moved


def _reduce_to_one_neuron(module: Any, x: Tensor) -> Tensor:
    """Norse's own initial states are uniform, so one neuron's is enough, and saves filling the others'."""
    if not (_has_norse_fallback(module) and isinstance(module, (_snn.SNN, _snn.SNNCell)) and is_plain_tensor(x)):
        return x
    has_time = isinstance(module, _snn.SNN)
    return x.detach()[(slice(None),) * has_time + (slice(1),) * (x.dim() - has_time)]


def _read_adaptation(model: NeuronModel, p: Any, dt: Value) -> dict[str, Value]:
    if model is adaptive.REFRACTORY_LIF:
        return {"refractory_steps": torch.as_tensor(p.rho_reset).ceil().clamp(min=0)}
    if model is adaptive.ADAPTIVE_LIF:
        return {"adaptation_leak_rate": dt * p.tau_adapt_inv, "adaptation_increment": p.beta}
    if model is not adaptive.ADEX_LIF:
        return {}
    return {  # LIFEx has no adaptation
        "adaptation_leak_rate": dt * getattr(p, "tau_ada_inv", 0.0),
        "adaptation_increment": getattr(p, "adaptation_spike", 0.0),
        "adaptation_coupling": getattr(p, "adaptation_current", 0.0),
        "slope_factor": p.delta_T,
    }


def _read_state(state: Any) -> dict[str, Tensor]:
    """A refractory state holds a LIF's."""
    if state is None:
        return {}
    fields = {name: getattr(state, field) for field, name in _STATE_NAMES.items() if hasattr(state, field)}
    return fields | _read_state(getattr(state, "lif", None))
