"""Translating a video. Decoding, colour conversion, the model and encoding run concurrently."""

import glob
import logging
import shutil
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import av
import torch
from tqdm import tqdm

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import (
    acquire_lock,
    hash_files,
    hash_values,
    remove_temporary_files,
    write_atomically,
)
from sim2real_lib.fingerprint import compute_cache_key
from sim2real_lib.inference.batching import choose_concurrency, translate_stream
from sim2real_lib.inference.chunks import (
    CODECS,
    Codec,
    Encoding,
    FramePosition,
    convert_to_frame,
    encode_frames,
    find_intact_chunks,
    get_chunk_path,
    write_chunks,
)
from sim2real_lib.inference.muxing import (
    TAG_KEY,
    TimestampRepairer,
    choose_audio_tracks,
    concatenate_chunks,
)
from sim2real_lib.models.translator import Translator
from sim2real_lib.streams.video import (
    VideoInfo,
    convert_to_pixels,
    count_packets,
    decode_frames,
    open_video,
    read_video_info,
)

logger = logging.getLogger(__name__)


def translate_video(
    translator: Translator,
    model_key: str,
    source: Path,
    target: Path,
    dtype: torch.dtype = torch.float32,
    overwrite: bool = False,
) -> None:
    """Without `overwrite`, an existing `target` must be a translation of the same source bytes."""
    if target.suffix.lower() not in CODECS:
        raise Sim2RealError(
            f"{source} is not an image, so it is read as a video, and {target} must then end in "
            f"one of {' '.join(CODECS)}."
        )
    if target.exists() and (target.is_dir() or target.samefile(source)):
        raise Sim2RealError(
            f"The output {target} is the input, or a directory. Choose another name."
        )
    with acquire_lock(target, f"translating {source} into {target}"):
        source_hash, model_hash = hash_files([source]), hash_values(model_key)
        if not overwrite and read_model_hash(target, source, source_hash) == model_hash:
            logger.info("%s is up to date.", target)
        else:
            try:
                write_translation(translator, dtype, source, target, f"{source_hash} {model_hash}")
            except av.FFmpegError as error:
                raise Sim2RealError(
                    f"Cannot translate {source} into {target}: {error.strerror}. "
                    "The video may be corrupt or truncated, or the disk full."
                ) from error
        name_pattern = glob.escape(target.name)
        remove_temporary_files(target.parent, name_pattern)
        for directory in target.parent.glob(f".{name_pattern}.parts-{'[0-9a-f]' * 16}"):
            shutil.rmtree(directory)


def read_model_hash(target: Path, source: Path, source_hash: str) -> str | None:
    """Return the model hash in the tag of `target`, or None if the file is missing or truncated.

    Raise if replacing `target` would lose anything but a translation of `source`.
    """
    if not target.exists() or not target.stat().st_size:
        return None
    tag = ""
    with suppress(av.FFmpegError), av.open(target.resolve()) as container:
        # Matroska stores its keys in upper case.
        tag = container.metadata.get(TAG_KEY) or container.metadata.get(TAG_KEY.upper(), "")
    if tag.startswith(f"{source_hash} "):
        try:
            frame_count = count_packets(target)
        except Sim2RealError, av.FFmpegError:
            return None
        if tag.endswith(f" {frame_count}"):  # an editor that trims a video may keep its tags
            return tag.split()[1]
    raise Sim2RealError(
        f"The output {target} exists, and is not an unedited translation of {source}. "
        "Choose another name, or pass --overwrite to replace it."
    )


def write_translation(
    translator: Translator, dtype: torch.dtype, source: Path, target: Path, key: str
) -> None:
    """The tag of `target` is `key`, followed by the frame count."""
    info = read_video_info(source)
    info = info._replace(frame_count=count_packets(source))
    audio_tracks = choose_audio_tracks(source, target.suffix)
    directory = target.with_name(f".{target.name}.parts-{hash_values(key)}")
    codec = CODECS[target.suffix.lower()]
    frame_count = translate_chunks(translator, dtype, source, info, directory, codec)
    chunk_paths = sorted({get_chunk_path(directory, index) for index in range(frame_count)})
    with write_atomically(target) as path:
        concatenate_chunks(chunk_paths, source, info, audio_tracks, f"{key} {frame_count}", path)


def translate_chunks(
    translator: Translator,
    dtype: torch.dtype,
    source: Path,
    info: VideoInfo,
    directory: Path,
    codec: Codec,
) -> int:
    """Write the chunks that are missing or corrupt in `directory`; return the total frame count."""
    encoding = Encoding(codec, info.frame_rate, info.time_base, info.sample_aspect_ratio)
    concurrency = choose_concurrency(translator.device, info.geometry.width * info.geometry.height)
    intact_paths = find_intact_chunks(directory)
    duration, frame_count = round(1 / (info.frame_rate * info.time_base)), 0

    def decode_missing_frames() -> Generator[tuple[FramePosition, av.VideoFrame]]:
        nonlocal frame_count
        with open_video(source) as stream:
            repairer = TimestampRepairer(stream.container, info.time_base, info.start_time)
            frames = decode_frames(stream, concurrency.thread_count)
            for index, frame in enumerate(
                tqdm(frames, "translate", info.frame_count, unit="frame")
            ):
                pts, frame_count = repairer.repair_pts(frame.pts, duration), index + 1
                if get_chunk_path(directory, index) not in intact_paths:
                    yield FramePosition(index, pts), frame

    with (
        ThreadPoolExecutor(concurrency.thread_count) as converters,
        closing(decode_missing_frames()) as decoded,
    ):
        frames = converters.map(
            lambda item: (item[0], convert_to_pixels(item[1], info.geometry)),
            decoded,
            buffersize=concurrency.buffer_size,
        )
        write_chunks(translate_stream(translator, dtype, frames), directory, encoding, concurrency)
    return frame_count


def compute_video_key(model_key: str) -> str:
    """Extend `model_key` by the decoding code, the encoder settings and the chunk length."""
    decoding_code = read_video_info, convert_to_pixels, TimestampRepairer
    encoding_code = convert_to_frame, encode_frames, get_chunk_path
    return compute_cache_key(model_key, CODECS, decoding_code, encoding_code)
