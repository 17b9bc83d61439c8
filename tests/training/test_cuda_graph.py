"""What a CUDA graph requires of a training step, checked without a GPU."""

import pytest
import torch

from neurowave.layers.lif import LIF
from neurowave.models.spwm import PyramidUnit
from neurowave.training.trainer import Phase
from neurowave.utils.torch_internals import TorchDispatchMode
from tests.helpers.training_runs import CAPTURED_RECIPES, create_trainer

# Each reads values back, or creates a tensor from Python values, which on a GPU is a copy from the host.
SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_linalg_eigh", "lift_fresh"}


class SynchronizationRecorder(TorchDispatchMode):
    def __init__(self, network):
        super().__init__()
        neurons = [module for module in network.modules() if isinstance(module, LIF)]
        self.host_constants = {id(value) for module in neurons for value in module.cell.p}  # `.to` leaves them
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in SYNCHRONIZING_OPERATORS and id(args[0]) not in self.host_constants:
            self.operators.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", CAPTURED_RECIPES)
def test_a_step_reads_nothing_back_to_the_host(name):
    trainer = create_trainer(name, *CAPTURED_RECIPES[name])
    trainer.step(0)
    with SynchronizationRecorder(trainer.network) as recorder:
        loss = trainer.update_weights(Phase(uses_sgd=False, freezes_norms=trainer.recipe.freeze_norms))
        assert recorder.operators == []
        loss.item()
    assert recorder.operators == ["_local_scalar_dense"]


@pytest.mark.slow
def test_a_compiled_block_has_no_graph_break():
    network = create_trainer("spwm-derain").network.train()
    x = torch.rand(8, 4, 8, 8, requires_grad=True).contiguous(memory_format=torch.channels_last)
    block, results = network.bottleneck.block0.spsu, []
    for forward in (torch.compile(PyramidUnit.forward, fullgraph=True, backend="eager"), PyramidUnit.forward):
        torch.manual_seed(0)
        output = forward(block, x)
        results.append((output, torch.autograd.grad(output.square().sum(), x)))
    torch.testing.assert_close(*results)
