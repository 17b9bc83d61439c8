"""A recipe: every setting of a training run, apart from its data and the model in --from."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, field_validator, model_validator

from neurowave.errors import InputError
from neurowave.images.task_names import RAIN_TASKS, SCALES, TaskName, Tone
from neurowave.models.config import ModelConfig, SpwmConfig, WaveMixConfig, check_task
from neurowave.utils.config_errors import format_validation_error
from neurowave.utils.serialization import read_toml

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
VGG_STRIDE = 16

Strength = Annotated[float, Field(ge=0, le=10)]
Quality = Annotated[int, Field(ge=1, le=100)]


class _Table(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    @field_validator("*", mode="before")
    @classmethod
    def _reject_bool_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation in (int, float):
            raise ValueError(f"it takes a number, not {str(value).lower()}")
        return value


class DataSettings(_Table, frozen=True):
    patch: int = Field(default=64, ge=12, le=2048)  # size in input pixels
    batch: int = Field(default=8, ge=1, le=4096)
    remix: float = Field(default=0.0, ge=0, le=1)  # fraction of patches whose degradation is moved to another target
    remix_strength: tuple[Strength, Strength] = (1.0, 1.0)  # the range of that degradation's multiplier
    synthetic: float = Field(default=0.0, ge=0, le=1)  # fraction of patches with the task's synthetic degradation
    varied_rain: float = Field(default=0.0, ge=0, le=1)  # fraction of synthetic rain that is wide, blurred or dense
    distant_rain: float = Field(default=0.0, ge=0, le=1)  # fraction of patches with a veil and a streak texture
    clean: float = Field(default=0.0, ge=0, le=1)  # fraction of patches whose input is their target
    camera_noise: float = Field(default=0.0, ge=0, le=1)  # fraction of inputs with it; replaces a denoiser's noise
    jpeg: float = Field(default=0.0, ge=0, le=1)  # fraction of inputs that are compressed
    jpeg_quality: tuple[Quality, Quality] = (50, 95)
    augment: Literal["none", "flips", "turns"] = "flips"  # "turns" is rotations and flips
    held_out: int = Field(default=6, ge=1)  # training images used for validation, at most 20% of them
    bin_us: int | None = Field(default=None, ge=1)  # this and the next two are for arrays and events
    sample_steps: int | None = Field(default=None, ge=1)
    binary_events: bool = False


class OptimizerSettings(_Table, frozen=True):
    name: Literal["adam", "soap"] = "adam"
    rate: float = Field(default=1e-3, gt=0)
    final_rate: float = Field(default=1e-7, ge=0)
    decay: Literal["cosine", "linear", "none"] = "cosine"
    warmup: float = Field(default=0.0, ge=0, lt=1)  # fraction of the steps
    weight_decay: float = Field(default=0.0, ge=0)
    refresh_every: int = Field(default=20, ge=1)  # steps between updates of SOAP's eigenbases
    sgd_share: float = Field(default=0.0, ge=0, le=1)  # the final fraction of the steps, which use SGD


class EnergySettings(_Table, frozen=True):
    """Energies are for one validation image or one array sample, as in the report."""

    profile: str = "loihi2"  # a chip or an analytical energy model
    host: str = "orin-nano"
    scenario: Literal["single", "batched"] | None = None  # None: the fewest chips, and a host with no overheads
    weight: float = Field(default=0.0, ge=0)  # the loss that 1 mJ adds
    budget_mj: float | None = Field(default=None, gt=0)
    pixels: int | None = Field(default=None, ge=1)  # scales an image's energy to this pixel count

    @model_validator(mode="after")
    def _check_has_effect(self) -> Self:
        if not (self.weight or self.budget_mj):
            raise ValueError("give it a weight, a budget_mj or both")
        return self


class Recipe(_Table, frozen=True):
    format_version: Literal[1] = 1
    task: TaskName = "derain"
    steps: int = Field(default=10_000, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    loss: Literal["psnr", "detail", "ssim", "huber"] = "psnr"  # the pixel loss, whose weight is 1
    frequency: float = Field(default=0.0, ge=0)  # the weight of the loss on the error's Fourier spectrum
    teacher: str | None = None  # a trained model, whose output is the target of half the loss
    content: float = Field(default=0.0, ge=0)  # the weight of the VGG19 loss
    adversarial: float = Field(default=0.0, ge=0)  # the weight of the relativistic GAN's loss
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    cuda_graph: bool = True  # on CUDA, capture the step in a graph where that is possible
    quantise: bool = False  # train with the weights quantized as on the chip
    target: str | None = None  # with `quantise`, this and the next name the chip, as they do for `export`
    profile: str | None = None
    fold: bool = False  # train WaveMixSR in its folded form: faster, but with no dropout or batch statistics
    freeze_norms: bool = False  # batch norms use their stored statistics, and do not update them
    freeze_norms_share: float = Field(default=0.0, ge=0, le=1)  # the final fraction of the steps that do so
    average: float = Field(default=0.0, ge=0, lt=1)  # the decay of the weight average that is validated and saved
    checkpoint_every: int = Field(default=500, ge=1)  # steps; each checkpoint is validated
    tone: Tone = "none"
    model: ModelConfig = SpwmConfig()
    data: DataSettings = DataSettings()
    optimiser: OptimizerSettings = OptimizerSettings()
    energy: EnergySettings | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if "model" in self.model_fields_set or not self.quantise:
            check_task(self.model, self.task)
        if (self.target or self.profile) and not self.quantise:
            raise ValueError("target and profile are for a recipe with quantise = true, such as finetune")
        if not self.model.blocks:
            raise ValueError("model.blocks = 0 is bicubic interpolation, which has nothing to train. Give 1 or more")
        if self.content and self.data.patch * SCALES.get(self.task, 1) < VGG_STRIDE:
            raise ValueError(f"the content loss needs a data.patch of {VGG_STRIDE} or more")
        if self.fold and (not isinstance(self.model, WaveMixConfig) or self.model.dropout):
            raise ValueError("fold = true is for WaveMixSR with model.dropout = 0")
        if self.task in SCALES and (self.data.remix or self.data.synthetic or self.tone != "none"):
            raise ValueError("upscaling takes no tone, data.remix or data.synthetic")
        if self.task in SCALES and self.data.clean:
            raise ValueError("upscaling takes no data.clean, because its input and target differ in size")
        for key in ("varied_rain", "distant_rain"):
            if getattr(self.data, key) and self.task not in RAIN_TASKS:
                raise ValueError(f"data.{key} is for deraining, and the task is {self.task}")
        if self.data.patch % self.model.size_multiple:
            raise ValueError(f"data.patch, {self.data.patch}, must be a multiple of {self.model.size_multiple}")
        return self


def list_shipped_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Load a shipped recipe's name or a TOML file, and apply `overrides` such as "data.batch=4"."""
    path = RECIPE_DIRECTORY / f"{recipe}.toml" if recipe in list_shipped_recipes() else Path(recipe)
    if not path.is_file():
        raise InputError(
            f"There is no recipe {recipe}. Give a TOML file or one of: {', '.join(list_shipped_recipes())}."
        )
    settings = read_toml(path)
    if not settings:
        raise InputError(f"{path} is empty. Start from a shipped recipe: {', '.join(list_shipped_recipes())}.")
    for override in overrides:
        _apply_override(override, settings)
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        arguments = " --set ".join([str(recipe), *overrides])
        raise InputError(f"Recipe {arguments} is not valid. {format_validation_error(error, Recipe)}.") from None


def format_overrides(
    steps: int | None,
    bin_us: int | None,
    sample_steps: int | None,
    binary_events: bool,
    target: str | None,
    profile: str | Path | None,
) -> list[str]:
    """Return the overrides for those of the options that are set."""
    options = {"steps": steps, "data.bin_us": bin_us, "data.sample_steps": sample_steps}
    overrides = [f"{key}={value}" for key, value in options.items() if value is not None]
    names = {"target": target, "profile": profile}
    overrides += [
        f"{key}={json.dumps(str(name), ensure_ascii=False)}" for key, name in names.items() if name is not None
    ]
    return [*overrides, "data.binary_events=true"] if binary_events else overrides


def _apply_override(override: str, settings: dict[str, Any]) -> None:
    key, separator, text = override.partition("=")
    *tables, name = key.strip().split(".")
    for table in tables:
        settings = settings.setdefault(table, {})
        if not isinstance(settings, dict):
            raise InputError(f"--set {override}: {table} is a value, not a table.")
    if not separator:
        raise InputError(f"--set {override} has no value. Write it as key=value, such as data.batch=4.")
    try:
        settings[name] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # an unquoted string: the shell has removed its quotes
        settings[name] = text.strip()
