"""The manifest: the frames of a dataset, whether they are paired, and the split of each."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from sim2real_lib.data.builtin import BUILTIN_DATASETS
from sim2real_lib.data.domains import Domain, merge_domains, parse_split_directories, read_domain
from sim2real_lib.data.download import extract_local_archives
from sim2real_lib.data.layouts import DOMAINS, LAYOUTS, SPLITS, detect_layout
from sim2real_lib.data.naming import Frame, sort_frames
from sim2real_lib.data.pairing import UNPAIRED_ADVICE, pair_frames
from sim2real_lib.data.sources import DataFile, find_splits_file, read_data_file, scan_source
from sim2real_lib.data.splits import (
    derive_held_out_splits,
    find_listed_name,
    has_temporal_leakage,
    read_scene_splits,
)
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import resolve_user_path
from sim2real_lib.settings import Settings
from sim2real_lib.streams.scan import Stream, require_glob_matches


class Split(NamedTuple):
    synthetic: list[Frame]
    real: list[Frame]  # aligned by index with `synthetic` if the data is paired


@dataclass(frozen=True)
class Manifest:
    data_file_path: Path  # it need not exist; relative paths count from its directory
    data_file: DataFile
    domains: dict[str, Domain]  # every frame that was found, including those in no split
    splits: dict[str, Split]
    paired: bool
    unmatched_paths: list[Path]  # images without a counterpart
    unassigned_scenes: dict[str, int]  # the frame count of each scene that is in no split
    notes: list[str]  # automatic choices and warnings, for the terminal and the article

    @property
    def directory(self) -> Path:
        return self.data_file_path.parent

    @property
    def is_pairing_declared(self) -> bool:
        return self.data_file.paired is not None

    @property
    def streams(self) -> dict[str, list[Stream]]:
        return {name: d.streams + d.excluded_streams for name, d in self.domains.items()}

    @property
    def paths(self) -> list[Path]:
        """For each split in turn, its synthetic paths and then its real paths."""
        return [
            frame.path for split in self.splits.values() for frames in split for frame in frames
        ]

    def format_paths(self, paths: list[Path]) -> list[str]:
        """Return `paths` relative to the data. A video's frame is `drive.mp4/000007.png`."""
        videos = {key: video for d in self.domains.values() for key, video in d.videos.items()}
        parents = [path.parent for path in paths]
        names = {p: os.path.relpath(videos.get(p, p), self.directory) for p in set(parents)}
        return [
            f"{names[parent]}/{path.name}".removeprefix("./")
            for parent, path in zip(parents, paths, strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        unmatched = self.format_paths(self.unmatched_paths)
        return {
            "paired": self.paired,
            "splits": {name: len(split.synthetic) for name, split in self.splits.items()},
            "real_frames": {name: len(split.real) for name, split in self.splits.items()},
            "scenes": {
                name: list(dict.fromkeys(frame.scene or name for frame in synthetic + real))
                for name, (synthetic, real) in self.splits.items()
            },
            "left_out": {"unmatched": unmatched, "scenes_in_no_split": self.unassigned_scenes},
            "notes": self.notes,
        }


def is_builtin_dataset(data: str) -> bool:
    return data in BUILTIN_DATASETS


def get_dataset_name(data: str) -> str:
    path = resolve_user_path(data).resolve()
    return data if is_builtin_dataset(data) else path.stem if path.is_file() else path.name


def open_dataset(data: str, settings: Settings, output_directory: Path) -> Manifest:
    """Return the manifest of `data`: a built-in dataset's name, a directory or a data file."""
    return read_manifest(resolve_data_path(data, settings, output_directory))


def resolve_data_path(data: str, settings: Settings, output_directory: Path) -> Path:
    """Render, download or extract `data` if necessary, and return its directory or data file."""
    if is_builtin_dataset(data):
        return BUILTIN_DATASETS[data](settings, output_directory)
    return extract_local_archives(resolve_user_path(data))


def read_manifest(path: Path) -> Manifest:
    """Find the frames of a directory or a data file, pair them and assign them to splits."""
    if not path.exists():
        raise Sim2RealError(
            f"The data {path} does not exist. Specify "
            f"{', '.join(f'`{name}`' for name in BUILTIN_DATASETS)}, "
            "a directory that contains synthetic/ and real/, or a TOML file that names them."
        )
    data_file_path = find_splits_file(path) if path.is_dir() else path
    data_file, directory = read_data_file(data_file_path), data_file_path.parent
    split_by_name, listed_splits = read_scene_splits(data_file, data_file_path)
    layout = detect_layout(directory, data_file)
    synthetic, real = layout.find_domains(directory, data_file)
    if not (data_file.labelled or data_file.extra_real):  # `frames` may be meant for those
        require_glob_matches(data_file.frames, synthetic.streams + real.streams)
    paired = data_file.paired
    if paired is None:  # a video's frames have no names by which images could match them
        paired = layout.paired and bool(synthetic.videos) == bool(real.videos)
    layout = next((other for other in LAYOUTS if other.matches_domains(synthetic, real)), layout)
    synthetic, real = layout.select_frames(synthetic, real)
    if paired:
        synthetic, real = select_shared_views(synthetic, real), select_shared_views(real, synthetic)

    splits = group_by_split(synthetic.frames, real.frames, paired or bool(listed_splits))
    unmatched_paths, notes = [], []
    if paired:
        for name, split in splits.items():
            if not all(split):
                parent = (split.synthetic or split.real)[0].path.parent
                raise Sim2RealError(
                    f"{parent} has frames, but the other domain has none for {name}."
                )
            *pairs, paths = pair_frames(*split, UNPAIRED_ADVICE.format(data_file_path))
            splits[name] = Split(*pairs)
            unmatched_paths += paths

    merged = merge_splits(list(splits.values()))
    counted_frames = merged.synthetic if paired else merged.synthetic + merged.real
    frame_counts = Counter(frame.scene for frame in counted_frames)
    found_names = {find_listed_name(scene, split_by_name) for scene in frame_counts}
    for name, split_name in split_by_name.items():
        if name not in found_names:
            raise Sim2RealError(
                f"{data_file_path} lists scene {name!r} under {split_name}, but that scene has no "
                f"{'pairs' if paired else 'frames'}. "
                f"Available scenes: {', '.join(map(repr, frame_counts))}."
            )
    if paired and (missing_pairs := layout.describe_missing_pairs(frame_counts)):
        notes.append(f"This is not the experiment's full data: {missing_pairs}.")
    if layout.default_splits and not listed_splits:
        split_by_name, listed_splits = dict(layout.default_splits), set(SPLITS)
    split_by_scene = {
        scene: split_by_name[listed_name]
        for scene in frame_counts
        if (listed_name := find_listed_name(scene, split_by_name)) is not None
    }

    if listed_splits:
        splits = {name: select_split(merged, split_by_scene, name) for name in listed_splits}
    elif paired and any(
        has_temporal_leakage(splits["train"].synthetic, split.synthetic)
        for name, split in splits.items()
        if name != "train"
    ):
        notes.append(
            "The split directories put adjacent frames in different splits, so they are not used."
        )
        splits = {"train": merged}
    splits = {name: splits.get(name, Split([], [])) for name in SPLITS}
    if all(splits["train"]):
        splits, derivation_notes = derive_missing_splits(splits, listed_splits)
        notes += derivation_notes
    for name, split in splits.items():
        if (count := min(map(len, split))) < 2:
            raise Sim2RealError(
                f"The {name} split of {path} {'has only one frame' if count else 'is empty'}, "
                f"but it requires two in each domain. Assign it a scene in {data_file_path}. "
                + " ".join(notes)
            )
    if data_file.extra_real:
        if paired:
            raise Sim2RealError(
                f"{data_file_path} has extra_real, whose frames have no counterparts. "
                "Add `paired = false`, or remove it."
            )
        extra = read_extra_domain(data_file, directory, real)
        splits["train"].real.extend(extra.frames)
        real = merge_domains([real, extra])
    return Manifest(
        data_file_path=data_file_path,
        data_file=data_file,
        domains=dict(zip(DOMAINS, (synthetic, real), strict=True)),
        splits=splits,
        paired=paired,
        unmatched_paths=unmatched_paths,
        unassigned_scenes={
            scene: count
            for scene, count in frame_counts.items()
            if listed_splits and scene not in split_by_scene
        },
        notes=notes,
    )


def select_shared_views(domain: Domain, other: Domain) -> Domain:
    views = {frame.view for frame in domain.frames} & {frame.view for frame in other.frames}
    reason = "a camera or a weather that the other domain does not have"
    return domain.select_frames(lambda frame: frame.view in views, reason) if views else domain


def read_extra_domain(data_file: DataFile, directory: Path, real: Domain) -> Domain:
    """Read `extra_real`, without the frames of `real`: those may be held out."""
    real_paths = {frame.path.resolve() for frame in real.frames}
    extra = read_domain(scan_source(data_file.extra_real, directory, data_file.frames))
    extra = extra.select_frames(lambda f: f.path.resolve() not in real_paths, "also part of `real`")
    frames = [replace(f, subdirectory=f"extra/{f.subdirectory}".strip("/")) for f in extra.frames]
    return replace(extra, frames=frames)


def group_by_split(synthetic: list[Frame], real: list[Frame], jointly: bool) -> dict[str, Split]:
    """Group by the split that each frame's directory names. Frames without one count as train.

    With `jointly`, split directories count only if both domains have them.
    """
    domains = synthetic, real
    parsed = [None if frames[0].split else parse_split_directories(frames) for frames in domains]
    splits = {name: Split([], []) for name in SPLITS}
    for index, frames in enumerate(domains):
        for frame in (parsed[index] if all(parsed) or not jointly else None) or frames:
            splits[frame.split or "train"][index].append(frame)
    return {name: split for name, split in splits.items() if any(split)}


def merge_splits(splits: list[Split]) -> Split:
    return Split(
        sort_frames(frame for split in splits for frame in split.synthetic),
        sort_frames(frame for split in splits for frame in split.real),
    )


def select_split(merged: Split, split_by_scene: dict[str, str], name: str) -> Split:
    return Split._make(
        [frame for frame in frames if split_by_scene.get(frame.scene) == name] for frames in merged
    )


def derive_missing_splits(
    splits: dict[str, Split], listed_splits: set[str]
) -> tuple[dict[str, Split], list[str]]:
    """Fill each domain's empty, unlisted splits from its train split. Also return a note.

    A scene of both domains gets one split, which keeps pairs aligned.
    """
    domains, derived_names = [], set()
    split_by_scene: dict[str, str] = {}
    for index in range(len(DOMAINS)):
        domain = {name: split[index] for name, split in splits.items()}
        if requested := [name for name in SPLITS if not (domain[name] or name in listed_splits)]:
            derived = derive_held_out_splits(domain["train"], requested, split_by_scene)
            split_by_scene = {f.scene: name for name, frames in derived.items() for f in frames}
            domain |= derived
        domains.append(domain)
        derived_names.update(requested)
    result = {name: Split._make(domain[name] for domain in domains) for name in SPLITS}
    if not derived_names:
        return result, []
    strategy = "whole scenes"
    before, after = (sum(sum(map(len, split)) for split in s.values()) for s in (splits, result))
    if after < before:
        strategy = (
            f"segments of a sequence, and excluded {before - after} images in the gaps between them"
        )
    names = " and ".join(name for name in SPLITS if name in derived_names)
    return result, [f"No scenes are listed for {names}, so we held out {strategy}."]
