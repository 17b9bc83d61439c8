"""One training step, and the state that the next step needs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from neurowave.errors import InputError, NeurowaveError
from neurowave.models.checkpoint import build_model
from neurowave.models.restorer import Restorer
from neurowave.training.cuda_graph import StepGraph, compile_blocks
from neurowave.training.data_parallel import (
    BatchShard,
    all_reduce_sum,
    broadcast_parameters,
    convert_to_sync_batch_norm,
    replicate_module,
    sync_gradients,
)
from neurowave.training.energy_loss import EnergyLoss
from neurowave.training.fake_quantizer import FakeQuantizer
from neurowave.training.firing_rates import record_firing_rates
from neurowave.training.folded_upscaler import FoldedNetwork
from neurowave.training.gan_loss import GanLoss
from neurowave.training.losses import Loss, create_pixel_loss
from neurowave.training.microbatch import compute_microbatch_sizes
from neurowave.training.patch_sampler import PatchSampler
from neurowave.training.perceptual_loss import PerceptualLoss
from neurowave.training.recipe import Recipe
from neurowave.training.soap import INITIAL_REFRESH_COUNT, Soap
from neurowave.training.teacher import load_teacher
from neurowave.training.weight_average import WeightAverage
from neurowave.utils import distributed
from neurowave.utils.torch_internals import BatchNormBase, foreach_norm, has_bfloat16_instructions

MAX_GRADIENT_NORM = 100.0
SGD_LEARNING_RATE, SGD_MOMENTUM = 1e-3, 0.9  # the WaveMixSR-V2 paper's
MIN_COMPILED_STEP_COUNT = 5_000  # a shorter run does not recover the time that compiling its blocks takes
MAX_IMAGE_MEMORY_FRACTION = 0.25  # of a GPU; larger training sets are sampled on the CPU
GRAPH_READBACK_INTERVAL = 20  # steps between reads of the losses, if the step is a CUDA graph


class Phase(NamedTuple):
    """The settings that change during a run and select other kernels."""

    uses_sgd: bool
    freezes_norms: bool


class BatchSampler(Protocol):
    def sample_batch(self, size: int) -> tuple[Tensor, ...]:
        """Return the inputs, followed by the target, drawn with PyTorch's default generators.

        The batch axis is 0, except in a user network's inputs, where it is 1, after time.
        """


class Trainer:
    """Trains `model`, by default the recipe's untrained one, on `loss`, by default the recipe's.

    Only `model.network` is stored.
    """

    def __init__(
        self,
        recipe: Recipe,
        batch_sampler: BatchSampler,
        device: torch.device,
        model: nn.Module | None = None,
        loss: Loss | None = None,
        rounding: FakeQuantizer | None = None,
        energy: EnergyLoss | None = None,
    ) -> None:
        self.recipe = recipe
        self.batch_sampler = batch_sampler
        self.device = device
        self.model = model or build_model(recipe.model, recipe.task, recipe.seed, recipe.tone)
        folded = FoldedNetwork(self.model, device) if recipe.fold and isinstance(self.model, Restorer) else None
        self.model.to(device)
        self.network = self.model.get_submodule("network")
        self.loss = loss or create_pixel_loss(recipe)
        self.rounding = rounding or FakeQuantizer()
        self.energy = energy and energy.to(device)
        self.is_image_model = is_image_model = isinstance(self.model, Restorer)
        if (
            distributed.get_world_size() > 1
            and device.type == "cuda"
            and not (recipe.quantise or folded or recipe.freeze_norms)
        ):
            convert_to_sync_batch_norm(self.network)
        allows_bfloat16 = is_image_model and not recipe.quantise  # bfloat16 would round the weights again
        self.mixed_precision = recipe.precision == "bfloat16" or (
            recipe.precision == "auto" and allows_bfloat16 and _has_fast_bfloat16(device)
        )
        for norm in self.network.modules() if recipe.quantise else ():
            if isinstance(norm, BatchNormBase) and norm.affine:
                norm.weight.requires_grad_(False)  # the quantization scales depend on it
        self.parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self.learning_rate = torch.zeros((), device=device)  # a tensor, so that a CUDA graph reads its current value
        self.optimizers = self._create_optimizers()
        self.forward = replicate_module(
            folded or (self.network if is_image_model else self.model), self.parameters, device
        )
        self.sgd = torch.optim.SGD(self.parameters, SGD_LEARNING_RATE, SGD_MOMENTUM)
        self.microbatch_sizes = compute_microbatch_sizes(recipe, device) if is_image_model else [recipe.data.batch]
        self.teacher = (
            None if recipe.teacher is None else load_teacher(recipe.teacher, self.model, recipe.data.patch).to(device)
        )
        self.content = PerceptualLoss().to(device) if recipe.content else None
        self.gan_loss = GanLoss(recipe.seed, device, self.mixed_precision) if recipe.adversarial else None
        self.average = (
            WeightAverage(self.network, self.parameters, recipe.average, recipe.steps) if recipe.average else None
        )
        is_capturable = (
            _move_images_to_gpu(batch_sampler, device)
            and recipe.cuda_graph
            and distributed.get_world_size() == 1
            and not (self.content or self.gan_loss or recipe.quantise or recipe.teacher)
        )
        self.graph = StepGraph(device) if is_capturable else None
        self.readback_interval = GRAPH_READBACK_INTERVAL if self.graph else 1
        # The energy loss records firing rates through hooks, which a compiled block cannot run.
        self.compiles_blocks = is_capturable and not self.energy and recipe.steps >= MIN_COMPILED_STEP_COUNT

    def _create_optimizers(self) -> list[torch.optim.Optimizer]:
        settings = self.recipe.optimiser
        create_adam = partial(torch.optim.AdamW, lr=settings.rate, fused=True, capturable=self.device.type == "cuda")
        if settings.name == "adam":
            return [create_adam(self.parameters, weight_decay=settings.weight_decay)]
        matrices, vectors = (
            [parameter for parameter in self.parameters if parameter.dim() > 1],
            [parameter for parameter in self.parameters if parameter.dim() <= 1],
        )
        return [
            *([Soap(matrices, settings.rate, settings.weight_decay)] if matrices else []),
            *([create_adam(vectors, betas=(0.9, 0.99), weight_decay=0)] if vectors else []),
        ]

    def step(self, step_index: int) -> Tensor:
        """Train on batch `step_index`, counted from 0. Return its loss on the device, or NaN if it has diverged."""
        recipe = self.recipe
        phase = Phase(
            uses_sgd=step_index >= _count_steps_before_sgd(recipe),
            freezes_norms=recipe.freeze_norms or step_index >= recipe.steps * (1 - recipe.freeze_norms_share),
        )
        self.learning_rate.fill_(compute_learning_rate(recipe, step_index))
        if isinstance(self.batch_sampler, PatchSampler):
            self.batch_sampler.prepare_step(recipe.seed, step_index)
        update = partial(self.update_weights, phase)
        with _fork_seeded_rng(int(np.random.default_rng([recipe.seed, step_index]).integers(2**63)), self.device):
            loss = self.graph.run_step(update, phase) if self.graph else update()
        is_refresh_step = step_index < INITIAL_REFRESH_COUNT or (step_index + 1) % recipe.optimiser.refresh_every == 0
        for optimizer in self.optimizers if is_refresh_step and not phase.uses_sgd else ():
            if isinstance(optimizer, Soap):
                optimizer.refresh_bases()
        return loss

    def update_weights(self, phase: Phase) -> Tensor:
        """The part of a step that a CUDA graph captures. After its first call, it reads nothing back to the host."""
        self.network.train(not self.recipe.quantise)  # as deployed: fixed statistics, and no dropout
        for module in self.network.modules() if phase.freezes_norms else ():
            if isinstance(module, BatchNormBase):
                module.eval()
        for module in self._get_named_modules().values():
            module.zero_grad()
        losses = []
        with self.rounding.applied(), compile_blocks(self.network) if self.compiles_blocks else nullcontext():
            for position, size in enumerate(self.microbatch_sizes, 1):
                with sync_gradients(self.forward, enabled=position == len(self.microbatch_sizes)):
                    losses.append(self._accumulate_gradients(size))
        loss = torch.stack(losses).sum()
        discriminator_parameters = self.gan_loss.parameters if self.gan_loss else []
        all_reduce_sum(loss, *(parameter.grad for parameter in discriminator_parameters if parameter.grad is not None))
        for unused in (parameter for parameter in self.parameters if parameter.grad is None):
            unused.grad = torch.zeros_like(unused)
        norm = _clip_gradients(self.parameters)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.learning_rate
        for optimizer in [self.sgd] if phase.uses_sgd else self.optimizers:
            optimizer.step()
        if self.gan_loss:
            self.gan_loss.optimizer.step()
        broadcast_parameters([*self.parameters, *discriminator_parameters])
        if self.energy:
            self.energy.finish_step()
        if self.average:
            self.average.update_averages()
        return loss.where((loss + norm).isfinite(), math.nan)

    @contextmanager
    def use_final_weights(self) -> Iterator[None]:
        """Inside the context, the network holds the weights that are validated and saved: averaged, then rounded."""
        with self.average.applied() if self.average else nullcontext(), self.rounding.applied():
            yield

    def _accumulate_gradients(self, size: int) -> Tensor:
        """Accumulate the gradients of this rank's shard of a microbatch of `size` samples.

        Return the shard's contribution to the batch's loss, without the energy term.
        """
        *inputs, target = self.batch_sampler.sample_batch(size)
        shard = BatchShard.for_current_rank(len(target))
        inputs = [shard.select(x, 0 if self.is_image_model else 1).to(self.device) for x in inputs]
        target = shard.select(target).to(self.device)
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision)
        with (
            autocast,
            # A user network's dropout masks cannot be located and sharded, so each rank generates its own.
            shard.shard_dropout(self.network)
            if self.is_image_model
            else _fork_seeded_rng(int(torch.randint(2**62, ())) + distributed.get_rank(), self.device),
            record_firing_rates(self.network, self.energy.module_names if self.energy else ()) as compute_rates,
        ):
            output = self.forward(*inputs)
        loss, batch_fraction = self.loss(output, target), shard.weight * size / sum(self.microbatch_sizes)
        if not loss.requires_grad:
            raise InputError("No gradient reaches the model's parameters from its output, so it cannot be trained.")
        if self.teacher is not None:
            with autocast, torch.no_grad():
                teacher_output = self.teacher(*inputs)
            loss = (loss + self.loss(output, teacher_output)) / 2
        if self.content:
            with autocast:
                loss = loss + self.recipe.content * self.content(output, target)
        if self.gan_loss:
            loss = loss + self.recipe.adversarial * self.gan_loss.compute_loss(
                output, target, batch_fraction, shard.compute_mean
            )
        total_loss = loss + self.energy(compute_rates(), batch_fraction) if self.energy else loss
        scaled = distributed.get_world_size() * batch_fraction * total_loss  # the ranks' gradients are averaged
        scaled.backward(inputs=self.parameters if self.gan_loss else None)
        return batch_fraction * loss.detach()

    def is_finite(self) -> bool:
        """Return whether every tensor that training updates is finite.

        Other tensors are skipped, because a user's network may contain an infinite constant.
        """
        modules = [submodule for module in self._get_named_modules().values() for submodule in module.modules()]
        statistics = [x for module in modules if isinstance(module, BatchNormBase) for x in module.buffers()]
        discriminator_parameters = self.gan_loss.parameters if self.gan_loss else []
        return all(x.isfinite().all() for x in (*self.parameters, *statistics, *discriminator_parameters))

    def get_state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for prefix, module in self._get_named_modules().items():
            tensors |= {f"{prefix}/{name}": value for name, value in module.state_dict().items()}
        for prefix, optimizer in self._get_named_optimizers().items():
            for index, slots in optimizer.state_dict()["state"].items():
                tensors |= {f"{prefix}/{index}/{slot}": value for slot, value in slots.items()}
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        def select_prefix(prefix: str) -> dict[str, Tensor]:
            start = f"{prefix}/"
            return {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}

        for prefix, module in self._get_named_modules().items():
            module.load_state_dict(select_prefix(prefix))
        for prefix, optimizer in self._get_named_optimizers().items():
            indices = {int(name.partition("/")[0]) for name in select_prefix(prefix)}
            slots = {index: select_prefix(f"{prefix}/{index}") for index in indices}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
            _check_state_shapes(optimizer)

    def _get_named_modules(self) -> dict[str, nn.Module]:
        """Map each module's prefix in the stored state to the module."""
        discriminator = self.gan_loss.discriminator if self.gan_loss else None
        others = {
            "discriminator": discriminator,
            "energy": self.energy,
            "average": self.average,
            "teacher": self.teacher,
        }
        return {"model": self.network} | {name: module for name, module in others.items() if module is not None}

    def _get_named_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        named = {str(index): optimizer for index, optimizer in enumerate(self.optimizers)} | {"sgd": self.sgd}
        return named | ({"adversary": self.gan_loss.optimizer} if self.gan_loss else {})


