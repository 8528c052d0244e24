"""Frames in batches, so that scoring never holds a whole set of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from sim2real_lib.images import to_float, to_uint8
from sim2real_lib.models.translator import Translator

MIN_BATCH_SIZE = 4
BYTES_PER_PIXEL = 2048  # for a translator's activations, or LPIPS' four pyramids of VGG features
INCEPTION_PIXEL_COUNT = 299 * 299  # smaller frames are upsampled to this
MAX_CPU_PIXEL_COUNT = 256 * 384  # per forward pass, for about 300 MB of activations


class FrameSource(Protocol):
    """uint8 frames (N, 3, H, W): a tensor, or an object that produces its batches on demand."""

    @property
    def shape(self) -> Sequence[int]: ...

    def split(self, batch_size: int, /) -> Iterable[Tensor]: ...


@dataclass(frozen=True)
class Translations:
    """The translations of `synthetic`, quantized to uint8 as a saved file would be."""

    translator: Translator
    synthetic: FrameSource
    device: torch.device

    @property
    def shape(self) -> Sequence[int]:
        return self.synthetic.shape

    @torch.no_grad()
    def split(self, batch_size: int, /) -> Iterator[Tensor]:
        self.translator.eval().to(self.device)
        for batch in self.synthetic.split(batch_size):
            x = copy_to_device(batch, self.device)
            y_hat = torch.empty_like(x)
            for chunk, output in zip(split_batch(x), split_batch(y_hat), strict=True):
                output.copy_(to_uint8(self.translator(to_float(chunk))))
            yield y_hat


class MetricTable:
    """Named columns with one row per frame, on the device of the values.

    They are allocated once: many small results between the large activations fragment the heap.
    """

    def __init__(self, frame_count: int) -> None:
        self.frame_count, self.row_count = frame_count, 0
        self.columns: dict[str, Tensor] = {}

    def append_rows(self, rows: dict[str, Tensor]) -> None:
        start = self.row_count
        for name, values in rows.items():
            if name not in self.columns:
                self.columns[name] = values.new_empty(self.frame_count, *values.shape[1:])
            self.row_count = start + len(values)
            self.columns[name][start : self.row_count] = values


def get_batch_size(frame_size: Sequence[int], device: torch.device) -> int:
    """Four frames, or on CUDA as many pixels as fit into a sixteenth of the GPU's memory."""
    if device.type != "cuda":
        return MIN_BATCH_SIZE
    max_pixel_count = torch.cuda.get_device_properties(device).total_memory // 16 // BYTES_PER_PIXEL
    height, width = frame_size
    return max(MIN_BATCH_SIZE, max_pixel_count // max(height * width, INCEPTION_PIXEL_COUNT))


def split_batch(batch: Tensor) -> Sequence[Tensor]:
    """Split a CPU batch for a full-resolution network, which gains no speed from more pixels."""
    height, width = batch.shape[2:]
    return batch.split(max(1, MAX_CPU_PIXEL_COUNT // (height * width))) if batch.is_cpu else [batch]


def copy_to_device(batch: Tensor, device: torch.device) -> Tensor:
    """On CUDA, copy through pinned memory, so that the host does not wait for the GPU."""
    if device.type == "cuda" and batch.is_cpu:
        return torch.empty_like(batch, pin_memory=True).copy_(batch).to(device, non_blocking=True)
    return batch.to(device)
