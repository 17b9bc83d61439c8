"""Runs and compiles Triton kernels without a GPU."""

from contextlib import contextmanager

import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from neurowave.backends.loihi.engine import triton_neurons
from neurowave.kernels import triton_launch, triton_scan


def clear_kernels():
    """A kernel is interpreted or compiled according to the environment in which it was created."""
    for module in triton_launch, triton_scan:
        module.create_kernel.cache_clear()
    triton_neurons.create_accumulate_kernel.cache_clear()
    triton_neurons.create_neuron_kernel.cache_clear()


@contextmanager
def isolate_kernels(monkeypatch, cache_directory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache_directory))
    clear_kernels()
    yield
    clear_kernels()


def enable_interpreter(monkeypatch):
    """For kernels that are created afterwards. Triton created `sum` on import, for the compiler."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
    apply_operator = InterpreterBuilder.binary_op

    def apply_with_boolean_type(*arguments):
        """The interpreter gives a comparison its operands' type, which Triton 3.9 refuses in a broadcast mask."""
        result = apply_operator(*arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    monkeypatch.setattr(InterpreterBuilder, "binary_op", apply_with_boolean_type)


def compile_kernel(kernel, argument_types, capability, constants=None):
    """Return the PTX, after assembling it."""
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, argument_types, constants), target, triton_launch.OPTIONS
    )
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]
