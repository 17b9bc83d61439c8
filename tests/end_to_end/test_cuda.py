"""CUDA against the CPU, or against stock Norse on CUDA. The engine's own arithmetic is in test_engine.py."""

import numpy as np
import pytest
import torch

import neurowave
from neurowave.compiler.verify import verify
from neurowave.images.files import write_image
from neurowave.kernels.dispatch import MIN_COMPILED_SIZE
from neurowave.layers.lif import LIF, use_stock_norse
from neurowave.models.checkpoint import build_model, save_checkpoint
from neurowave.runtime.bundle import tiles_to_samples
from neurowave.training.image_task import DataSources, ImageTask
from neurowave.training.recipe import load_recipe
from tests.helpers.accelerated_models import (
    compare_with_stock,
    count_scans,
    create_input,
    create_learned_recurrent_layer,
)
from tests.helpers.random_networks import create_random_network, norse
from tests.helpers.small_models import (
    create_small_chip_model,
    create_small_model,
    create_small_upscaler,
    load_photograph,
)
from tests.helpers.training_runs import CAPTURED_RECIPES, TINY, create_trainer, to_set_options, write_clean_images

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Using padding='same'")]


@pytest.fixture
def without_tf32():
    """For PyTorch's own layers. A bundle must not need it."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class StepLoop(torch.nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        outputs, state = [], None
        for step in x:
            spikes, state = self.cell(step, state)
            outputs.append(spikes)
        return torch.stack(outputs), state


def compute_output_and_gradients(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    output = output[0] if isinstance(output, tuple) else output
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output.detach(), torch.autograd.grad((output * weights).sum(), [x, *parameters], allow_unused=True)


def assert_same_training(model, reference, x):
    (output, gradients), (expected, expected_gradients) = (
        compute_output_and_gradients(network, x) for network in (model, reference)
    )
    assert output.is_cuda
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)


def open_on_cpu_and_cuda(path):
    return [neurowave.open_bundle(path, device) for device in ("cpu", "cuda")]


@pytest.mark.parametrize("size", [8, 64], ids=["eager", "compiled"])
def test_spwms_fused_neurons_equal_stock_norse(size):
    # Sixty-fourths, so that no multiply-add that the GPU fuses can round a voltage across the threshold.
    x = (64 * torch.randn(8, 8, size, size, generator=torch.Generator().manual_seed(0))).round().cuda() / 64
    assert (x.numel() >= MIN_COMPILED_SIZE) == (size == 64)
    settings = 4, 0.5, 0.5 + 2**-12, "tanh", 2.0
    assert_same_training(LIF(*settings).cuda(), use_stock_norse(LIF(*settings)).cuda(), x)


@pytest.mark.parametrize("neurons", [norse.LIF, norse.LI, lambda: norse.LIFRecurrent(6, 6)])
def test_accelerated_neurons_equal_stock_norse(neurons):
    torch.manual_seed(0)
    model = neurons().cuda()
    assert_same_training(neurowave.accelerate(model), model, 3 * torch.randn(20, 4, 6).cuda())


@pytest.mark.parametrize(("width", "batch_size"), [(5, 3), (200, 150), (1000, 2)])
@pytest.mark.parametrize("is_looped", [False, True])
def test_a_recurrent_layer_is_one_kernel_and_equals_stock_norse(width, batch_size, is_looped):
    torch.manual_seed(0)
    layer = create_learned_recurrent_layer(width, norse.LIFRecurrentCell if is_looped else norse.LIFRecurrent)
    model, x = (StepLoop(layer) if is_looped else layer).cuda(), create_input(30, batch_size, 4).round().cuda()
    assert count_scans(compare_with_stock(model, x)) == 1


@pytest.mark.parametrize("seed", range(64))
def test_an_accelerated_network_follows_its_move_to_the_gpu(seed, without_tf32):
    """Seed 7 has padded average pooling after a convolution."""
    (model, x, _), (reference, *_) = (create_random_network(seed, exact=True) for _ in range(2))
    expected, expected_gradients = compute_output_and_gradients(reference, x)
    output, gradients = compute_output_and_gradients(neurowave.accelerate(model).cuda(), x.cuda())
    torch.testing.assert_close(
        (output, gradients), (expected, expected_gradients), atol=1e-3, rtol=1e-3, check_device=False
    )


@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.parametrize("name", CAPTURED_RECIPES)
def test_replayed_training_steps_equal_eager_ones(name, precision):
    """The steps span a change to frozen norms, and to SGD, so the graph is captured again."""
    changes = [*CAPTURED_RECIPES[name], f"precision={precision}", "steps=20", "freeze_norms_share=0.4"]
    replayed, eager = (create_trainer(name, *changes, device=torch.device("cuda")) for _ in range(2))
    eager.graph = None
    losses, expected = (torch.stack([trainer.step(index) for index in range(20)]) for trainer in (replayed, eager))
    assert replayed.graph.captured and replayed.is_finite() and all(x.is_cuda for x in replayed.parameters)
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0)


@pytest.mark.large
def test_compiled_blocks_train_as_uncompiled_ones():
    """The shipped size, in bfloat16. Compiling takes minutes."""
    recipe = load_recipe("spwm-derain")
    losses = []
    for compiles_blocks in (True, False):
        task = ImageTask(build_model(recipe.model, recipe.task), recipe, DataSources())
        trainer = task.create_trainer(recipe, "cuda")
        assert trainer.compiles_blocks
        trainer.compiles_blocks = compiles_blocks
        losses.append(torch.stack([trainer.step(index) for index in range(8)]))
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("spwm-chip-derain", ["average=0.9"]), ("spwm-derain", ["quantise=true"])],
    ids=["energy", "quantise"],
)
def test_a_run_validates_and_resumes(name, changes, cli, tmp_path):
    architecture = "spwm-chip" if "chip" in name else "spwm"
    model = create_small_chip_model() if architecture == "spwm-chip" else create_small_model()
    save_checkpoint(origin := tmp_path / "origin.safetensors", model)
    changes = [*changes, *(change for change in TINY[architecture] if not change.startswith("model."))]
    arguments = ["--from", origin, "--data", write_clean_images(tmp_path / "data"), "--out", tmp_path / "run"]
    arguments += to_set_options([*changes, "steps=8", "checkpoint_every=4", "data.patch=32"])
    result = cli.json("train", name, *arguments)
    assert result["steps"] == 8 and result["psnr"] != result["before"]["psnr"]
    assert cli.json("train", name, *arguments, "--resume")["psnr"] == result["psnr"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("target", ["loihi-sim", "gpu", "nir"])
def test_a_network_with_exact_sums_gives_the_output_and_counts_of_the_cpu(target, seed, tmp_path):
    model, x, _ = create_random_network(seed, exact=True)
    cpu, cuda = open_on_cpu_and_cuda(neurowave.export(model, target, out=tmp_path / "bundle", example=x).path)
    expected, result = cpu.run(x), cuda.run(x.cuda())
    assert result.output.is_cuda and not cuda.run(x).output.is_cuda
    torch.testing.assert_close(result.output.cpu(), expected.output, atol=1e-4, rtol=1e-4)
    assert result.counts == expected.counts


def test_host_segments_keep_float32(tmp_path):
    """TF32 would miss by about a thousandth."""
    cpu, cuda = open_on_cpu_and_cuda(neurowave.export(create_small_upscaler(), "gpu", out=tmp_path / "bundle").path)
    image = load_photograph()[None, :, 100:150, 200:260]
    torch.testing.assert_close(cuda.run(image).output, cpu.run(image).output, atol=2e-5, rtol=0)


@pytest.mark.parametrize("create_model", [create_small_model, create_small_chip_model])
def test_a_whole_bundle_stays_on_the_gpu_and_its_chip_segments_are_exact(create_model, tmp_path):
    cpu, cuda = open_on_cpu_and_cuda(neurowave.export(create_model(), out=tmp_path / "bundle").path)
    image = load_photograph()[:, 100:140, 200:240]
    samples = [tiles_to_samples(torch.stack(cuda.tiling.extract_tiles(image)))]
    values, _ = cuda.run_samples(samples)
    assert all(x.is_cuda for x in values.values())
    for cuda_segment, cpu_segment in zip(cuda.chip_segments, cpu.chip_segments, strict=True):
        outputs, events = cuda_segment.run(values, "builtin")
        expected, expected_events = cpu_segment.run({name: x.cpu() for name, x in values.items()}, "builtin")
        np.testing.assert_equal(vars(events), vars(expected_events))
        torch.testing.assert_close(outputs, expected, check_device=False)
    assert verify(cuda, samples, "builtin", tolerance=1).layers
    # The host's floats round otherwise on a GPU, which moves a rare spike.
    result, expected = cuda.run(image[None]), cpu.run(image[None])
    assert (result.output - expected.output).abs().median() < 1e-3
    assert result.counts.sops == pytest.approx(expected.counts.sops, rel=0.01)


@pytest.mark.parametrize("create_model", [create_small_model, create_small_upscaler])
def test_commands_score_as_on_the_cpu(create_model, cli, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_image(data / "clean.png", load_photograph()[:, 100:148, 200:248])
    bundle = neurowave.export(create_model(), out=tmp_path / "bundle").path
    scores = []
    for device in "cpu", "cuda":
        options = "--data", data, "--device", device
        row = cli.json("report", bundle, *options, "--out", tmp_path / device)["rows"][0]
        scores.append([row["psnr"], cli.json("eval", bundle / "float.safetensors", *options)["psnr"]])
        assert cli.json("run", bundle, data, "--device", device, "--out", tmp_path / f"run-{device}")["written"]
    assert scores[1] == pytest.approx(scores[0], abs=0.2)
