"""Joining the encoded chunks and the source's audio into the output file."""

import heapq
import io
import itertools
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.streams.video import VideoInfo, has_discontinuities

logger = logging.getLogger(__name__)

TAG_KEY = "sim2real"  # the container's metadata field that identifies a translation
MAX_BACKWARD_JUMP, MAX_FORWARD_JUMP = 0.5, 10  # seconds; a larger one is a reset of the clock
TRIAL_PACKET_COUNT = 50
AAC_SAMPLE_RATE = 48000
AAC_LAYOUTS = {1: "mono", 6: "5.1", 8: "7.1"}  # by channel count; any other is mixed to stereo


class AudioTrack(NamedTuple):
    audio_index: int
    is_copied: bool  # or else transcoded to AAC


class TimestampRepairer:
    """Makes one stream's timestamps strictly increasing, and counts them from `start_time`.

    Valid timestamps keep their intervals. After a repeated or misordered one, the output returns
    to the source's timeline within a few frames, so that audio and video stay synchronized.
    """

    def __init__(self, container: Any, time_base: Fraction, start_time: Fraction) -> None:
        self.max_backward_jump = MAX_BACKWARD_JUMP / float(time_base)
        # In other containers, a long gap is a still image.
        max_forward_jump = MAX_FORWARD_JUMP if has_discontinuities(container) else float("inf")
        self.max_forward_jump = max_forward_jump / float(time_base)
        self.offset = -round(start_time / time_base)
        self.source_pts: int | None = None  # the last one that was not missing
        self.output_pts: int | None = None
        self.is_repaired = False

    def repair_pts(self, pts: int | None, duration: int) -> int:
        """`duration` is the nominal length of a frame or packet, in the same time base."""
        jump = 0 if pts is None or self.source_pts is None else pts - self.source_pts
        if self.output_pts is None:
            output_pts = 0 if pts is None else pts + self.offset
        elif pts is not None and 0 < jump <= self.max_forward_jump:
            min_interval = max(1, duration // 2) if self.is_repaired else 1
            output_pts = max(pts + self.offset, self.output_pts + min_interval)
        else:
            output_pts = self.output_pts + max(1, duration)
            if pts is not None and not -self.max_backward_jump <= jump <= 0:
                self.offset = output_pts - pts
        self.is_repaired = pts is None or output_pts != pts + self.offset
        self.source_pts = self.source_pts if pts is None else pts
        self.output_pts = output_pts
        return output_pts


def open_output(file: Any, suffix: str) -> Any:
    if suffix.lower() == ".mkv":
        return av.open(file, "w", "matroska")
    # Without this flag, the muxer drops metadata keys that it does not know.
    return av.open(file, "w", suffix.lower()[1:], {"movflags": "use_metadata_tags"})


def choose_audio_tracks(source: Path, suffix: str) -> list[AudioTrack]:
    """Find by trial, for each audio stream, whether the container `suffix` accepts a copy."""
    with av.open(source.resolve()) as container:
        stream_count = len(container.streams.audio)
    tracks = []
    for index in range(stream_count):
        candidates = AudioTrack(index, is_copied=True), AudioTrack(index, is_copied=False)
        if track := next((t for t in candidates if is_track_writable(source, t, suffix)), None):
            tracks.append(track)
            if not track.is_copied:
                logger.info(f"Audio stream {index} is transcoded to AAC for {suffix}.")
        elif tracks or index + 1 < stream_count:  # such as a phone's second, spatial version
            logger.warning(f"Audio stream {index} of {source} cannot be decoded, and is omitted.")
        else:
            raise Sim2RealError(
                f"The audio of {source} can be neither copied into {suffix} nor decoded. "
                "Remove it with `ffmpeg -i INPUT -an -c copy OUTPUT`."
            )
    return tracks


def is_track_writable(source: Path, track: AudioTrack, suffix: str) -> bool:
    """Whether the first packets of `track` can be written, and then decoded from the result."""
    file = io.BytesIO()
    with suppress(av.FFmpegError, ValueError), av.open(source.resolve()) as container:
        if container.streams.audio[track.audio_index].codec_context is None:
            return False
        with open_output(file, suffix) as output:
            packets = add_audio_stream(container, track, output, Fraction(0))
            if not (trial_packets := list(itertools.islice(packets, TRIAL_PACKET_COUNT))):
                return track.is_copied  # the stream is empty, or none of its packets decodes
            output.mux(trial_packets)
        with av.open(io.BytesIO(file.getvalue()), "r") as result:
            return any(any(decode_audio(stream)) for stream in result.streams.audio)
    return False


def add_audio_stream(
    container: Any, track: AudioTrack, output: Any, start_time: Fraction
) -> Iterator[Any]:
    """Add the stream to `output` at once, and return its packets lazily."""
    stream = container.streams.audio[track.audio_index]
    if track.is_copied:
        output_stream = output.add_stream_from_template(stream)
        packets = (packet for packet in container.demux(stream) if packet.size)
    else:
        layout = AAC_LAYOUTS.get(stream.codec_context.layout.nb_channels, "stereo")
        output_stream = output.add_stream("aac", AAC_SAMPLE_RATE, layout=layout)
        packets = transcode_audio(stream, output_stream)
    output_stream.metadata["language"] = stream.language or "und"

    def iter_repaired_packets() -> Iterator[Any]:
        repairer = None
        for packet in packets:
            repairer = repairer or TimestampRepairer(container, packet.time_base, start_time)
            packet.pts = packet.dts = repairer.repair_pts(packet.pts, packet.duration or 0)
            packet.stream = output_stream
            yield packet

    return iter_repaired_packets()


def decode_audio(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        with suppress(av.InvalidDataError):  # a recording may start inside a packet
            yield from packet.decode()


def transcode_audio(stream: Any, output_stream: Any) -> Any:
    context = output_stream.codec_context
    # A resampler accepts only one input format, and a stream's may change.
    for _, frames in itertools.groupby(
        decode_audio(stream), lambda frame: (frame.format.name, frame.layout.name, frame.rate)
    ):
        resampler = av.AudioResampler(context.format, context.layout, AAC_SAMPLE_RATE)
        for frame in itertools.chain(frames, [None]):
            for resampled_frame in resampler.resample(frame):
                yield from output_stream.encode(resampled_frame)
    yield from output_stream.encode()


def concatenate_chunks(
    chunk_paths: list[Path],
    source: Path,
    info: VideoInfo,
    audio_tracks: list[AudioTrack],
    tag: str,
    path: Path,
) -> None:
    """Mux the chunks, without re-encoding, and the `audio_tracks` of `source` into `path`."""
    with ExitStack() as stack:
        output = stack.enter_context(open_output(path.resolve(), path.suffix))
        output.metadata[TAG_KEY] = tag
        first_chunk = stack.enter_context(av.open(chunk_paths[0].resolve()))
        pool = stack.enter_context(ThreadPoolExecutor(4))
        video = output.add_stream_from_template(first_chunk.streams.video[0])

        def iter_video_packets() -> Iterator[Any]:
            # Opening a chunk decodes its first frames, which takes far longer than copying it.
            for container in pool.map(av.open, map(Path.resolve, chunk_paths), buffersize=4):
                with container:
                    for packet in container.demux(video=0):
                        if packet.size:
                            packet.stream = video
                            packet.duration = round(1 / (info.frame_rate * packet.time_base))
                            yield packet

        tracks = [iter_video_packets()]
        for track in audio_tracks:
            container = stack.enter_context(av.open(source.resolve()))
            tracks.append(add_audio_stream(container, track, output, info.start_time))
        for packet in heapq.merge(*tracks, key=lambda packet: packet.pts * packet.time_base):
            output.mux(packet)
