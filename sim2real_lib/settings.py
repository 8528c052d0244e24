"""A profile is a small TOML file, read into these typed settings."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import read_toml, validate_schema

PROFILE_DIRECTORY = Path(__file__).parent / "profiles"
MINIATURE = "miniature"

MAX_SEED = 2**32 - 1
MAX_BATCH_PIXELS = 2**29  # 256 frames of 1024x2048
MAX_STREETS_FRAMES, MAX_STREETS_PIXELS = 10**6, 10**11

# The upper limits are far above practical values, and refuse a typo before it exhausts the machine.
Count = Annotated[int, Field(gt=0, strict=True)]
StepCount = Annotated[Count, Field(le=10**8)]
SceneCount = Annotated[Count, Field(le=10**5)]
BaseWidth = Annotated[Count, Field(le=256)]  # at which the U-Net has 500 million weights
Rank = Annotated[Count, Field(le=2048)]
Width = Annotated[Count, Field(le=2048, multiple_of=4)]  # the miniature's GroupNorm has four groups
Seed = Annotated[int, Field(ge=0, le=MAX_SEED, strict=True)]
Weight = Annotated[float, Field(ge=0, le=10**6, strict=True)]
LearningRate = Annotated[float, Field(ge=0, le=10, strict=True)]
Misalignment = Annotated[float, Field(ge=0, le=100, strict=True)]
# The discriminators downsample by 32.
Length = Annotated[int, Field(ge=32, le=4096, strict=True)]
Size = tuple[Length, Length]  # height, width
InceptionWeights = Literal["torchvision", "fid"]
Precision = Literal["auto", "fp32", "bf16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Schedule(Section):
    """How long a method trains, and on what batches."""

    steps: StepCount | None = None
    epochs: Annotated[Count, Field(le=10**6)] | None = None
    checkpoints: Annotated[Count, Field(le=10**4)]  # evenly spaced validations and saves
    batch: Annotated[Count, Field(le=4096)]
    crop: Size | Literal["none"]
    learning_rate: LearningRate
    decay: bool  # whether the learning rates decay linearly to zero over the second half

    @model_validator(mode="after")
    def validate_duration(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        return self

    def count_steps(self, frame_count: int) -> int:
        """Return the number of steps on a training split of `frame_count` frames."""
        return self.steps or (self.epochs or 0) * math.ceil(frame_count / self.batch)


class PairedSettings(Schedule):
    """Stages 1 to 3, which share one schedule so that they differ in one component."""

    unet_width: BaseWidth
    transformer_width: BaseWidth
    patchgan_width: BaseWidth
    synthetic_gain: Weight
    critic_learning_rate: LearningRate
    l1_weight: Weight


class TurboSettings(Schedule):
    backbone: str  # "miniature", a name on the Hugging Face hub, or a directory
    unet_rank: Rank
    vae_rank: Rank
    skip_learning_rate: LearningRate
    critic_learning_rate: LearningRate
    critic_size: Size
    cycle_l1: Weight
    cycle_lpips: Weight
    identity_l1: Weight
    identity_lpips: Weight
    adversarial: Weight


class MiniatureSettings(Schedule):
    vae_widths: tuple[Width, Width, Width, Width]
    unet_widths: tuple[Width, Width]


class RealtimeSettings(Schedule):
    largest: Size  # training frames keep their native size, up to this
    width: BaseWidth
    bound: Weight
    use_pairs: bool
    critic_size: Size
    critic_learning_rate: LearningRate
    adversarial: Weight
    nearest: Weight
    anchor: Weight


class StreetsSettings(Section):
    train_scenes: SceneCount
    val_scenes: SceneCount
    test_scenes: SceneCount
    frames: Annotated[Count, Field(le=10**4)]  # in each scene
    misalignment: Misalignment


class StudiesSettings(Section):
    segmenter_steps: StepCount
    # besides zero
    misalignments: Annotated[tuple[Misalignment, ...], Field(min_length=1, max_length=100)]


class Settings(Section):
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=1000)]
    size: Size
    inception: InceptionWeights
    precision: Precision  # of training
    streets: StreetsSettings
    paired: PairedSettings
    turbo: TurboSettings
    miniature: MiniatureSettings
    realtime: RealtimeSettings
    studies: StudiesSettings

    @model_validator(mode="after")
    def validate_products(self) -> Self:
        streets, pixel_count = self.streets, math.prod(self.size)
        scene_count = streets.train_scenes + streets.val_scenes + streets.test_scenes
        frame_count = scene_count * streets.frames
        products = {
            "streets: scenes x frames": (frame_count, MAX_STREETS_FRAMES),
            "streets: scenes x frames x pixels": (frame_count * pixel_count, MAX_STREETS_PIXELS),
        }
        for name, section in self:
            if isinstance(section, Schedule):
                size = getattr(section, "largest", self.size)
                crop = size if section.crop == "none" else map(min, size, section.crop, strict=True)
                batch_pixels = section.batch * math.prod(crop)
                products[f"{name}: batch x pixels"] = batch_pixels, MAX_BATCH_PIXELS
        for name, (value, limit) in products.items():
            if value > limit:
                raise ValueError(f"{name} is {value:,}, and the limit is {limit:,}")
        return self


def load_profile(profile: str | Path) -> Settings:
    """Read a built-in profile by name, or a user's .toml file."""
    is_user_file = Path(profile).suffix.lower() == ".toml"
    path = Path(profile) if is_user_file else find_builtin_profile(str(profile))
    if not path.is_file():
        raise Sim2RealError(f"The profile {path} does not exist.")
    try:
        return validate_schema(Settings, merge_parent_profile(path), path)
    except Sim2RealError as error:
        if isinstance(cause := error.__cause__, ValidationError):
            is_incomplete = any(detail["type"] == "missing" for detail in cause.errors())
            if is_incomplete and "extends" not in read_toml(path):
                raise Sim2RealError(
                    f"{path} lacks some settings, and has no top-level `extends` to inherit them. "
                    'Make its first line `extends = "quick"`, or name another built-in profile.'
                ) from error
        raise


def find_builtin_profile(name: str) -> Path:
    paths = {path.stem: path for path in sorted(PROFILE_DIRECTORY.glob("*.toml"))}
    if name not in paths:
        raise Sim2RealError(
            f"Unknown profile {name!r}. The built-in ones are {', '.join(paths)}; "
            "a custom profile is a .toml file that extends one of them."
        )
    return paths[name]


def merge_parent_profile(path: Path) -> dict[str, Any]:
    """Read `path`, and fill in the values of the profile that its `extends` key names."""
    overrides, values = read_toml(path), {}
    if "extends" in overrides:
        values = merge_parent_profile(find_builtin_profile(str(overrides.pop("extends"))))
    for name, value in overrides.items():
        inherited = values.get(name)
        if isinstance(value, dict) and isinstance(inherited, dict):
            if {"steps", "epochs"} & set(value):  # either one replaces both
                inherited |= {"steps": None, "epochs": None}
            value = inherited | value
        values[name] = value
    return values


def validate_seed(seed: int) -> int:
    if not 0 <= seed <= MAX_SEED:
        raise Sim2RealError(f"A seed must be between 0 and {MAX_SEED}, not {seed}.")
    return seed
