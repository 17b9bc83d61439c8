"""Host-side preprocessing of a whole image, before it is split into tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from neurowave.images.airlight import estimate_haze
from neurowave.images.auto_exposure import estimate_exposure_curve, estimate_illumination
from neurowave.images.filters import THUMBNAIL_SIZE
from neurowave.images.task_names import Correction, Tone

# Fitted to the training pairs of LOL (Wei et al. 2018) and Dense-Haze (Ancuti et al. 2019).
WELL_LIT_MEAN, DIM_MEAN, DIM_POWER = 0.43, 0.1, 0.6
CLEAR_MEAN, CLEAR_STD, HAZY_STD, MAX_COLOR_CAST = 0.39, 0.12, 0.08, 0.06
MAX_GAIN = 12.0  # limits the amplification of noise in a black or uniform image

# "metered" takes 1 for its thumbnail, 2 to clamp, 2 for the power and gain, 7 for the roll-off and 4 for the color.
# "illumination" takes 6 more to interpolate its map and blend.
# "airlight" takes 1 for its thumbnail, 6 for the matrix, 9 to interpolate and add the offset, and 2 to clamp.
FLOPS_PER_VALUE: dict[Tone, int] = {
    "none": 0,
    "exposure": 6,
    "metered": 16,
    "contrast": 6,
    "illumination": 22,
    "airlight": 18,
}
BLURRED_PLANE_COUNTS: dict[Tone, int] = {"illumination": 1, "airlight": 8}  # of the thumbnail
BLUR_FLOPS = 4 * THUMBNAIL_SIZE**3  # two matrix products


@dataclass(frozen=True)
class Preprocessing:
    """Tone mapping of the whole image, whose exposure and haze cannot be estimated from a single tile.

    `tone` selects the method:
    "exposure" applies a gamma to a dim image, and then scales its mean to that of a well-lit image.
    "metered" measures the highlights, so a dark scene stays darker than a bright one, and a well-lit one is unchanged.
    "contrast" removes a color cast up to the size that haze can cause, centers the values, and scales their deviation.
    "illumination" is "metered", but also brightens a scene that is dark apart from its lamps, except near them.
    "airlight" subtracts a smooth map of the haze and restores the contrast. A clear image is unchanged.

    `correction` selects the constraint on the network's change to the preprocessed image. "gated" discards the change
    in smooth regions. "pooled" also replaces its low frequencies by one color map for the whole image.
    """

    tone: Tone = "none"
    noise: bool = False  # adds a fourth channel, of standard normal noise
    correction: Correction = "unconstrained"

    def count_flops(self, height: int, width: int) -> int:
        return 3 * FLOPS_PER_VALUE[self.tone] * height * width + BLUR_FLOPS * BLURRED_PLANE_COUNTS.get(self.tone, 0)

    def estimate_tone(self, full_image: Tensor) -> tuple[Callable[[Tensor], Tensor], float]:
        """Return the tone map for `full_image`, and the strength of the restoration that it needs, from 0 to 1."""
        match self.tone:
            case "none":
                return (lambda image: image), 1
            case "metered":
                return estimate_exposure_curve(full_image), 1
            case "illumination":
                correction = estimate_illumination(full_image)
                return correction, correction.strength
            case "airlight":
                removal = estimate_haze(full_image)
                return removal, removal.strength
        normalize = partial(
            _normalize_exposure if self.tone == "exposure" else _stretch_contrast, full_image=full_image
        )
        return (lambda image: normalize(image).clamp_(-0.5, 1.5)), 1

    def __call__(self, image: Tensor) -> Tensor:
        """Preprocess the whole `image`. Its noise channel depends only on its size."""
        apply_tone, _ = self.estimate_tone(image)
        image = apply_tone(image)
        if self.noise:
            noise = np.random.default_rng(0).standard_normal((1, *image.shape[1:]), dtype=np.float32)
            image = torch.cat([image, torch.from_numpy(noise).to(image)])
        return image


def _normalize_exposure(image: Tensor, full_image: Tensor) -> Tensor:
    power = float(np.interp(float(full_image.mean()), [DIM_MEAN, WELL_LIT_MEAN], [DIM_POWER, 1]))
    gain = WELL_LIT_MEAN / full_image.clamp(min=0).pow(power).mean()
    return image.clamp(min=0).pow(power) * gain.clamp(1, MAX_GAIN)


def _stretch_contrast(image: Tensor, full_image: Tensor) -> Tensor:
    mean_color = full_image.mean((1, 2), keepdim=True)
    std = (full_image - mean_color).square().mean().sqrt()
    max_cast = MAX_COLOR_CAST * float(np.interp(float(std), [HAZY_STD, 2 * CLEAR_STD], [1, 0]))
    center = mean_color.mean() + (mean_color - mean_color.mean()).clamp(-max_cast, max_cast)
    return (image - center) * (CLEAR_STD / std).clamp(1, MAX_GAIN) + CLEAR_MEAN
