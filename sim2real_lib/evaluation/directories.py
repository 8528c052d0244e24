"""Scoring one directory of images against another."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sim2real_lib.data.naming import Frame, sort_frames
from sim2real_lib.data.pairing import find_frames, pair_frames
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import ImageDecodeError, decode_images, read_image, resize_image
from sim2real_lib.metrics.kid import get_subset_size
from sim2real_lib.metrics.scores import Scorer
from sim2real_lib.settings import InceptionWeights

# The names in the results directories of pix2pix, CycleGAN and pix2pixHD, where A is the input.
ROLE_PATTERN = re.compile(
    r"(?P<stem>.+?)_(?P<role>(real|fake|rec|idt)(_[AB])?|(synthesized|real)_image|input_label)"
)
GENERATED_ROLES, REAL_ROLES = "fake_B|fake|synthesized_image", "real_B|real_image"


@dataclass(frozen=True)
class ImageFiles:
    """A FrameSource whose threads decode the next batches while the current one is scored."""

    paths: list[Path]
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.paths), 3, *self.size

    def split(self, batch_size: int, /) -> Iterator[Tensor]:
        def read_frame(path: Path) -> np.ndarray:
            return resize_image(read_image(path), self.size)

        thread_count = min(16, os.cpu_count() or 1)
        with ThreadPoolExecutor(thread_count) as pool:
            frames = pool.map(read_frame, self.paths, buffersize=2 * batch_size + thread_count)
            for batch in batched(frames, batch_size, strict=False):
                yield torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2)


def select_role(frames: list[Frame], roles: str) -> list[Frame]:
    """Where inputs, outputs and targets lie together, keep the frames that have one of `roles`."""
    matches = [(frame, ROLE_PATTERN.fullmatch(frame.path.stem)) for frame in frames]
    if len({match["role"] for _, match in matches if match}) < 2:
        return frames
    selected = [
        Frame.from_name(frame.path, f"{frame.subdirectory}/{match['stem']}.png".lstrip("/"))
        for frame, match in matches
        if match and re.fullmatch(roles, match["role"])
    ]
    if not selected:
        raise Sim2RealError(f"{frames[0].path.parent} holds results, but none named *_({roles}).")
    return sort_frames(selected)


def score_directories(
    generated: Path,
    real: Path,
    size: tuple[int, int],
    inception: InceptionWeights,
    device: torch.device,
    paired: bool = True,
) -> dict[str, Any]:
    """Pair the frames by name, resize both sets to `size`, and compute the metrics."""
    generated_frames = select_role(find_frames(generated), GENERATED_ROLES)
    real_frames = select_role(find_frames(real), REAL_ROLES)
    unmatched_paths: list[Path] = []
    if paired:
        generated_frames, real_frames, unmatched_paths = pair_frames(
            generated_frames, real_frames, " For unrelated directories, add --unpaired."
        )
    generated_files = ImageFiles([frame.path for frame in generated_frames], size)
    real_files = ImageFiles([frame.path for frame in real_frames], size)
    try:
        (scores,) = Scorer(real_files, inception, device, paired)({"": generated_files}).values()
    except ImageDecodeError:  # raise one error that lists every corrupt file, not just the first
        decode_images(generated_files.paths + real_files.paths, lambda index, image: None)
        raise
    frame_counts = [len(generated_frames), len(real_frames)]
    return {
        "pairs": len(generated_frames) if paired else 0,
        **scores,
        "frames": frame_counts,
        "kid_subset": get_subset_size(min(frame_counts)),
        "inception": inception,
        "size": list(size),
        "unmatched": [str(path) for path in unmatched_paths],
    }
