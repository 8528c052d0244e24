"""Decoding a video to upright 8-bit RGB frames of one size. This module does not import torch."""

import itertools
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.format import Flags
from av.stream import Disposition
from av.video.reformatter import Interpolation

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import MAX_PIXELS
from sim2real_lib.streams.color import GAMUT_MATRICES, HDR_TRANSFERS, convert_to_srgb
from sim2real_lib.streams.containers import is_truncated

MAX_DECODER_THREADS = 8  # each holds a frame; decoding takes an eighth of the pipeline's CPU time
# FFmpeg's default colour conversion is faster, but has errors of several levels.
EXACT_FLAGS = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
MAX_GROUP_LENGTH = 600  # packets from one keyframe to the next that are kept in memory
UNSPECIFIED_MATRIX = 2  # FFmpeg's enum value
FORMATS_WITH_DURATION = "flv", "ivf", "mxf"  # it is stored in the header, and not estimated


class Geometry(NamedTuple):
    """The size to which every frame is resized, and the operations that then make it upright."""

    width: int
    height: int
    is_transposed: bool = False
    row_step: int = 1  # -1 flips vertically, after the transposition
    column_step: int = 1


class VideoInfo(NamedTuple):
    geometry: Geometry
    sample_aspect_ratio: Fraction  # of an upright frame
    frame_rate: Fraction
    time_base: Fraction
    start_time: Fraction  # seconds, of the first frame or of earlier audio
    frame_count: int  # estimated from the header; 0 if unknown


@contextmanager
def open_video(path: Path) -> Iterator[Any]:
    """Yield the first video stream of `path` that is not a cover image."""
    with av.open(path.resolve()) as container:  # absolute, or "a:b.mp4" would name a protocol
        streams = container.streams.video
        stream = next((s for s in streams if Disposition.attached_pic not in s.disposition), None)
        if is_truncated(path, container.format.name):
            raise create_truncation_error(path)
        if stream is None:
            raise Sim2RealError(f"{path} is neither an image nor a video.")
        if stream.codec_context is None:
            raise Sim2RealError(f"FFmpeg has no decoder for the video codec of {path}.")
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise Sim2RealError(f"{path} has frames of more than {MAX_PIXELS:,} pixels.")
        yield stream


def has_discontinuities(container: Any) -> bool:
    """Whether the format may start at any packet, and reset its clock, as MPEG-TS does."""
    return bool(container.format.flags & Flags.ts_discont.value)


def read_video_info(path: Path) -> VideoInfo:
    """Read the header and the first frame, whose size and orientation apply to all frames."""
    with open_video(path) as stream:
        frame = next(decode_frames(stream))
        geometry = Geometry(frame.width, frame.height)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            # The display matrix maps the pixel (x, y) to (a x + c y, b x + d y).
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
            is_transposed = abs(b) > abs(a)
            steps = (-1 if value < 0 else 1 for value in ((b, c) if is_transposed else (d, a)))
            geometry = Geometry(frame.width, frame.height, is_transposed, *steps)
        aspect_ratio = to_fraction(stream.sample_aspect_ratio or 1)
        frame_rate = to_fraction(stream.guessed_rate or 25)
        time_base = to_fraction(stream.time_base)
        # A negative start time of the container is the priming of an audio decoder.
        start_time = Fraction(max(0, stream.container.start_time or 0), av.time_base)
        duration = (stream.container.duration or 0) / av.time_base
        return VideoInfo(
            geometry,
            1 / aspect_ratio if geometry.is_transposed else aspect_ratio,
            frame_rate,
            time_base,
            min(start_time, (frame.pts or 0) * time_base),
            stream.frames or round(duration * float(stream.average_rate or frame_rate)),
        )


def to_fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)


def create_truncation_error(path: Path) -> Sim2RealError:
    return Sim2RealError(
        f"The video {path} is truncated. Replace it with a complete copy, or keep its intact part "
        "with `ffmpeg -i INPUT OUTPUT.mp4`."
    )


