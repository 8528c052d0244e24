"""The real-time translator."""

from functools import partial

from PIL import Image

from sim2real_lib.data.frames import Frames
from sim2real_lib.data.loaders import PairedLoader, UnpairedLoader
from sim2real_lib.images import to_float
from sim2real_lib.losses.realtime import RealtimeObjective
from sim2real_lib.models.discriminators import FeatureDiscriminator
from sim2real_lib.models.realtime import Realtime
from sim2real_lib.settings import Settings
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.recipes.baselines import build_color_recipe
from sim2real_lib.training.recipes.paired import build_adam

LOSS_WEIGHTS = {"adversarial", "nearest", "anchor"}


def build_realtime_recipe(settings: Settings, train: Frames) -> Recipe:
    realtime = settings.realtime
    translator = Realtime(realtime.width, realtime.bound)
    translator.curves.load_state_dict(build_color_recipe(settings, train).translator.state_dict())
    real_examples = to_float(train.real[train.select_example_indices(8)])
    discriminator = FeatureDiscriminator(real_examples, realtime.critic_size)
    weights = realtime.model_dump(include=LOSS_WEIGHTS)
    optimizers = {
        "translator": build_adam(translator, realtime.learning_rate, beta2=0.99),
        "discriminator": build_adam(discriminator.heads, realtime.critic_learning_rate, beta2=0.99),
    }
    loader = PairedLoader if train.paired and realtime.use_pairs else UnpairedLoader
    return Recipe(
        "realtime",
        translator,
        RealtimeObjective(translator, discriminator, **weights),
        optimizers,
        realtime,
        # D downsamples a larger crop, which would hide fine artifacts. So some are not resized.
        loader=partial(loader, center_crop=realtime.critic_size),
        max_grad_norm=1,
        frame_size=get_native_size(train, realtime.largest),
    )


def get_native_size(frames: Frames, max_size: tuple[int, int]) -> tuple[int, int]:
    """Sensor noise is lost at the profile's size, so we train at the files', up to `max_size`."""
    image = Image.new("1", frames.native_size[::-1])
    image.thumbnail(max_size[::-1])
    return max(image.height, 32), max(image.width, 32)
