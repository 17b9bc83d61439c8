"""Auto exposure: measures the brightness of a whole image, and computes a tone curve that corrects it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from neurowave.images.filters import create_thumbnail, gaussian_blur, upsample

ZONE_SIZE = 6  # in thumbnail pixels
# Most of LOL's targets are brighter than the first value, and few of its inputs are darker than the second.
WELL_LIT_BRIGHTNESS, MIN_BRIGHTNESS = 0.5, 0.02
BLANK_STD, VISIBLE_STD = 0.3 / 255, 1 / 255  # the curve fades in over this range of the zone means' deviation
MEDIAN_FACTOR, MAX_MEDIAN_DARKNESS = 2.0, 1.0  # above this darkness, the highlights predict LOL's targets better
ILLUMINATION_SIGMA = 2  # in thumbnail pixels
MAX_UNLIT_ILLUMINATION = 0.15  # above it, a region is brightened less

# Per unit of darkness. Fitted for PSNR to 109 training pairs of LOL (Wei et al. 2018).
POWER_RATE, BRIGHTNESS_RATE, SATURATION_RATE = -0.29, 0.17, -0.26


@dataclass(frozen=True)
class ToneCurve:
    """v = gain * x ** power, then a highlight roll-off that maps 1 to 1, then chroma is scaled by `saturation`.

    With all three fields at 1, it is the identity.
    """

    gain: float
    power: float
    saturation: float

    def __call__(self, image: Tensor) -> Tensor:
        brightened = image.clamp(0, 1).pow(self.power) * self.gain
        brightened = brightened * (brightened.square().square() * (1 - self.gain**-4) + 1).rsqrt().sqrt()
        return torch.lerp(brightened.mean(0, keepdim=True), brightened, self.saturation)


@dataclass(frozen=True)
class IlluminationCorrection:
    """Applies `curve`, and blends the result with the input by `input_weight`, a smooth map as a thumbnail."""

    curve: ToneCurve
    input_weight: Tensor
    strength: float  # 0 for a well-lit image, which is left unchanged, to 1

    def __call__(self, image: Tensor) -> Tensor:
        return self.curve(image).lerp(image, upsample(self.input_weight, image).to(image))


def estimate_exposure_curve(image: Tensor) -> ToneCurve:
    return _create_curve(_estimate_darkness(create_thumbnail(image), use_median=False))


def estimate_illumination(image: Tensor) -> IlluminationCorrection:
    """Estimate the correction for `image`. In a night scene with lamps, the lit regions are brightened less.

    An image whose highlights are as dark as its median suggests is underexposed evenly, and gets the curve alone.
    """
    thumbnail = create_thumbnail(image)
    darkness, highlight_darkness = (_estimate_darkness(thumbnail, use_median) for use_median in (True, False))
    illumination = gaussian_blur(thumbnail.amax(0, keepdim=True), ILLUMINATION_SIGMA)
    lit_fraction = ((illumination - MAX_UNLIT_ILLUMINATION) / (1 - MAX_UNLIT_ILLUMINATION)).clamp(0, 1)
    unevenness = 1 - (highlight_darkness / darkness) ** 2 if darkness else 0
    return IlluminationCorrection(_create_curve(darkness), unevenness * lit_fraction, min(darkness, 1))


def _create_curve(darkness: float) -> ToneCurve:
    """Return the curve for `darkness`. Underexposure compresses shadows and oversaturates, so it reverses both."""
    power = math.exp(POWER_RATE * darkness)
    brightness, target_brightness = (
        WELL_LIT_BRIGHTNESS * math.exp(-darkness),
        WELL_LIT_BRIGHTNESS * math.exp(BRIGHTNESS_RATE * darkness),
    )
    return ToneCurve(target_brightness / brightness**power, power, math.exp(SATURATION_RATE * darkness))


def _estimate_darkness(thumbnail: Tensor, use_median: bool) -> float:
    """Return ln(WELL_LIT_BRIGHTNESS / brightness), where brightness is the center-weighted mean of the zone maxima.

    The maxima depend less on the scene's reflectance than the means do. With `use_median`, a low median reduces the
    brightness, so that a night scene with lamps is not classified as well lit.
    """
    highlights = F.max_pool2d(thumbnail, ZONE_SIZE).amax(0)
    window = torch.sin(torch.pi * (torch.arange(len(highlights)) + 0.5) / len(highlights)).to(highlights)
    brightness = float(window @ highlights @ window / window.sum().square())
    if use_median:
        median = float(thumbnail.amax(0).median())
        brightness = min(brightness, max(MEDIAN_FACTOR * median, WELL_LIT_BRIGHTNESS * math.exp(-MAX_MEDIAN_DARKNESS)))
    zone_std = float(F.avg_pool2d(thumbnail, ZONE_SIZE).mean(0).std())
    return math.log(WELL_LIT_BRIGHTNESS / min(max(brightness, MIN_BRIGHTNESS), WELL_LIT_BRIGHTNESS)) * float(
        np.interp(zone_std, [BLANK_STD, VISIBLE_STD], [0, 1])
    )
