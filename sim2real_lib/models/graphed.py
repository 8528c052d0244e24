"""Inference that replays the forward pass from a CUDA graph, in a single launch per batch."""

import logging
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sim2real_lib.devices import enable_autocast
from sim2real_lib.images import to_float, to_uint8
from sim2real_lib.models.translator import Translator

logger = logging.getLogger(__name__)

MAX_GRAPH_COUNT = 4
# A capture costs about three eager calls, so a shape is captured on its third cache miss. The later
# thresholds apply after an eviction, and keep alternating shapes from thrashing the cache.
CAPTURE_THRESHOLDS = (3, 30, 300)


class CapturedForward(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_input: Tensor
    static_output: Tensor


class GraphedTranslator:
    """Maps uint8 frames (B, 3, H, W) to uint8 frames, on the translator's device.

    On CUDA, each recurring batch shape gets a graph. Other shapes and devices, and a translator
    that cannot be captured, run eagerly. A graph holds the addresses of the weights: they may be
    updated in place, but not moved or replaced.
    """

    def __init__(self, translator: Translator, dtype: torch.dtype = torch.float32) -> None:
        self.translator, self.dtype = translator.eval(), dtype
        self.graphs: dict[Hashable, CapturedForward] = {}  # least recently used first
        self.miss_counts: Counter[Hashable] = Counter()
        self.is_capture_enabled = True

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels.is_cuda and self.is_capture_enabled:
            with torch.cuda.device(pixels.device):
                if captured := self.ensure_graph(pixels):
                    captured.static_input.copy_(pixels)
                    captured.graph.replay()
                    return captured.static_output.clone()  # any later replay may overwrite it
        try:
            return translate_batch(self.translator, pixels, self.dtype)
        except torch.OutOfMemoryError:
            if not self.graphs:
                raise
        # Eager calls cannot use the graphs' memory pool, so release it and retry.
        self.disable_capture("the device is out of memory")
        return translate_batch(self.translator, pixels, self.dtype)

    def ensure_graph(self, pixels: Tensor) -> CapturedForward | None:
        """Return the graph for the shape of `pixels`, or None if this call runs eagerly."""
        key = pixels.shape, self.translator.working_size
        if (captured := self.graphs.pop(key, None)) is None:
            self.miss_counts[key] += 1
            if self.miss_counts[key] not in CAPTURE_THRESHOLDS:
                return None
            try:
                captured = self.capture_forward(pixels)
            except RuntimeError as error:  # includes torch.OutOfMemoryError
                self.disable_capture(str(error).partition("\n")[0])
                return None
        self.graphs[key] = captured
        if len(self.graphs) > MAX_GRAPH_COUNT:
            torch.cuda.synchronize()  # the evicted graph may still be running
            del self.graphs[next(iter(self.graphs))]
        return captured

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def capture_forward(self, pixels: Tensor) -> CapturedForward:
        graph, static_input = torch.cuda.CUDAGraph(), pixels.clone()
        # Graphs never run concurrently and outputs are cloned, so all can share one memory pool.
        pool = next((captured.graph.pool() for captured in self.graphs.values()), None)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # cached blocks belong to another stream
        # This context also restores the current stream, which a failed capture does not.
        with torch.cuda.stream(self.capture_stream):
            try:
                # The warm-up initializes the stream's cuBLAS workspace. It also detects a host
                # synchronization before that can invalidate a capture in progress.
                with raise_on_synchronization():
                    translate_batch(self.translator, static_input, self.dtype)
            finally:
                torch.cuda.synchronize()
            # "thread_local" lets other threads call CUDA, as they do to free pinned memory.
            with torch.cuda.graph(
                graph, pool, self.capture_stream, capture_error_mode="thread_local"
            ):
                static_output = translate_batch(self.translator, static_input, self.dtype)
        return CapturedForward(graph, static_input, static_output)

    def disable_capture(self, reason: str) -> None:
        logger.info("Translating without CUDA graphs: %s", reason)
        torch.cuda.synchronize(self.capture_stream.device)  # a graph may still be running
        self.is_capture_enabled = False
        self.graphs.clear()


def translate_batch(translator: Translator, pixels: Tensor, dtype: torch.dtype) -> Tensor:
    with enable_autocast(dtype, pixels.device):
        return to_uint8(translator(to_float(pixels)))


@contextmanager
def raise_on_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
