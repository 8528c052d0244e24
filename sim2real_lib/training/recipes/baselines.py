"""The two methods that take no training step."""

from sim2real_lib.data.frames import Frames
from sim2real_lib.models.color import ColorCurves
from sim2real_lib.models.translator import Identity
from sim2real_lib.settings import Settings
from sim2real_lib.training.recipe import Recipe


def build_identity_recipe(settings: Settings, train: Frames) -> Recipe:
    return Recipe("identity", Identity())


def build_color_recipe(settings: Settings, train: Frames) -> Recipe:
    translator, domains = ColorCurves(), (train.synthetic, train.real)
    # 2,000 frames determine a histogram well enough, so a larger set is subsampled.
    translator.match(*(frames[:: 1 + len(frames) // 2000] for frames in domains))
    return Recipe("color", translator)
