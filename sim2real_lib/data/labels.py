"""Reading labels as tensors of class indices."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sim2real_lib.data.classes import CLASSES, IGNORED
from sim2real_lib.data.label_decoder import LabelDecoder
from sim2real_lib.data.label_files import LabelFiles
from sim2real_lib.data.label_pixels import LabelImage, decode_label_images
from sim2real_lib.data.label_schemes import CITYSCAPES_IDS
from sim2real_lib.data.naming import Frame
from sim2real_lib.images import read_resized_images

__all__ = [
    "CITYSCAPES_IDS",
    "CLASSES",
    "IGNORED",
    "LabelledFrames",
    "read_labelled_frames",
    "read_labels",
]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledFrames:
    frames: Tensor  # uint8 (N, 3, H, W)
    labels: Tensor  # class indices, uint8 (N, H, W)
    files: list[Frame]
    label_files: LabelFiles


def read_labelled_frames(files: LabelFiles, size: tuple[int, int]) -> LabelledFrames:
    frames = files.list_frames()
    paths = [frame.path for frame in frames]
    labels = read_labels(files, paths, size)
    pixels = torch.from_numpy(read_resized_images(paths, size)).permute(0, 3, 1, 2)
    return LabelledFrames(pixels, labels, frames, files)


def read_labels(files: LabelFiles, frame_paths: list[Path], size: tuple[int, int]) -> Tensor:
    """Return the class indices of the frames at `frame_paths`, uint8 (N, H, W)."""
    labels = np.empty((len(frame_paths), *size), np.uint8)
    paths = [files.by_frame[frame_path] for frame_path in frame_paths]
    for label_set in files.label_sets:
        members = set(label_set)
        if indices := [index for index, path in enumerate(paths) if path in members]:
            # The scheme is chosen on the whole set, so that every split is read alike.
            decoder = LabelDecoder(label_set, files.classes, files.domain)
            decode_label_set(decoder, {index: paths[index] for index in indices}, labels)
    return torch.from_numpy(labels)


def decode_label_set(decoder: LabelDecoder, paths: dict[int, Path], labels: np.ndarray) -> None:
    """Decode `paths[index]` into `labels[index]`. Raise if no pixel is in a scored class."""
    items, is_present = list(paths.items()), np.zeros(IGNORED + 1, bool)

    def store_label(position: int, image: LabelImage) -> None:
        index, path = items[position]
        labels[index] = decoder.convert_image(path, image)
        is_present[labels[index]] = True

    decoder.choose_scheme()
    decode_label_images(list(paths.values()), (labels.shape[1], labels.shape[2]), store_label)
    names = [name for index, name in enumerate(decoder.values_by_class) if not is_present[index]]
    if not is_present[:IGNORED].any():
        raise decoder.build_error(f"have no pixel of any scored class ({', '.join(names)})")
    if names:
        logger.warning(
            f"{decoder.description} have no pixel of {', '.join(map(repr, names))} in the "
            f"{len(paths):,} file(s) that were read."
        )
