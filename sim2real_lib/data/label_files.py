"""Finding the label files of synthetic frames, and labelled real frames, without torch."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from sim2real_lib.data.classes import ClassValues, is_color
from sim2real_lib.data.label_matching import (
    Name,
    has_label_word,
    match_labels,
    parse_name,
    select_semantic_labels,
    split_component,
)
from sim2real_lib.data.manifest import Manifest
from sim2real_lib.data.naming import Frame, sort_frames
from sim2real_lib.data.sources import DataFile, scan_source
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import resolve_user_path
from sim2real_lib.images import IMAGE_SUFFIXES
from sim2real_lib.streams import Stream
from sim2real_lib.streams.conventions import match_convention
from sim2real_lib.streams.scan import get_suffix
from sim2real_lib.streams.tree import list_directory

LABELLED_DIRECTORIES = ("labelled", "data_semantics/training")  # the first that exists is used
# Cityscapes withholds the labels of its test split: its files mark only void regions.
WITHHELD_DIRECTORY = "/gtFine/test/"
MAX_SHARED_DEPTH = 4  # of the directories that two separate trees may have in common


@dataclass(frozen=True)
class LabelFiles:
    domain: str
    classes: Mapping[str, ClassValues]
    by_frame: dict[Path, Path] = field(default_factory=dict)
    label_sets: list[list[Path]] = field(default_factory=list)  # each has one scheme
    unmatched_frames: list[Path] = field(default_factory=list)
    unmatched_labels: list[Path] = field(default_factory=list)

    def list_frames(self) -> list[Frame]:
        """Return the frames that have labels, in natural order."""
        root, frames = find_common_directory({path.parent for path in self.by_frame}), []
        for path in self.by_frame:
            name = Path(os.path.relpath(path, root)).as_posix()
            convention, _ = match_convention(name) or (None, None)
            frames.append(Frame.from_name(path, name, convention))
        return sort_frames(frames)


def find_synthetic_labels(manifest: Manifest) -> LabelFiles:
    """Look in `labels` of the data file, or else in labels/, or else around the frames."""
    frames = [frame.path for split in manifest.splits.values() for frame in split.synthetic]
    streams, classes = manifest.streams["synthetic"], manifest.data_file.classes
    # Frames in no split take part, so that their labels are not matched to other frames.
    all_frames = list(dict.fromkeys([*frames, *list_paths(streams, "color", "gray")]))
    files = LabelFiles("synthetic", classes)
    if patterns := manifest.data_file.labels:
        trees = [scan_source(pattern, manifest.directory) for pattern in patterns]
        sources = [list_paths(t.streams, "labels") or list_paths(t.streams) for t in trees]
        root = find_common_directory(tree.root for tree in trees)
        files = match_sources(files, all_frames, sources, root)
        require_matches(files, frames, sources, f"labels = {patterns}")
    else:
        directory = manifest.directory / "labels"
        sources = [list_images(directory) if directory.is_dir() else []]
        files = match_sources(files, all_frames, sources)
        if not files.by_frame:
            labels = list_paths(streams, "labels")
            files = match_sources(files, all_frames, [labels])
            unlabelled = [path for path in frames if path not in files.by_frame]
            if nearby := find_nearby_labels(unlabelled, streams, manifest.directory, "synthetic"):
                files = match_sources(files, all_frames, [labels + nearby])
        if sources[0]:
            require_matches(files, frames, sources, str(directory))
    return replace(files, unmatched_frames=[path for path in frames if path not in files.by_frame])


def find_real_labels(manifest: Manifest, labelled: str = "") -> LabelFiles | None:
    """Look in `labelled` if it is not empty, or else where the data says. None if it has none."""
    base_directory, patterns = manifest.directory, manifest.data_file.labelled
    if labelled:
        base_directory, patterns = resolve_user_path("."), [labelled]
        if not resolve_user_path(labelled).is_dir() and not set("*?[") & set(labelled):
            raise Sim2RealError(f"{labelled} must be a directory of labelled frames.")
    existing = [name for name in LABELLED_DIRECTORIES if (base_directory / name).is_dir()]
    if not (patterns := patterns or existing[:1]):
        return None
    return find_labelled_frames(patterns, base_directory, manifest.data_file)


def find_labelled_frames(
    patterns: Sequence[str], base_directory: Path, data_file: DataFile
) -> LabelFiles:
    """Each pattern covers real frames, and their labels unless those are in a sibling tree."""
    frames, sources = [], []
    for pattern in patterns:
        streams = scan_source(pattern, base_directory, data_file.frames).streams
        paths = list_paths(streams, "color")
        labels = list_paths(streams, "labels") or find_nearby_labels(paths, streams, base_directory)
        if not (paths and labels):
            raise Sim2RealError(
                f"{base_directory / pattern} must be a directory of labelled frames, such as real/ "
                f"and labels/, but it has no {'labels' if paths else 'color frames'}."
            )
        frames += paths
        sources.append([path for path in labels if WITHHELD_DIRECTORY not in path.as_posix()])
    files = match_sources(LabelFiles("real", data_file.classes), frames, sources)
    require_matches(files, frames, sources, ", ".join(patterns))
    return files


def summarize_labels(manifest: Manifest, labelled: str = "") -> dict[str, Any]:
    """Return counts and paths for `sim2real pairs`, by domain. No label is decoded.

    Only the studies need labels, so an error is returned under "error" unless the user named them.
    """

    def summarize_domain(domain: str) -> dict[str, Any]:
        is_synthetic, files, error = domain == "synthetic", None, ""
        try:
            files = (
                find_synthetic_labels(manifest)
                if is_synthetic
                else find_real_labels(manifest, labelled)
            )
        except Sim2RealError as cause:
            data_file = manifest.data_file
            if data_file.labels if is_synthetic else data_file.labelled or labelled:
                raise
            error = str(cause)
        files = files or LabelFiles(domain, {})
        frame_count = len(files.by_frame) + len(files.unmatched_frames)
        if is_synthetic:
            frame_count = sum(len(split.synthetic) for split in manifest.splits.values())
        unmatched_paths = files.unmatched_frames + files.unmatched_labels
        unlabelled_count = frame_count if error else len(files.unmatched_frames)
        return {
            "labelled": frame_count - unlabelled_count,
            "unlabelled": unlabelled_count,
            "unmatched": [
                Path(os.path.relpath(path, manifest.directory)).as_posix()
                for path in (unmatched_paths if files.by_frame else [])
            ],
        } | ({"error": error} if error else {})

    return {domain: summarize_domain(domain) for domain in ("synthetic", "real")}


def list_paths(streams: Iterable[Stream], *kinds: str) -> list[Path]:
    """Return the paths of the streams of `kinds`, or of all streams."""
    return [
        path for stream in streams if stream.kind in kinds or not kinds for path in stream.paths
    ]


def list_images(directory: Path) -> list[Path]:
    paths = (directory / name for name in list_directory(directory).files)
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]


def find_nearby_labels(
    frames: list[Path], streams: list[Stream], base_directory: Path, domain: str = ""
) -> list[Path]:
    """Return label images beside `frames`, and in sibling trees: semseg/ for rgb/, and so on."""
    directories = {path.parent for path in frames}
    known_paths = set(list_paths(streams)) if frames else set()
    paths = [
        directory / name
        for directory in sorted(directories)
        for name in sorted(os.listdir(directory))  # noqa: PTH208 (a Path per file is too slow)
        if get_suffix(name) in IMAGE_SUFFIXES and not name.startswith(".")
        if has_label_word(split_component(name.rpartition(".")[0])[1])
    ]
    ancestors = {path for directory in directories for path in (directory, *directory.parents)}
    for ancestor in sorted(ancestors - {base_directory, *base_directory.parents}):
        tokens, content = split_component(ancestor.name, domain)
        for sibling in sorted(ancestor.parent.glob("[!.]*/")) if content else ():
            sibling_tokens, sibling_content = split_component(sibling.name)
            if sibling_tokens == tokens and has_label_word(sibling_content):
                paths += list_images(sibling) if sibling not in ancestors else []
    return [path for path in paths if path not in known_paths]


def match_sources(
    files: LabelFiles, frames: list[Path], sources: list[list[Path]], label_root: Path | None = None
) -> LabelFiles:
    """With `label_root`, the labels may be in a separate tree, which that directory contains."""
    frame_set = set(frames)
    source_indices = {
        path: index
        for index, paths in enumerate(sources)
        for path in paths
        if path not in frame_set
    }
    if not source_indices:
        return files
    frame_root = find_common_directory({path.parent for path in frames})
    common_root = find_common_directory({frame_root, *(path.parent for path in source_indices)})
    roots: list[tuple[Path, ...]] = [(common_root, common_root)]
    if label_root:  # the deepest roots come last, because they discard the most
        chains = ([root, *root.parents][MAX_SHARED_DEPTH::-1] for root in (frame_root, label_root))
        roots += product(*chains)
    prefers_colors = any(
        is_color(value)
        for values in files.classes.values()
        for value in getattr(values, files.domain) or ()
    )
    for index, (frame_base, label_base) in enumerate(roots):
        frame_names = parse_names(frames, frame_base, files.domain)
        label_names = parse_names(source_indices, label_base, files.domain)
        label_names = select_semantic_labels(frame_names, label_names)
        by_frame, unmatched = match_labels(frame_names, label_names, prefers_colors, index == 0)
        if by_frame:
            label_sets = defaultdict(list)
            for path in by_frame.values():
                label_sets[source_indices[path], label_names[path].content].append(path)
            unmatched_frames = [path for path in frames if path not in by_frame]
            return LabelFiles(
                files.domain,
                files.classes,
                by_frame,
                [*label_sets.values()],
                unmatched_frames,
                unmatched,
            )
    return files


def find_common_directory(directories: Iterable[Path]) -> Path:
    return Path(os.path.commonpath([os.path.abspath(path) for path in directories]))  # noqa: PTH100


def parse_names(paths: Iterable[Path], root: Path, domain: str) -> dict[Path, Name]:
    """Symbolic links are not resolved, because their own names say what they contain."""
    prefix = os.path.join(root, "")  # noqa: PTH118
    return {
        path: parse_name(os.path.abspath(path).removeprefix(prefix).replace(os.sep, "/"), domain)  # noqa: PTH100
        for path in paths
    }


def require_matches(
    files: LabelFiles, frames: list[Path], sources: list[list[Path]], description: str
) -> None:
    if not files.by_frame:
        example = next((f" Compare {frames[0]} with {paths[0]}." for paths in sources if paths), "")
        raise Sim2RealError(
            f"No frame has a counterpart in {description}.{example} A label has its frame's path, "
            "apart from words such as `rgb` and `labels`, and is no instance or depth map."
        )
