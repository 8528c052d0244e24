"""The implementation of `sim2real translate`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sim2real_lib.checkpoints import WEIGHTS_FILE
from sim2real_lib.devices import (
    describe_hardware,
    get_distributed_state,
    handle_out_of_memory,
    resolve_dtype,
)
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import hash_files
from sim2real_lib.fingerprint import compute_cache_key
from sim2real_lib.images import IMAGE_SUFFIXES
from sim2real_lib.inference.directory import translate_directory, translate_file
from sim2real_lib.inference.image_files import read_frame
from sim2real_lib.inference.model import load, translate_pixels
from sim2real_lib.inference.video import compute_video_key, translate_video
from sim2real_lib.models.graphed import translate_batch
from sim2real_lib.models.translator import Translator
from sim2real_lib.settings import Precision

logger = logging.getLogger(__name__)


def translate_path(
    model: Path,
    source: Path,
    target: Path,
    backbone: str | None = None,
    reverse: bool = False,
    prompt: str | None = None,
    precision: Precision = "fp32",
    overwrite: bool = False,
    frame_globs: Sequence[str] = (),
) -> Path:
    """Translate an image, a directory tree or a video; return the output path."""
    if not source.exists():
        raise Sim2RealError(f"The input {source} does not exist.")
    device = get_distributed_state().device
    translator = load(model, backbone, reverse, prompt).to(device)
    dtype = resolve_dtype(precision, device)
    logger.info("Translating on %s.", describe_hardware(device))
    model_key = compute_model_key(model, translator, backbone, reverse, prompt, str(dtype))
    advice = "Downsample the frames, or try --precision bf16 or --device cpu."
    with handle_out_of_memory(f"{device} ran out of memory on one frame of {source}. {advice}"):
        if source.is_dir():
            counts = translate_directory(
                translator, model_key, source, target, dtype, overwrite, frame_globs
            )
            summary = ", ".join(f"{count} {status}" for status, count in counts.items())
            logger.info("Frames: %s.", summary)
        elif source.suffix.lower() in IMAGE_SUFFIXES:
            return translate_file(translator, model_key, source, target, dtype, overwrite)
        else:
            translate_video(
                translator, compute_video_key(model_key), source, target, dtype, overwrite
            )
    return target


def compute_model_key(model: Path, translator: Translator, *options: object) -> str:
    """Hash what the output pixels depend on, so that resuming never mixes two models' outputs."""
    weights_hash = hash_files([model if model.is_file() else model / WEIGHTS_FILE])
    # The backbone's resolved path is omitted: it changes when the output directory is moved.
    config = {name: value for name, value in translator.get_config().items() if name != "backbone"}
    code = type(translator), read_frame, translate_pixels, translate_batch
    return compute_cache_key(weights_hash, config, translator.working_size, options, code)
