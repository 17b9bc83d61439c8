"""The shipped weights, and what the documentation says of them."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import neurowave
from neurowave.compiler.verify import verify
from neurowave.energy.pricing import price
from neurowave.graph.hardware import load_profile
from neurowave.images.files import read_image, to_bytes
from neurowave.images.folders import open_dataset
from neurowave.images.photos import SAMPLE_PHOTO
from neurowave.images.rain import add_distant_rain
from neurowave.layers.graded import GradedSpike
from neurowave.models.catalog import WEIGHTS_DIRECTORY
from neurowave.models.wavemix import upscale_bicubic
from neurowave.report.measurement import measure_images
from neurowave.runtime.bundle import tiles_to_samples


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return neurowave.export("spwm-derain", out=tmp_path_factory.mktemp("shipped") / "bundle")


@pytest.mark.slow
def test_demo_removes_rain_on_the_chip_and_writes_the_report(cli, tmp_path):
    row = cli.json("demo", "--out", tmp_path)["rows"][0]
    assert row["psnr"] > row["input_psnr"] + 6
    assert row["overflows"] == 0
    assert row["energy_mj"]["total"] < 1500  # on the fewest chips, the host's wait makes it over 8,000
    clean, rainy, restored = (
        read_image(path) for path in (SAMPLE_PHOTO, tmp_path / "rainy.png", tmp_path / "restored.png")
    )
    assert (restored - clean).square().mean() < (rainy - clean).square().mean() / 4
    assert '<th class="n">Energy per image</th>' in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_scores_34_db_on_rain200l_and_deploys_within_a_fifth_of_one(bundle, real_data):
    entry = measure_images("spwm-derain", bundle, open_dataset(real_data / "Rain200L" / "test", bundle.task)[::20])
    assert entry.samples == 10
    assert entry.quality.float_score.psnr >= 34
    assert abs(entry.quality.float_score.psnr - entry.quality.deployed_score.psnr) <= 0.2
    assert entry.counts.overflows == 0


@pytest.mark.slow
def test_harsh_images_stay_within_the_chips_integers(bundle, chip_bundle):
    generator = torch.Generator().manual_seed(1)
    coordinates = torch.arange(64)
    board = ((coordinates[:, None] // 4 + coordinates // 4) % 2).float().expand(3, 64, 64)
    images = torch.stack([board, torch.rand(3, 64, 64, generator=generator), torch.eye(64).expand(3, 64, 64)])
    assert [variant.run(images).counts.overflows for variant in (bundle, chip_bundle)] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gain"),
    [
        ("spwm-derain-heavy", 8),
        ("spwm-denoise", 8),
        ("spwm-lowlight", 3),
        ("spwm-dehaze", 1),
        ("wavemix-x2", 1.5),
        ("wavemix-x4", 1),
    ],
)
def test_each_shipped_model_restores_a_photograph_that_it_never_saw(name, gain):
    model = neurowave.load(name)
    degraded, clean = model.task.pair(read_image(SAMPLE_PHOTO)[:, 20:196, 130:306], np.random.default_rng(0))
    before, after = (
        model.task.protocol.score(x, clean).psnr
        for x in (upscale_bicubic(degraded, model.task.scale), model(degraded[None])[0])
    )
    assert after > before + gain


@pytest.mark.slow
def test_the_photo_upscaler_does_not_sharpen_jpeg_blocks(tmp_path):
    model = neurowave.load("wavemix-x2-photo")
    small, clean = model.task.pair(read_image(SAMPLE_PHOTO)[:, 20:148, 130:258], np.random.default_rng(0))
    Image.fromarray(to_bytes(small)).save(tmp_path / "small.jpg", quality=50)
    compressed = read_image(tmp_path / "small.jpg")
    before, after = (
        model.task.protocol.score(x, clean).psnr for x in (upscale_bicubic(compressed, 2), model(compressed[None])[0])
    )
    assert after > before + 0.5


@pytest.mark.slow
def test_the_photo_derainer_removes_the_texture_of_distant_rain():
    torch.manual_seed(0)
    clean = read_image(SAMPLE_PHOTO)[:, 20:84, 130:194].expand(8, -1, -1, -1)
    rainy, target = add_distant_rain(clean, clean)
    input_error = (rainy - target).square().mean()
    assert (neurowave.load("spwm-derain-photo")(rainy) - target).square().mean() < 0.65 * input_error


def test_the_denoiser_gains_3_db_on_a_cameras_noise(real_data):
    """The three validation pairs of Nam et al. (2016), whose targets are means of many exposures."""
    model, directory = neurowave.load("spwm-denoise"), Path(os.environ["NEUROWAVE_TEST_DATA"], "photos", "camera-noise")
    gains = []
    for pair in open_dataset(directory, model.task):
        before, after = (
            model.task.protocol.score(x, pair.target).psnr for x in (pair.degraded, model(pair.degraded[None])[0])
        )
        gains.append(after - before)
    assert len(gains) == 3 and np.mean(gains) > 3.5


def test_all_the_weights_together_are_under_12_mb():
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) < 12e6


@pytest.fixture(scope="module")
def chip_bundle(tmp_path_factory):
    return neurowave.export("spwm-chip-derain", out=tmp_path_factory.mktemp("shipped") / "bundle")


@pytest.mark.large
def test_the_chip_variant_matches_spwm_for_a_fraction_of_its_energy(bundle, chip_bundle, real_data):
    images = open_dataset(real_data / "Rain200L" / "test", bundle.task)[::20]
    spwm, variant = (measure_images("", model, images) for model in (bundle, chip_bundle))
    assert variant.quality.deployed_score.psnr > spwm.quality.deployed_score.psnr - 0.2
    assert abs(variant.quality.float_score.psnr - variant.quality.deployed_score.psnr) <= 0.1
    chip, host = load_profile("loihi2"), load_profile("orin-nano")
    before, after = (price(entry.counts, chip, entry.summary, host).energy.total for entry in (spwm, variant))
    assert after < before / 8
    assert variant.counts.host.macs <= min(variant.counts.dense.macs / 10, spwm.counts.host.macs)
    assert [layer.device for layer in variant.summary.segments] == ["host", "chip", "host"]
    assert variant.counts.overflows == 0


@pytest.mark.slow
def test_the_chip_variants_core_does_the_work():
    model = neurowave.load("spwm-chip-derain")
    degraded, clean = model.task.pair(read_image(SAMPLE_PHOTO), np.random.default_rng(0))

    def compute_gain():
        return model.task.protocol.score(model(degraded[None])[0], clean).psnr - before

    before = model.task.protocol.score(degraded, clean).psnr
    full_gain = compute_gain()
    for neurons in (module for module in model.modules() if isinstance(module, GradedSpike)):
        neurons.threshold = float("inf")
    assert full_gain > 6
    assert compute_gain() < full_gain / 4


@pytest.mark.lava
@pytest.mark.large
def test_the_chip_variant_is_the_same_in_real_lava(tmp_path):
    small = neurowave.export("spwm-chip-derain", out=tmp_path / "bundle", tile=16)
    rainy, _ = small.task.pair(read_image(SAMPLE_PHOTO)[:, 100:116, 200:224], np.random.default_rng(0))
    verification = verify(small, [tiles_to_samples(torch.stack(small.tiling.extract_tiles(rainy)))], "lava", 0.1)
    assert {(layer.differing, layer.overflows) for layer in verification.layers} == {(0, 0)}
