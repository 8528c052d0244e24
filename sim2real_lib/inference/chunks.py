"""Encoding a video in chunks, from which an interrupted command resumes."""

import itertools
import logging
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from queue import Queue, ShutDown
from typing import Any, NamedTuple

import av
import imagecodecs
import numpy as np

from sim2real_lib.files import write_atomically
from sim2real_lib.inference.batching import Concurrency
from sim2real_lib.streams.video import EXACT_FLAGS

logger = logging.getLogger(__name__)


class Codec(NamedTuple):
    name: str
    pixel_format: str
    options: dict[str, str]


class Encoding(NamedTuple):
    codec: Codec
    frame_rate: Fraction
    time_base: Fraction
    sample_aspect_ratio: Fraction


class FramePosition(NamedTuple):
    frame_index: int
    pts: int  # in the source stream's time base


CHUNK_LENGTH = 100  # frames
# Without B-frames, packets are in presentation order, so chunks concatenate without re-encoding.
H264 = Codec("libx264", "yuv420p", {"crf": "14", "preset": "veryfast", "bf": "0"})
FFV1 = Codec("ffv1", "bgr0", {"level": "3"})
CODECS = {".mp4": H264, ".mov": H264, ".mkv": FFV1}
BT709 = 1  # FFmpeg's enum value for that colour matrix, its primaries and its transfer function

type FrameQueue = Queue[Future[av.VideoFrame] | None]  # None ends a complete chunk


def get_chunk_path(directory: Path, frame_index: int) -> Path:
    return directory / f"{frame_index // CHUNK_LENGTH:08}.nut"


def compute_chunk_checksum(path: Path) -> bytes:
    """CRC-32 runs at memory speed, whereas SHA-256 would delay the encoder of a lossless video."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = imagecodecs.zlibng_crc32(block, checksum)
    return b"%08x" % checksum


def find_intact_chunks(directory: Path) -> set[Path]:
    intact_paths = set()
    for path in directory.glob("[0-9]*.nut"):
        with suppress(FileNotFoundError):
            if path.with_suffix(".crc").read_bytes() == compute_chunk_checksum(path):
                intact_paths.add(path)
                continue
        logger.warning(f"{path} is truncated or corrupt, so its frames are translated again.")
    return intact_paths


def write_chunks(
    frames: Iterable[tuple[FramePosition, np.ndarray]],
    directory: Path,
    encoding: Encoding,
    concurrency: Concurrency,
) -> None:
    """Convert frames in a thread pool, and encode each chunk in a thread of its own.

    An encoder flushes its delayed frames while the next one starts. If `frames` raises, the chunks
    that are complete are still written.
    """
    thread_count, previous_chunk = concurrency.thread_count, None
    chunks = itertools.groupby(frames, lambda item: get_chunk_path(directory, item[0].frame_index))
    with ThreadPoolExecutor(thread_count) as converters, ThreadPoolExecutor(2) as encoders:
        for path, chunk_frames in chunks:
            queue: FrameQueue = Queue(concurrency.buffer_size)
            try:
                chunk = encoders.submit(write_chunk, queue, path, encoding, thread_count)
                # islice ends the chunk without waiting for the first frame of the next one.
                for position, pixels in itertools.islice(chunk_frames, CHUNK_LENGTH):
                    if position.frame_index == 0:
                        warn_on_padding(pixels, encoding.codec)
                    queue.put(converters.submit(convert_to_frame, pixels, position.pts, encoding))
                queue.put(None)
            except ShutDown:
                chunk.result()  # raises the encoder's error
            finally:
                queue.shutdown()
            if previous_chunk:
                previous_chunk.result()
            previous_chunk = chunk
        if previous_chunk:
            previous_chunk.result()


def write_chunk(queue: FrameQueue, path: Path, encoding: Encoding, thread_count: int) -> None:
    """If `queue` is shut down before its final None, raise ShutDown and write nothing."""
    try:
        with write_atomically(path) as temporary_path:
            frames = (future.result() for future in iter(queue.get, None))
            encode_frames(frames, temporary_path, encoding, thread_count)
            path.with_suffix(".crc").write_bytes(compute_chunk_checksum(temporary_path))
    finally:
        queue.shutdown(immediate=True)  # unblocks the producer


def warn_on_padding(pixels: np.ndarray, codec: Codec) -> None:
    height, width, _ = pixels.shape
    if codec == H264 and (height % 2 or width % 2):
        logger.warning(
            f"H.264 needs even dimensions, so {width}x{height} is padded to {width + width % 2}x"
            f"{height + height % 2}, at the bottom or right. A .mkv keeps the size."
        )


def convert_to_frame(pixels: np.ndarray, pts: int, encoding: Encoding) -> av.VideoFrame:
    """Convert RGB `pixels` to the codec's pixel format."""
    height, width, _ = pixels.shape
    options: dict[str, Any] = {}
    if encoding.codec == H264:
        options = dict(dst_colorspace="ITU709", dst_color_range="MPEG", interpolation=EXACT_FLAGS)
        if height % 2 or width % 2:
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
    frame = frame.reformat(format=encoding.codec.pixel_format, threads=1, **options)
    frame.pts, frame.time_base = pts, encoding.time_base
    return frame


def encode_frames(
    frames: Iterable[av.VideoFrame], path: Path, encoding: Encoding, thread_count: int
) -> None:
    codec = encoding.codec
    with av.open(path.resolve(), "w") as container:
        stream: Any = container.add_stream(codec.name, encoding.frame_rate, dict(codec.options))
        context = stream.codec_context
        context.pix_fmt, context.time_base = codec.pixel_format, encoding.time_base
        context.sample_aspect_ratio = encoding.sample_aspect_ratio
        # PyAV's default is slice threading, which scales worse than x264's frame threading.
        context.thread_type, context.thread_count = "AUTO", thread_count
        if codec == H264:
            context.colorspace = context.color_primaries = context.color_trc = BT709
        for frame in frames:
            if not context.is_open:
                context.width, context.height = frame.width, frame.height
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
