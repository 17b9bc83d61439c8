"""No tile pattern is visible in a model's output, for any weights."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import neurowave
from neurowave.images.airlight import estimate_haze
from neurowave.images.correction import GATE_FLOPS, restore_row_blocks
from neurowave.images.files import quantize_to_8bit, read_image
from neurowave.images.filters import box_blur
from neurowave.images.photos import PHOTOS
from neurowave.images.preprocessing import Preprocessing
from neurowave.images.tasks import TASKS
from neurowave.images.tiling import Tiling
from neurowave.models.catalog import WEIGHTS_DIRECTORY
from neurowave.models.restorer import Restorer
from tests.helpers.small_models import (
    create_small_chip_model,
    create_small_model,
    create_small_upscaler,
    load_photograph,
)

SHIPPED_MODELS = sorted(path.stem for path in WEIGHTS_DIRECTORY.iterdir())
SKIES = [  # the 8-bit colors of the top and bottom rows
    *(((value,) * 3,) * 2 for value in (0, 12, 128, 255)),
    ((200, 40, 30),) * 2,
    ((70, 120, 210), (190, 210, 240)),
    ((170, 175, 185), (195, 195, 198)),
    ((8, 10, 30), (40, 25, 30)),
]


def create_sky(top, bottom, height, width):
    colors = torch.tensor([top, bottom], dtype=torch.float32).view(2, 3, 1, 1)
    return colors[0].lerp(colors[1], torch.linspace(0, 1, height)[:, None]).round().expand(3, height, width) / 255


def measure_ripple(image):
    """Return the largest peak-to-peak range, in 8-bit units: along a row, or about a polynomial fit to the columns."""
    pixels = 255 * image.double().numpy()
    rows, profile = np.linspace(-1, 1, pixels.shape[1]), pixels.mean(2).T
    trend = np.vander(rows, 5) @ np.polyfit(rows, profile, 4)
    return max(np.ptp(pixels, axis=2).max(), np.ptp(profile - trend, axis=0).max())


def assert_skies_are_smooth(restore, size=(72, 100)):
    for top, bottom in SKIES:
        assert measure_ripple(restore(create_sky(top, bottom, *size)[None])[0]) <= 2, (top, bottom)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_MODELS)
@pytest.mark.large(keep=4)
def test_shipped_model_has_no_ripple_on_smooth_skies(name):
    assert_skies_are_smooth(neurowave.load(name), (24, 16) if name.startswith("wavemix") else (72, 100))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spwm-dehaze", "spwm-lowlight"])
@pytest.mark.large
def test_shipped_bundle_has_no_ripple_at_another_tile_size(name, tmp_path):
    bundle = neurowave.export(name, out=tmp_path / "bundle", tile=16)
    assert_skies_are_smooth(lambda images: bundle.run(images).output, (72, 24))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_model", "task", "tone"),
    [
        (create_small_model, "derain", "none"),
        (create_small_chip_model, "denoise", "none"),
        (create_small_upscaler, "upscale-x2", "none"),
        (create_small_model, "dehaze", "none"),
        (create_small_model, "lowlight", "illumination"),
    ],
)
def test_random_weights_have_ripple_only_when_unconstrained(create_model, task, tone):
    network = create_model().network
    sky = create_sky((20, 25, 35), (45, 45, 50), 72, 40)[None]
    assert measure_ripple(Restorer(network, TASKS[task], tone, "unconstrained")(sky)[0]) > 2
    assert measure_ripple(Restorer(network, TASKS[task], tone)(sky)[0]) <= 2


def test_detail_and_noise_get_the_whole_correction():
    network, task = create_small_model().network, TASKS["denoise"]
    noisy = 0.5 + 6 / 255 * torch.randn(1, 3, 30, 40, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(Restorer(network, task)(noisy), Restorer(network, task, "none", "unconstrained")(noisy))


def test_wide_saturated_streak_is_removed_completely():
    image = torch.full((3, 32, 48), 0.5)
    image[..., 16:30] = 1
    (output,) = restore_row_blocks(
        lambda tiles: tiles.clamp(max=0.5), image, Preprocessing(correction="gated"), Tiling(16, 4)
    )
    torch.testing.assert_close(output, torch.full_like(image, 0.5))


def test_per_tile_brightness_offsets_are_pooled_in_a_textured_image():
    image = 0.5 + 0.03 * torch.randn(3, 400, 400, generator=torch.Generator().manual_seed(0))

    def add_checkerboard(tiles):
        return tiles + 0.1 + 18 / 255 * (-1) ** torch.arange(len(tiles)).view(-1, 1, 1, 1)

    changes = {}
    for correction in ("unconstrained", "pooled"):
        (output,) = restore_row_blocks(add_checkerboard, image, Preprocessing(correction=correction), Tiling(64, 8))
        changes[correction] = 255 * box_blur(output - image, 6)
    assert np.ptp(changes["unconstrained"].numpy()) == pytest.approx(36, abs=0.1)
    assert np.ptp(changes["pooled"].numpy()) <= 2
    assert changes["pooled"].mean() == pytest.approx(25.5, abs=1)


@pytest.mark.slow
def test_bundle_stores_the_correction_and_counts_its_flops(tmp_path):
    network, image, flops = create_small_model().network, load_photograph()[None, :, :20, :30], []
    for correction in ("unconstrained", "gated", "pooled"):
        model = Restorer(network, TASKS["derain"], "none", correction)
        bundle = neurowave.export(model, "gpu", out=tmp_path / correction)
        assert neurowave.load(bundle.path).preprocessing == bundle.preprocessing == model.preprocessing
        flops.append(bundle.run(image).counts.host.flops)
    assert flops[0] + GATE_FLOPS * 20 * 30 < flops[1] < flops[2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spwm-lowlight", "spwm-dehaze"])
@pytest.mark.parametrize("photo", ["astronaut", "cat", "coffee"])
def test_clear_well_exposed_photograph_is_unchanged(name, photo):
    image = quantize_to_8bit(F.adaptive_avg_pool2d(read_image(PHOTOS / f"{photo}.webp"), 120)) / 255
    torch.testing.assert_close(neurowave.load(name)(image[None])[0], image, atol=0.5 / 255, rtol=0)


@pytest.mark.large
def test_dehaze_leaves_a_clear_sky_photograph_unchanged(real_data):
    image = read_image(real_data / "BSD100" / "3096.png")
    torch.testing.assert_close(neurowave.load("spwm-dehaze")(image[None])[0], image, atol=0.5 / 255, rtol=0)


def test_night_scene_with_lamps_is_brightened():
    image = 0.15 * F.adaptive_avg_pool2d(load_photograph(), 96)
    image[:, 24:72:6, 24:72:6] = 1
    assert Preprocessing("metered")(image).median() < 1.2 * image.median()
    assert neurowave.load("spwm-lowlight")(image[None]).median() > 2 * image.median()


def test_lit_region_of_a_night_scene_keeps_its_contrast():
    photograph = F.adaptive_avg_pool2d(load_photograph(), 96)
    image = 0.1 * photograph
    image[:, 24:72, 24:72] = 0.6 + 0.4 * photograph[:, 24:72, 24:72]
    output = Preprocessing("illumination")(image)
    assert output[:, :16].mean() > 2 * image[:, :16].mean()
    assert output[:, 32:64, 32:64].std() > 0.7 * image[:, 32:64, 32:64].std()


@pytest.mark.parametrize("tone", ["illumination", "airlight"])
@pytest.mark.parametrize("size", [(1, 1), (1, 40), (7, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_pooling_takes_any_size_and_dtype(tone, size, dtype):
    image = (0.4 + 0.1 * torch.rand(3, *size, generator=torch.Generator().manual_seed(0))).to(dtype)
    original = image.clone()
    (output,) = restore_row_blocks(lambda tiles: tiles, image, Preprocessing(tone, correction="pooled"), Tiling(16, 4))
    assert output.dtype == dtype and output.shape == image.shape and output.isfinite().all()
    assert image.equal(original)


@pytest.mark.parametrize(("noise_sigma", "quality"), [(0, 50), (3, 75), (4, 100)])
@pytest.mark.parametrize("height", [100, 200, 600])
def test_noise_and_jpeg_blocks_in_a_sky_are_not_evidence_of_haze(noise_sigma, quality, height, tmp_path):
    rows, columns = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, height * 4 // 3), indexing="ij")
    sky = np.stack([120 + 60 * rows + 10 * columns, 160 + 45 * rows + 5 * columns, 220 + 10 * rows], axis=-1)
    sky += np.random.default_rng(0).normal(0, noise_sigma, sky.shape)
    Image.fromarray(sky.round().astype(np.uint8)).save(tmp_path / "sky.jpg", quality=quality)
    assert estimate_haze(read_image(tmp_path / "sky.jpg")).strength == 0
