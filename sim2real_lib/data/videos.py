"""Extracting the frames of a video into the user's cache, so that it can be one domain's data."""

import itertools
import logging
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import imagecodecs
from platformdirs import user_cache_path
from tqdm import tqdm

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import ensure_cached_directory, hash_files, hash_values
from sim2real_lib.streams.video import (
    MAX_DECODER_THREADS,
    Geometry,
    VideoInfo,
    convert_to_pixels,
    count_packets,
    decode_frames,
    open_video,
    read_video_info,
)

logger = logging.getLogger(__name__)

EXTRACTION_VERSION = 2  # increment it when a change here or in streams/ alters the frames
MAX_EXTRACTED_FRAMES = 3000
MAX_EXTRACTED_PIXELS = 1920 * 1080  # per frame: a PNG file of about 3 MB
MAX_VIDEO_FRAMES = 1_000_000  # 9 hours at 30 frames per second; every frame must be decoded


def extract_frames(video: Path) -> Path:
    """Return a cached directory of upright PNG frames, named by their index in `video`.

    Above MAX_EXTRACTED_FRAMES, it holds every k-th frame, where k depends only on the frame count.
    """
    try:
        info = read_video_info(video)
        validate_frame_count(video, info.frame_count)
        geometry = choose_geometry(info)
        key = hash_values(EXTRACTION_VERSION, MAX_EXTRACTED_FRAMES, geometry, hash_files([video]))
        directory = user_cache_path("sim2real") / "videos" / key
        ensure_cached_directory(directory, lambda path: write_frames(video, geometry, path))
    except av.FFmpegError as error:
        raise Sim2RealError(f"Cannot decode the video {video}: {error.strerror}.") from error
    indices = sorted(int(path.stem) for path in directory.glob("[0-9]*.png"))
    if indices[-1] >= len(indices):
        logger.info(
            f"{video} has more than {MAX_EXTRACTED_FRAMES:,} frames, so one frame in {indices[1]} "
            f"is used: {len(indices):,} frames."
        )
    return directory


def validate_frame_count(video: Path, frame_count: int) -> None:
    if frame_count > MAX_VIDEO_FRAMES:
        raise Sim2RealError(
            f"{video} has {frame_count:,} frames, and the limit is {MAX_VIDEO_FRAMES:,}. "
            "Split it into shorter videos."
        )


def choose_geometry(info: VideoInfo) -> Geometry:
    """Make the pixels square by upsampling one axis, then downsample to MAX_EXTRACTED_PIXELS."""
    geometry, ratio = info.geometry, float(info.sample_aspect_ratio)
    ratio = 1 / ratio if geometry.is_transposed else ratio
    width, height = geometry.width * max(1, ratio), geometry.height * max(1, 1 / ratio)
    scale = min(1, math.sqrt(MAX_EXTRACTED_PIXELS / (width * height)))
    return geometry._replace(width=round(width * scale), height=round(height * scale))


def write_frames(video: Path, geometry: Geometry, directory: Path) -> None:
    packet_count = count_packets(video)
    validate_frame_count(video, packet_count)
    stride = max(1, math.ceil(packet_count / MAX_EXTRACTED_FRAMES))
    frame_count = write_strided_frames(video, geometry, directory, stride, packet_count)
    # A field-coded stream, for example, has fewer frames than packets.
    if (exact_stride := math.ceil(frame_count / MAX_EXTRACTED_FRAMES)) != stride:
        shutil.rmtree(directory)
        directory.mkdir()
        write_strided_frames(video, geometry, directory, exact_stride, frame_count)


def write_strided_frames(
    video: Path, geometry: Geometry, directory: Path, stride: int, expected_count: int
) -> int:
    """Write the frames whose index is a multiple of `stride`; return the count of all frames."""

    def write_frame(item: tuple[av.VideoFrame, int]) -> None:
        frame, index = item
        pixels, png = convert_to_pixels(frame, geometry), imagecodecs.PNG
        data = imagecodecs.png_encode(pixels, 1, strategy=png.STRATEGY.RLE, filter=png.FILTER.PAETH)
        (directory / f"{index:06}.png").write_bytes(data)

    thread_count = min(MAX_DECODER_THREADS, os.process_cpu_count() or 1)
    indices = itertools.count()
    with open_video(video) as stream, ThreadPoolExecutor(thread_count) as writers:
        frames = tqdm(decode_frames(stream, thread_count), video.name, expected_count, unit="frame")
        selected = itertools.islice(zip(frames, indices, strict=False), 0, None, stride)
        list(writers.map(write_frame, selected, buffersize=2 * thread_count))
    return next(indices)
