"""Translating an image file, or a directory tree into one with the same relative names."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import hash_files, hash_values, remove_temporary_files, write_atomically
from sim2real_lib.images import IMAGE_SUFFIXES, ImageDecodeError, raise_decode_errors
from sim2real_lib.inference.batching import choose_concurrency, translate_stream
from sim2real_lib.inference.image_files import (
    PixelFormat,
    Tag,
    count_pixels,
    is_complete,
    read_frame,
    write_image,
)
from sim2real_lib.inference.model import translate_pixels
from sim2real_lib.inference.planning import Job, Plan, check_existing_targets, plan_directory
from sim2real_lib.models.translator import Translator
from sim2real_lib.streams.scan import describe_stream

logger = logging.getLogger(__name__)

MAX_LOGGED_STREAMS = 10

type DecodedJob = tuple[tuple[Job, PixelFormat], np.ndarray]


def translate_file(
    translator: Translator,
    model_key: str,
    source: Path,
    target: Path,
    dtype: torch.dtype = torch.float32,
    overwrite: bool = False,
) -> Path:
    if target.is_dir() or not target.suffix:
        target = target / f"{source.stem}.png"
    if target.suffix.lower() not in IMAGE_SUFFIXES:
        raise Sim2RealError(f"{target} must end in one of {' '.join(sorted(IMAGE_SUFFIXES))}.")
    if target.exists() and target.samefile(source):
        raise Sim2RealError(f"The output would replace the input, {source}. Choose another name.")
    check_existing_targets([Job(source, target)], [], overwrite)
    pixels = translate_pixels(translator, read_frame(source)[0], dtype)
    write_image(pixels, target, Tag(hash_files([source]), hash_values(model_key)))
    return target


def translate_directory(
    translator: Translator,
    model_key: str,
    source: Path,
    target: Path,
    dtype: torch.dtype = torch.float32,
    overwrite: bool = False,
    frame_globs: Sequence[str] = (),
) -> Counter[str]:
    """Translate each frame whose output is missing or stale; return the count of each status."""
    plan = plan_directory(source, target, overwrite, frame_globs)
    for directory in {job.target.parent for job in plan.frames + plan.copies}:
        remove_temporary_files(directory)
    model_hash, errors = hash_values(model_key), []

    def read_job(job: Job) -> DecodedJob | None:
        try:
            job.source_hash = job.source_hash or hash_files([job.source])
            if job.stored_tag != (job.source_hash, model_hash) or not is_complete(job.target):
                pixels, pixel_format = read_frame(job.source, keep_format=bool(plan.copies))
                return (job, pixel_format), pixels
            job.status = "up to date"
        except ImageDecodeError as error:
            errors.append(error)
        except OSError as error:
            errors.append(ImageDecodeError(f"{job.source}: {error.strerror}"))
        return None

    def select_decoded(results: Iterable[DecodedJob | None]) -> Iterator[DecodedJob]:
        for result in results:
            if result:
                yield result
            else:
                progress.update()

    def write_job(result: DecodedJob) -> None:
        (job, pixel_format), pixels = result
        write_image(pixels, job.target, Tag(job.source_hash, model_hash), pixel_format)

    copy_other_files(plan)
    max_pixel_count = max(count_pixels(job.source) for job in plan.frames)
    thread_count, buffer_size = choose_concurrency(translator.device, max_pixel_count)
    with (
        tqdm(desc="translate", total=len(plan.frames), unit="frame", mininterval=0.5) as progress,
        ThreadPoolExecutor(thread_count) as readers,
        ThreadPoolExecutor(thread_count) as writers,
    ):
        decoded = select_decoded(readers.map(read_job, plan.frames, buffersize=buffer_size))
        translated = translate_stream(translator, dtype, decoded)
        for _ in writers.map(write_job, translated, buffersize=buffer_size):
            progress.update()
    raise_decode_errors(sorted(errors, key=str), "The other frames are translated.")
    return Counter(job.status for job in plan.frames)


def copy_other_files(plan: Plan) -> None:
    def copy_file(job: Job) -> None:
        with write_atomically(job.target) as temporary_path:
            shutil.copyfile(job.source, temporary_path)

    for stream in plan.copied_streams[:MAX_LOGGED_STREAMS]:
        logger.info("Copied unchanged: %s.", describe_stream(stream))
    if (count := len(plan.copied_streams) - MAX_LOGGED_STREAMS) > 0:
        logger.info("Copied unchanged: %d more streams.", count)
    for directory in plan.directories:
        directory.mkdir(parents=True, exist_ok=True)
    if jobs := [job for job in plan.copies if job.status != "up to date"]:
        with ThreadPoolExecutor(4) as executor:
            results = executor.map(copy_file, jobs, buffersize=64)
            list(tqdm(results, "copy", len(jobs), unit="file", mininterval=0.5, delay=1))
    for path, destination in plan.links.items():
        if not os.path.lexists(path):
            path.symlink_to(destination)
