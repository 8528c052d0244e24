"""Pairing two lists of frames by name, never by index, and checking the pairs by correlation."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sim2real_lib.data.domains import parse_frames
from sim2real_lib.data.naming import Frame, FrameKey, sort_frames
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import read_resized_images
from sim2real_lib.streams.conventions import COLOR_WORDS
from sim2real_lib.streams.scan import scan_directory, select_frame_streams

if TYPE_CHECKING:
    from sim2real_lib.data.manifest import Manifest

UNPAIRED_ADVICE = " If the two domains show different scenes, write `paired = false` in {}."
SAMPLE_COUNT = 64  # pairs, evenly spaced over the training split
THUMBNAIL_SIZE = 24, 48  # at this size, a pair's misalignment is under one pixel
MIN_INTENSITY_CORRELATION, MIN_GRADIENT_CORRELATION = 0.5, 0.1


def find_frames(directory: Path) -> list[Frame]:
    """Return the color frames below `directory` to be scored, in natural order.

    If there are none, return every image: a collapsed model's outputs can look like depth maps.
    """
    tree = scan_directory(directory)
    if tree.streams and not tree.has_frames:
        return parse_frames(tree.streams)
    return parse_frames(select_frame_streams(tree, "Give their directory."))


def pair_frames(
    left: list[Frame], right: list[Frame], advice: str = ""
) -> tuple[list[Frame], list[Frame], list[Path]]:
    """Return both lists aligned by index, and the paths of the frames without a counterpart."""
    if get_subdirectories(left).isdisjoint(get_subdirectories(right)):
        left, right = remove_color_directories(left), remove_color_directories(right)
    left_by_key, right_by_key = map_frames_by_key(left, right), map_frames_by_key(right, left)
    paired = sort_frames(frame for key, frame in left_by_key.items() if key in right_by_key)
    if not paired:
        raise Sim2RealError(
            f"No frame has a counterpart of the same name: compare {left[0].path} with "
            f"{right[0].path}. Rename them to match.{advice}"
        )
    unmatched_paths = [
        frame.path
        for frames, counterparts in [(left_by_key, right_by_key), (right_by_key, left_by_key)]
        for key, frame in frames.items()
        if key not in counterparts
    ]
    return paired, [right_by_key[frame.key] for frame in paired], unmatched_paths


def get_subdirectories(frames: list[Frame]) -> set[str]:
    return {frame.subdirectory for frame in frames}


def remove_color_directories(frames: list[Frame]) -> list[Frame]:
    """Let `town/rgb/` pair with `town/`."""
    names = {
        name: "/".join(part for part in name.split("/") if part.lower() not in COLOR_WORDS)
        for name in get_subdirectories(frames)
    }
    return [replace(frame, subdirectory=names[frame.subdirectory]) for frame in frames]


def collect_prefixes(frames: list[Frame]) -> defaultdict[str, set[str]]:
    """Return the prefixes that each subdirectory uses."""
    prefixes = defaultdict(set)
    for frame in frames:
        prefixes[frame.subdirectory].add(frame.prefix)
    return prefixes


def map_frames_by_key(frames: list[Frame], counterparts: list[Frame]) -> dict[FrameKey, Frame]:
    """Index `frames` by key, dropping the prefixes and views that only name the domain."""
    prefixes, counterpart_prefixes = collect_prefixes(frames), collect_prefixes(counterparts)
    shared = {name for name, used in prefixes.items() if used & counterpart_prefixes[name]}
    views, counterpart_views = ({frame.view for frame in f} for f in (frames, counterparts))
    has_one_view = len(views) == len(counterpart_views) == 1  # `7_sim` pairs with `7_real`
    frames_by_key: dict[FrameKey, Frame] = {}
    for frame in frames:
        # A word that only one list uses, such as "rgb", is dropped. A prefix with digits may be a
        # scene, unless it is the only prefix in `frames` and `counterparts` have none.
        name, prefix = frame.subdirectory, frame.prefix
        is_only_prefix = len(prefixes[name]) == 1 and counterpart_prefixes[name] == {""}
        if prefix and name not in shared and (is_only_prefix or not re.search(r"\d", prefix)):
            frame = replace(frame, prefix="")
        if frame.view and has_one_view:
            frame = replace(frame, view="")
        if (other := frames_by_key.setdefault(frame.key, frame)) is not frame:
            raise Sim2RealError(
                f"{other.path} and {frame.path} name the same frame, so the pairing is ambiguous. "
                "Remove or rename one of them."
            )
    return frames_by_key


def find_consecutive_indices(frames: list[Frame]) -> list[int]:
    """Return the indices of the frames that are followed by the next number of the same scene."""
    return [
        index
        for index, (frame, next_frame) in enumerate(pairwise(frames))
        if frame.key[:-1] == next_frame.key[:-1]
        and frame.number.isdecimal()
        and next_frame.number == str(int(frame.number) + 1)
    ]


def verify_pairing(manifest: Manifest) -> None:
    """Raise if frames of the same name are uncorrelated, unless the data file declares `paired`.

    Unrelated directories often share file names, because both are numbered from 0.
    """
    if not manifest.paired or manifest.is_pairing_declared:
        return
    train = manifest.splits["train"]
    indices = np.unique(np.linspace(0, len(train.real) - 1, SAMPLE_COUNT).astype(int))
    x, y = (
        read_resized_images([frames[index].path for index in indices], THUMBNAIL_SIZE).mean(-1)
        for frames in train
    )
    # Unrelated street scenes can correlate weakly in intensity by chance, but not in gradients.
    intensity = compute_correlation(x, y)
    gradient = compute_correlation(compute_gradient_magnitude(x), compute_gradient_magnitude(y))
    if intensity < MIN_INTENSITY_CORRELATION and gradient < MIN_GRADIENT_CORRELATION:
        raise Sim2RealError(
            f"In {manifest.directory}, frames of the same name are no more similar than shuffled "
            f"ones (correlation {intensity:.2f} in intensity, {gradient:.2f} in gradients)."
            f"{UNPAIRED_ADVICE.format(manifest.data_file_path)} "
            "If they are pairs, write `paired = true`."
        )


def compute_gradient_magnitude(images: np.ndarray) -> np.ndarray:
    """Return the gradient magnitude of (N, H, W) `images`, minus each image's mean magnitude."""
    magnitude = np.hypot(*np.gradient(images, axis=(1, 2)))
    return magnitude - magnitude.mean((1, 2), keepdims=True)


def compute_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Correlate (N, H, W) arrays after subtracting each one's mean image; about 0 if shuffled."""
    x, y = (images - images.mean(0) for images in (x, y))
    norm = np.linalg.norm(x) * np.linalg.norm(y)
    return float(np.vdot(x, y) / norm) if norm > 1e-6 else 1.0  # identical frames pass the check
