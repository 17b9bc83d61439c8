"""Replays a training step from a CUDA graph, which removes the launch overhead of its many small kernels."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from neurowave.kernels.dispatch import call_compiled
from neurowave.layers.lif import LIF
from neurowave.models.spwm import PyramidUnit

EAGER_STEP_COUNT = 2  # before a capture: they compile kernels and allocate the optimizers' state


class StepGraph:
    """Runs a step eagerly `EAGER_STEP_COUNT` times, then captures it and replays it.

    The step must not synchronize with the host, and the tensors that it reads must keep their storage.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.phase: Hashable = None
        self.eager_step_count = 0
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def run_step(self, step: Callable[[], Tensor], phase: Hashable) -> Tensor:
        """Return `step()`. A new `phase` means that `step` launches other kernels, so it is captured again."""
        if phase != self.phase:
            self.phase, self.eager_step_count, self.captured = phase, 0, None
        with torch.cuda.device(self.device):
            if self.eager_step_count < EAGER_STEP_COUNT:
                self.eager_step_count += 1
                return self._run_eagerly(step)
            if self.captured is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.captured = graph, step()
            graph, output = self.captured
            graph.replay()
            return output.clone()

    def _run_eagerly(self, step: Callable[[], Tensor]) -> Tensor:
        """On the stream of the capture, for which cuBLAS and autograd keep state."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            output = step()
        self.stream.synchronize()
        return output


@contextmanager
def compile_blocks(network: nn.Module) -> Iterator[None]:
    """Inside the context, run each `PyramidUnit` of `network` through `torch.compile`. Equal units share their kernels.

    `MDA` is not compiled whole: in bfloat16 on CUDA, its gradients were then NaN.
    """
    with ExitStack() as undo:

        def override_method(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
            vars(module)[name] = function
            undo.callback(vars(module).pop, name)

        for module in network.modules():
            if isinstance(module, PyramidUnit):
                override_method(module, "forward", partial(call_compiled, type(module).forward, module))
            elif isinstance(module, LIF):  # reading the Norse cell's tensors as floats would break the graph
                override_method(module, "get_step_parameters", partial(dict, module.get_step_parameters()))
        yield