def count_packets(path: Path) -> int:
    """Count the video packets. Raise if they end before the header says, or inside a frame."""
    packet_count, end_time = 0, 0.0
    last_group: deque[Any] = deque(maxlen=MAX_GROUP_LENGTH)
    with open_video(path) as stream:
        container = stream.container
        for packet in container.demux():
            if packet.size and packet.stream is stream:
                packet_count += not packet.is_discard
                if packet.is_keyframe:
                    last_group.clear()
                last_group.append(packet)
            if packet.pts is not None:
                end_pts = packet.pts + (packet.duration or 0)
                end_time = max(end_time, float(end_pts * packet.time_base))
        has_duration = container.format.name in FORMATS_WITH_DURATION and container.duration
        is_short = has_duration and end_time < container.duration / av.time_base - 0.5
        if is_short or (last_group and is_last_frame_incomplete(stream, list(last_group))):
            raise create_truncation_error(path)
    return packet_count


def is_last_frame_incomplete(stream: Any, packets: list[Any]) -> bool:
    """`packets` end the stream. Without packet sizes in the container, only the decoder knows."""
    if not (has_discontinuities(stream.container) and packets[0].is_keyframe):
        return packets[-1].is_corrupt
    stream.codec_context.thread_count = 1  # frame threads may return a frame before they flag it
    for packet in packets[:-1]:
        with suppress(av.InvalidDataError):  # it may refer to a frame before the keyframe
            packet.decode()
    frames = [*packets[-1].decode(), *stream.decode()]
    return any(frame.is_corrupt and frame.pts == packets[-1].pts for frame in frames)


def decode_frames(stream: Any, thread_count: int = 1) -> Iterator[av.VideoFrame]:
    """Decode all of `stream`. Raise on a corrupt frame, and if there is no frame."""
    path, context = stream.container.name, stream.codec_context
    context.thread_type = "AUTO"
    context.thread_count = min(MAX_DECODER_THREADS, thread_count)
    lacks_pts = stream.container.format.name == "avi"  # its timestamps are in decoding order
    decoding_times: deque[int | None] = deque()
    packet_count = frame_count = 0
    packets = stream.container.demux(stream)
    if has_discontinuities(stream.container):  # frames before a keyframe lack their references
        packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
    for packet in packets:
        if packet.size and not packet.is_discard:
            packet_count += 1
            if lacks_pts:
                decoding_times.append(packet.dts)
        for frame in packet.decode():
            if frame.is_corrupt:
                raise Sim2RealError(
                    f"The video {path} is truncated or corrupt at frame {frame_count}. Replace "
                    "it, or conceal the error with `ffmpeg -i INPUT OUTPUT.mp4`."
                )
            if lacks_pts:
                frame.pts = decoding_times.popleft() if decoding_times else None
            frame_count += 1
            yield frame
    if not frame_count:
        raise Sim2RealError(f"The video {path} has no frames.")
    # With frame threading, errors in the last packets surface during the flush, where PyAV ignores
    # them. A valid stream can also have fewer frames than packets, so a sequential pass decides.
    if frame_count < packet_count and thread_count > 1:
        with open_video(Path(path)) as reopened_stream:
            deque(decode_frames(reopened_stream), maxlen=0)


def convert_to_pixels(frame: av.VideoFrame, geometry: Geometry) -> np.ndarray:
    """Return upright uint8 (H, W, 3) sRGB pixels."""
    options: dict[str, Any] = dict(width=geometry.width, height=geometry.height, threads=1)
    if frame.color_trc in HDR_TRANSFERS or frame.color_primaries in GAMUT_MATRICES:
        if frame.color_trc in HDR_TRANSFERS and frame.colorspace == UNSPECIFIED_MATRIX:
            options["src_colorspace"] = "BT2020"
        codes = frame.to_ndarray(format="rgb48le", interpolation=EXACT_FLAGS, **options)
        pixels = convert_to_srgb(codes, frame.color_trc, frame.color_primaries)
    else:
        pixels = frame.to_ndarray(format="rgb24", interpolation=EXACT_FLAGS, **options)
    if geometry.is_transposed:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(pixels[:: geometry.row_step, :: geometry.column_step])
