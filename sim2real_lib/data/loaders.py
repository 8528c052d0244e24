"""Training batches. A batch depends only on the seed and the step, so resuming needs no state."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2.functional import center_crop

from sim2real_lib.data.frames import Frames
from sim2real_lib.images import to_float

CENTER_CROP_PROBABILITY = 0.3


class Batch(NamedTuple):
    """Synthetic x and real y, each (B, 3, H, W) in [0, 1]."""

    x: Tensor
    y: Tensor


@dataclass
class PairedLoader:
    """`loader[step]` is a batch of pairs, randomly cropped to at most `crop` and flipped.

    With `center_crop`, some batches are cropped further, to at most that size.
    """

    frames: Frames
    batch_size: int
    crop: tuple[int, int] | None = None
    seed: int = 0
    center_crop: tuple[int, int] | None = None
    device: torch.device | str = "cpu"

    def __getitem__(self, step: int) -> Batch:
        # One random stream for both domains: the same frames, crops and flips.
        x = self.sample_images(self.frames.synthetic, step, stream=0)
        y = self.sample_images(self.frames.real, step, stream=0)
        return Batch(x, y)

    def sample_images(self, pixels: Tensor, step: int, stream: int) -> Tensor:
        epoch, position = divmod(step, math.ceil(len(pixels) / self.batch_size))
        indices = self.shuffle_indices(len(pixels), stream, epoch)
        rng = np.random.default_rng([self.seed, stream, epoch, position + 1])
        height, width = map(min, self.crop or pixels.shape[2:], pixels.shape[2:], strict=True)
        images = []
        for index in indices[position * self.batch_size :][: self.batch_size].tolist():
            top = rng.integers(pixels.shape[2] - height + 1)
            left = rng.integers(pixels.shape[3] - width + 1)
            image = pixels[index, :, top : top + height, left : left + width].permute(1, 2, 0)
            images.append(image.flip(1) if rng.random() < 0.5 else image)
        batch = torch.stack(images)
        self.frames.release_pages()
        if batch.is_cpu and torch.device(self.device).type == "cuda":
            batch = batch.pin_memory().to(self.device, non_blocking=True)
        batch = batch.to(self.device).permute(0, 3, 1, 2)
        if self.center_crop and self.is_center_cropped(step):
            batch = center_crop(
                batch, list(map(min, self.center_crop, (height, width), strict=True))
            )
        return to_float(batch).contiguous(memory_format=torch.channels_last)

    def shuffle_indices(self, count: int, stream: int, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, stream, epoch]).permutation(count)

    def is_center_cropped(self, step: int) -> bool:
        """Draw from a third stream, so that both domains get the same answer."""
        return np.random.default_rng([self.seed, 2, step]).random() < CENTER_CROP_PROBABILITY


class UnpairedLoader(PairedLoader):
    """The same frames, but x and y are drawn independently, so the model never sees the pairing."""

    def __getitem__(self, step: int) -> Batch:
        x = self.sample_images(self.frames.synthetic, step, stream=0)
        y = self.sample_images(self.frames.real, step, stream=1)
        return Batch(x, y)

    def shuffle_indices(self, count: int, stream: int, epoch: int) -> np.ndarray:
        """The domains may differ in size, so a short last batch is filled from the first one."""
        indices = super().shuffle_indices(count, stream, epoch)
        return np.resize(indices, count + -count % self.batch_size)
