"""Translating a stream of frames in batches, while the host prepares the next batch."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sim2real_lib.inference.model import validate_frame_size
from sim2real_lib.models.graphed import GraphedTranslator
from sim2real_lib.models.translator import Translator

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 16
MAX_BATCH_PIXELS = 1920 * 1080  # from this size on, the kernels take longer than their launches
LARGE_PARAMETER_COUNT = 10**8  # exceeded by SD-Turbo, whose activations take kilobytes per pixel
MAX_LARGE_BATCH_PIXELS = 512 * 512  # the network's input pixels per batch, for such a model
MAX_BUFFER_BYTES = 2**29  # of RGB frames, in each queue between two pipeline stages


class Concurrency(NamedTuple):
    """The limits of one decoding or encoding stage."""

    thread_count: int
    buffer_size: int  # frames


def choose_concurrency(device: torch.device, pixel_count: int) -> Concurrency:
    """`pixel_count` is that of the largest frame."""
    if device.type == "cpu":  # the model needs the same cores, and is the bottleneck
        thread_count = buffer_size = min(8, torch.get_num_threads())
    else:
        thread_count = min(32, os.process_cpu_count() or 1)
        buffer_size = thread_count + MAX_BATCH_SIZE
    buffer_size = max(1, min(buffer_size, MAX_BUFFER_BYTES // max(1, 3 * pixel_count)))
    return Concurrency(min(thread_count, buffer_size), buffer_size)


def choose_batch_size(translator: Translator, device: torch.device, height: int, width: int) -> int:
    if device.type != "cuda":
        return 1  # a CPU gains nothing from a batch, and its rounding may depend on the batch size
    network_height, network_width = translator.working_size or (height, width)
    is_large = sum(weight.numel() for weight in translator.parameters()) > LARGE_PARAMETER_COUNT
    network_limit = MAX_LARGE_BATCH_PIXELS if is_large else MAX_BATCH_PIXELS
    limits = MAX_BATCH_PIXELS // (height * width), network_limit // (network_height * network_width)
    return max(1, min(MAX_BATCH_SIZE, *limits))


class PendingBatch[Tag](NamedTuple):
    tags: Sequence[Tag]
    pixels: Tensor  # uint8 (B, H, W, 3) on the host, valid once `event` has completed
    event: torch.cuda.Event | None

    def wait_for_frames(self) -> Iterator[tuple[Tag, np.ndarray]]:
        if self.event is not None:
            self.event.synchronize()
        return zip(self.tags, self.pixels.numpy(), strict=True)


def translate_stream[Tag](
    translator: Translator, dtype: torch.dtype, frames: Iterable[tuple[Tag, np.ndarray]]
) -> Iterator[tuple[Tag, np.ndarray]]:
    """Translate the uint8 (H, W, 3) pixels of each `(tag, pixels)` pair, in order.

    Consecutive frames of one size form batches. On CUDA, a batch is returned only after the next
    one is queued, so the device and the host work concurrently.
    """
    graphed, device = GraphedTranslator(translator, dtype), translator.device
    batch_sizes: dict[tuple[int, ...], int] = {}
    pending: deque[PendingBatch[Tag]] = deque()
    for shape, group in itertools.groupby(frames, lambda frame: frame[1].shape[:2]):
        if shape not in batch_sizes:
            validate_frame_size(translator, *shape)
            batch_sizes[shape] = choose_batch_size(translator, device, *shape)
        backlog: list[tuple[Tag, np.ndarray]] = []
        while backlog := backlog or list(itertools.islice(group, batch_sizes[shape])):
            batch = backlog[: batch_sizes[shape]]
            try:
                pending.append(launch_batch(graphed, device, batch))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                batch_sizes[shape] = len(batch) // 2
                logger.info("%s is out of memory; using batch_size=%d.", device, len(batch) // 2)
                continue
            del backlog[: len(batch)]
            if len(pending) > 1 or device.type != "cuda":
                yield from pending.popleft().wait_for_frames()
    for pending_batch in pending:
        yield from pending_batch.wait_for_frames()


def launch_batch[Tag](
    graphed: GraphedTranslator, device: torch.device, batch: list[tuple[Tag, np.ndarray]]
) -> PendingBatch[Tag]:
    """Queue the upload, the forward pass and the download. On CUDA, none of them blocks."""
    tags, frames = zip(*batch, strict=True)
    is_cuda = device.type == "cuda"
    # torch caches pinned blocks, and reuses one only after the copies that use it have completed.
    inputs = torch.empty(len(frames), *frames[0].shape, dtype=torch.uint8, pin_memory=is_cuda)
    np.stack(frames, out=inputs.numpy())
    outputs = graphed(inputs.to(device, non_blocking=is_cuda).permute(0, 3, 1, 2))
    outputs = outputs.permute(0, 2, 3, 1).contiguous()
    if not is_cuda:
        return PendingBatch(tags, outputs.cpu(), None)
    host_outputs = torch.empty(outputs.shape, dtype=torch.uint8, pin_memory=True)
    host_outputs.copy_(outputs, non_blocking=True)
    event = torch.cuda.Event(blocking=True)  # waiting sleeps, and leaves the core to the codecs
    event.record(torch.cuda.current_stream(device))
    return PendingBatch(tags, host_outputs, event)
