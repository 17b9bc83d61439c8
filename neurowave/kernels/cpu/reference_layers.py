"""Float64 kernels for the float reference: connections that skip zero inputs, and neurons with optional recurrence."""

import math
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from numba.extending import register_jitable

from neurowave.kernels.codegen import Step
from neurowave.kernels.cpu.jit import cached_njit

_SCAN_TEMPLATE = """
def scan(inputs, weight, state, parameters, outputs, voltages):
    for t in range(len(inputs)):
        x = outputs[t]
        x[:] = inputs[t]
        if t and len(weight):
            add_weight_rows(outputs[t - 1], weight, x)
        for n in range(len(x)):
            (x[n],), ({state}) = step((x[n],), ({state}), ({parameters}))
        if len(voltages):
            voltages[t] = state[{voltage_index}]
"""


@register_jitable
def _add_weight_rows(x: np.ndarray, weight: np.ndarray, total: np.ndarray) -> None:
    for source in range(len(x)):
        value = x[source]
        if value != 0:
            for target in range(len(total)):
                total[target] += value * weight[source, target]


def _add_products(inputs: np.ndarray, weight: np.ndarray, totals: np.ndarray) -> None:
    for row in range(len(inputs)):
        _add_weight_rows(inputs[row], weight, totals[row])


add_sparse_products = cached_njit(_add_products, ())  # `totals += inputs @ weight`, skipping zeros of `inputs`


def _scatter_products(
    inputs: np.ndarray, weight: np.ndarray, output_rows: np.ndarray, output_columns: np.ndarray, totals: np.ndarray
) -> None:
    """Add a convolution of `inputs`, (images, groups, channels, height, width), to `totals`, which is channels-last.

    `weight` is (groups, input channels, height, width, output channels). `output_rows[row, tap]` is the row that an
    input row reaches through a tap, or -1, and `output_columns` likewise.
    """
    for image, group, channel, row in np.ndindex(inputs.shape[:4]):
        for column, value in enumerate(inputs[image, group, channel, row]):
            if value == 0:
                continue
            for row_tap, output_row in enumerate(output_rows[row]):
                if output_row < 0:
                    continue
                for column_tap, output_column in enumerate(output_columns[column]):
                    if output_column >= 0:
                        total = totals[image, output_row, output_column, group]
                        taps = weight[group, channel, row_tap, column_tap]
                        for target in range(len(total)):
                            total[target] += value * taps[target]


add_sparse_convolution = cached_njit(_scatter_products, ())

# The overloads that the training kernels use round to float32.
_PRIMITIVES = {
    "literal": register_jitable(lambda x: x),
    "spike": register_jitable(lambda excess: 1.0 if excess > 0 else 0.0),
    "exp": math.exp,
    "sqrt": math.sqrt,
    "floor": np.floor,
    "maximum": max,
}


@cache
def create_scan(step: Step, state_names: tuple[str, ...], parameter_count: int) -> Any:
    """Return `scan(inputs, weight, state, parameters, outputs, voltages)`, for a generated forward `step`.

    `inputs`, `outputs` and `voltages` are (steps, neurons), and `voltages` may have no steps. `state` and `parameters`
    have a row for each variable. `weight` is (source, target), applies to the previous step's output, and is empty for
    a layer without recurrence.
    """
    source = _SCAN_TEMPLATE.format(
        state="".join(f"state[{index}, n], " for index in range(len(state_names))),
        voltage_index=state_names.index("voltage"),
        parameters="".join(f"parameters[{index}, n], " for index in range(parameter_count)),
    )
    float64_step = FunctionType(step.__code__, step.__globals__ | _PRIMITIVES)
    namespace: dict[str, Any] = {"__name__": __name__, "add_weight_rows": _add_weight_rows}
    namespace["step"] = register_jitable(forceinline=True, error_model="numpy")(float64_step)
    exec(compile(source, __file__, "exec"), namespace)  # Numba caches only a function whose file exists
    namespace["scan"].__qualname__ = f"scan_{step.__name__}"
    return cached_njit(namespace["scan"], ())
