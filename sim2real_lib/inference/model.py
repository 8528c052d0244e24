"""Loading a model, and translating one frame with it."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from sim2real_lib.checkpoints import (
    WEIGHTS_FILE,
    load_translator,
    read_history,
    read_run_record,
    select_checkpoint,
)
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import convert_to_rgb, read_image
from sim2real_lib.methods import METHODS
from sim2real_lib.models.translator import Translator, translate_frames
from sim2real_lib.settings import load_profile

logger = logging.getLogger(__name__)


def load(
    model: str | Path,
    backbone: str | Path | None = None,
    reverse: bool = False,
    prompt: str | None = None,
) -> Translator:
    """Load a run directory's selected checkpoint, or a .pkl of img2img-turbo, on the CPU.

    The other arguments are for Turbo: the current location of its `backbone`, `reverse` to
    translate from real to synthetic, and the `prompt` that a .pkl was trained with.
    """
    model = Path(model)
    if backbone is not None and Path(backbone).is_dir():
        backbone = Path(backbone)
    translator: Any
    if model.is_file():
        # Imported here, because only stage 4 needs the diffusion libraries.
        from sim2real_lib.models.img2img_turbo import load_pkl
        from sim2real_lib.models.turbo import PROMPTS

        backbone = backbone or load_profile("paper").turbo.backbone
        prompts = PROMPTS if prompt is None else (prompt, prompt)
        translator = load_pkl(model, backbone, prompts).optimize_for_inference()
    else:
        if not model.exists():
            raise Sim2RealError(
                f"The model {model} does not exist. Give a run directory or a .pkl."
            )
        if prompt is not None:
            raise Sim2RealError(f"{model} stores its own settings. A prompt is only for a .pkl.")
        if (backbone or reverse) and "backbone" not in read_run_record(model).translator.arguments:
            raise Sim2RealError(
                f"Only Turbo accepts the options backbone and reverse; {model} is not a Turbo run."
            )
        warn_if_unfinished(model)
        translator = (
            load_translator(model, backbone=backbone) if backbone else load_translator(model)
        )
    if reverse:
        translator.swap_domains()
    return translator


def warn_if_unfinished(directory: Path) -> None:
    """Log which step an unfinished run's weights are from. Raise if it has no weights yet."""
    record = read_run_record(directory)
    if record.finished:
        return
    advice = "Run its training command again to finish it."
    if not (directory / WEIGHTS_FILE).exists():
        raise Sim2RealError(f"{directory} is unfinished, and has no checkpoint yet. {advice}")
    try:
        history = read_history(directory, record)
    except Sim2RealError as error:  # such as after a kill between the first weights and the history
        logger.warning(f"Warning: {directory} is unfinished, at an unknown step: {error} {advice}")
        return
    # Earlier releases recorded `steps` only at the end. Checkpoints are evenly spaced.
    section = METHODS[record.method].section if record.method in METHODS else record.method
    schedule = record.settings.get(section or "", {})
    step_count = record.steps or schedule.get("steps")
    estimate = history[0].step * schedule.get("checkpoints", 1)
    total = f"{step_count:,}" if step_count else f"about {estimate:,}"
    step = select_checkpoint(history, record.select_by).step
    logger.warning(
        f"Warning: {directory} is unfinished. It holds the weights of step {step:,} of {total}, "
        f"and its last checkpoint was at step {history[-1].step:,}. {advice}"
    )


def translate_image(translator: Translator, image: str | Path | Image.Image) -> Image.Image:
    """Translate an image file or a Pillow image. The output has the input's size."""
    rgb_image = convert_to_rgb(image) if isinstance(image, Image.Image) else read_image(Path(image))
    return Image.fromarray(translate_pixels(translator, np.array(rgb_image)))


def translate_pixels(
    translator: Translator, pixels: np.ndarray, dtype: torch.dtype = torch.float32
) -> np.ndarray:
    """Map uint8 (H, W, 3) to uint8 (H, W, 3), on the translator's device."""
    validate_frame_size(translator, *pixels.shape[:2])
    batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    return translate_frames(translator, batch, translator.device, dtype)[0].permute(1, 2, 0).numpy()


def validate_frame_size(translator: Translator, height: int, width: int) -> None:
    is_unbounded = translator.is_pointwise or translator.working_size
    if not is_unbounded and height * width > translator.max_pixel_count:
        raise Sim2RealError(
            f"This model runs at the frame's native resolution, up to "
            f"{translator.max_pixel_count:,} pixels, and a frame has {width}x{height}. "
            "Downsample the input first."
        )