def _move_images_to_gpu(batch_sampler: BatchSampler, device: torch.device) -> bool:
    """Move the training images to `device` if it is a GPU that they fit on, and return whether it is."""
    if device.type != "cuda" or not isinstance(batch_sampler, PatchSampler):
        return False
    max_bytes = MAX_IMAGE_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
    fits = sum(x.nbytes for x in batch_sampler.buffers()) <= max_bytes
    batch_sampler.to(device if fits else "cpu")
    return fits


def _clip_gradients(parameters: list[nn.Parameter]) -> Tensor:
    """Clip the gradients, and return their norm before clipping.

    On a batch with no spikes, each batch norm multiplies the gradient by hundreds, so its square can overflow float32.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.linalg.vector_norm(torch.stack(foreach_norm(gradients, 2, dtype=torch.float64))).float()
    nn.utils.clip_grads_with_norm_(parameters, MAX_GRADIENT_NORM, norm, foreach=True)
    return norm


def _check_state_shapes(optimizer: torch.optim.Optimizer) -> None:
    """Check the shapes of the optimizer's state.

    Fused Adam does not, and would write past the end of a tensor that is too small.
    """
    for group in optimizer.param_groups:
        for weight in (parameter for parameter in group["params"] if optimizer.state.get(parameter)):
            if isinstance(optimizer, Soap):
                count, rows, columns = len(group["params"]), len(weight), weight[0].numel()
                expected = {"step": (), **dict.fromkeys(("mean", "square"), (count, rows, columns))}
                for axis, size in (("rows", rows), ("columns", columns)):
                    expected |= dict.fromkeys((axis, f"{axis}_basis"), (count, size, size))
            elif isinstance(optimizer, torch.optim.SGD):
                expected = {"momentum_buffer": weight.shape}
            else:
                expected = {"step": (), "exp_avg": weight.shape, "exp_avg_sq": weight.shape}
            if {slot: x.shape for slot, x in optimizer.state[weight].items()} != expected:
                raise ValueError("an optimizer's state does not match its weights")


def create_divergence_error(step: int) -> NeurowaveError:
    return NeurowaveError(
        f"Training diverged at step {step}. The last checkpoint is kept. Lower optimiser.rate, with a new --out."
    )


def compute_learning_rate(recipe: Recipe, step: int) -> float:
    settings, steps = recipe.optimiser, _count_steps_before_sgd(recipe)
    if step >= steps:
        return SGD_LEARNING_RATE
    progress = step / max(steps - 1, 1)
    decay_factor = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "none": 1}[settings.decay]
    warmup_factor = min((step + 1) / max(settings.warmup * recipe.steps, 1), 1)
    return warmup_factor * (settings.final_rate + (settings.rate - settings.final_rate) * decay_factor)


def _count_steps_before_sgd(recipe: Recipe) -> int:
    return recipe.steps - round(recipe.optimiser.sgd_share * recipe.steps)


@contextmanager
def _fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's generator, for shuffles, and the device's, for dropout. Restore both on exit."""
    gpus = [torch.cuda.current_device() if device.index is None else device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield


def _has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_bfloat16_instructions()
