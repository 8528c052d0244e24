"""Assigning frames to splits without temporal leakage, and to the blocks of a jackknife."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from natsort import natsorted

from sim2real_lib.data.layouts import SPLITS
from sim2real_lib.data.naming import Frame
from sim2real_lib.data.sequences import assign_time_steps, group_by_sequence
from sim2real_lib.data.sources import DataFile
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import normalize_name

MIN_HELD_OUT_FRACTION = 0.1  # of the frames, for a derived val split and for a derived test split
SEGMENT_FRACTION = 0.15  # of a single sequence, for each held-out split
GAP_LENGTH = 10  # frames dropped between two segments: one second at 10 Hz
MIN_BLOCK_COUNT, MAX_BLOCK_COUNT = 5, 20


def read_scene_splits(data_file: DataFile, path: Path) -> tuple[dict[str, str], set[str]]:
    """Return the split of each scene that `data_file` lists, and the splits that it lists."""
    scenes_by_split = data_file.model_dump(include=set(SPLITS), exclude_none=True)
    if scenes_by_split and "train" not in scenes_by_split:
        raise Sim2RealError(f"{path} lists scenes to hold out, but none under train. Add them.")
    split_by_scene: dict[str, str] = {}
    for split, scenes in scenes_by_split.items():
        for scene in scenes:
            if (
                split_by_scene.setdefault(scene := normalize_name(scene).rstrip("/"), split)
                != split
            ):
                raise Sim2RealError(
                    f"{path} lists scene {scene!r} in both {split_by_scene[scene]} and {split}. "
                    "A scene belongs to one split, or held-out scores would be inflated."
                )
    return split_by_scene, set(scenes_by_split)


def find_listed_name(scene: str, names: Container[str]) -> str | None:
    """Return `scene`, or else its nearest parent directory, if it is among `names`."""
    while scene not in names and "/" in scene:
        scene = scene.rpartition("/")[0]
    return scene if scene in names else None


def derive_held_out_splits(
    train: list[Frame], requested: list[str], preassigned: Mapping[str, str]
) -> dict[str, list[Frame]]:
    """Take the `requested` splits out of `train`: whole sequences while they last, then segments.

    `preassigned` maps a scene to the split that it received in the other domain.
    """
    sequences = group_by_sequence(train, len(requested) + 1)
    frame_counts = Counter(sequences)
    ascending = sorted(frame_counts, key=lambda sequence: (frame_counts[sequence], sequence))
    if preassigned.get(ascending[-1], "train") != "train":
        preassigned = {}  # holding out the largest sequence would leave too few training frames
    split_by_sequence = {
        sequence: preassigned[frame.scene]
        for sequence, frame in zip(sequences, train, strict=True)
        if frame.scene in preassigned
    }
    unassigned = [sequence for sequence in ascending if sequence not in split_by_sequence]
    if sum(frame_counts[sequence] for sequence in unassigned[:-1]) < 2:  # too few for a split
        unassigned = unassigned[-1:]
    empty_splits = [split for split in requested if split not in split_by_sequence.values()]
    spare_count = len(unassigned) - ("train" not in split_by_sequence.values())  # keep the largest
    sequence_splits = empty_splits[max(0, len(empty_splits) - spare_count) :]  # test has priority
    min_frame_count = max(2, MIN_HELD_OUT_FRACTION * len(train))
    for index, split in enumerate(sequence_splits, start=1):
        reserved_count, frame_count = len(sequence_splits) - index, 0  # one for each later split
        while spare_count > reserved_count and frame_count < min_frame_count:
            sequence = unassigned.pop(0)
            split_by_sequence[sequence] = split
            frame_count += frame_counts[sequence]
            spare_count -= 1
    splits: dict[str, list[Frame]] = {split: [] for split in ("train", *requested)}
    for sequence, frame in zip(sequences, train, strict=True):
        splits.get(split_by_sequence.get(sequence, "train"), splits["train"]).append(frame)
    segment_splits = [split for split in empty_splits if split not in sequence_splits]
    return splits | split_sequence(splits["train"], segment_splits)


def split_sequence(frames: list[Frame], requested: list[str]) -> dict[str, list[Frame]]:
    """Cut train, then each `requested` split after a gap. Each segment becomes its own scene."""
    if not requested:
        return {}
    steps = assign_time_steps(frames)
    time_steps = natsorted(set(steps))
    length = max(2, round(SEGMENT_FRACTION * len(time_steps)))
    scenes = [frame.scene for frame in frames]
    has_scenes = len(set(zip(scenes, steps, strict=True))) > len(set(scenes))  # they are no times
    # Cameras that are not synchronized each add time steps of their own.
    longest = max(Counter((frame.scene, frame.view) for frame in frames).values())
    camera_count = max(1, len(time_steps) // longest) if has_scenes else 1
    gap = min(GAP_LENGTH * camera_count, max(1, len(time_steps) // 12))
    end = len(time_steps) - len(requested) * (gap + length)
    if end < 2:
        raise Sim2RealError(
            f"{len(time_steps)} frames of one sequence are too few to hold out "
            f"{' and '.join(requested)} with gaps between them. "
            f"That requires at least {2 + 3 * len(requested)}."
        )
    segments = {"train": time_steps[:end]}
    for split in requested:
        segments[split] = time_steps[end + gap : end + gap + length]
        end += gap + length
    splits = {}
    for split, segment in segments.items():
        members, span = set(segment), f"{segment[0]} to {segment[-1]}"
        splits[split] = [
            replace(frame, subdirectory=f"{(has_scenes and frame.scene) or 'frames'} {span}")
            for frame, step in zip(frames, steps, strict=True)
            if step in members
        ]
    return splits


def has_temporal_leakage(train: list[Frame], held_out: list[Frame]) -> bool:
    """Whether most held-out frames are adjacent to a training frame, as after a random split."""
    train_keys = {frame.key for frame in train}
    if any(frame.key in train_keys for frame in held_out):  # each split is numbered independently
        return False
    adjacent_count = sum(
        any((*frame.key[:-1], str(int(frame.number) + offset)) in train_keys for offset in (-1, 1))
        for frame in held_out
        if frame.number.isdecimal()
    )
    return adjacent_count > max(2, len(held_out) / 2)


def assign_sequence_indices(frames: list[Frame]) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's sequence index and time index, both from 0. Variants share both."""
    sequences = group_by_sequence(frames, MIN_BLOCK_COUNT)
    index_by_sequence = {name: index for index, name in enumerate(dict.fromkeys(sequences))}
    scenes = [frame.scene for frame in frames]
    if len(set(scenes)) == len(scenes):  # the prefixes are frame numbers, not scenes
        scenes = sequences
    counters: dict[tuple[str, str], Iterator[int]] = defaultdict(itertools.count)
    keys = np.array(
        [
            [index_by_sequence[sequence], next(counters[scene, frame.view])]
            for sequence, scene, frame in zip(sequences, scenes, frames, strict=True)
        ]
    )
    return keys[:, 0], np.unique(keys, axis=0, return_inverse=True)[1]


def count_blocks(sequence_indices: np.ndarray, time_indices: np.ndarray) -> int:
    """One block for each sequence or, with too few sequences, the cube root of the length."""
    block_count, length = sequence_indices.max() + 1, time_indices.max() + 1
    if block_count < MIN_BLOCK_COUNT:
        block_count = max(MIN_BLOCK_COUNT, round(length ** (1 / 3)))
    return min(block_count, MAX_BLOCK_COUNT, length)


def build_jackknife_masks(*frame_lists: list[Frame]) -> list[np.ndarray]:
    """For each list, return masks (1 + blocks, frames): all frames, then all but each block."""
    indices = [assign_sequence_indices(frames) for frames in frame_lists]
    block_count = min(itertools.starmap(count_blocks, indices))
    masks = []
    for sequence_indices, time_indices in indices:
        units = sequence_indices if sequence_indices.max() + 1 >= block_count else time_indices
        blocks = units * block_count // (units.max() + 1)
        masks.append(blocks != np.arange(-1, block_count)[:, None])
    return masks
