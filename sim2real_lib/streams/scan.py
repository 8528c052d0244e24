"""Scanning a tree: its streams, and which of them are the frames."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate
from functools import cached_property
from itertools import chain
from pathlib import Path

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import IMAGE_SUFFIXES
from sim2real_lib.streams.conventions import VIDEO_SUFFIXES, Kind
from sim2real_lib.streams.grouping import group_names
from sim2real_lib.streams.kinds import Candidate, decide_kinds
from sim2real_lib.streams.tree import Listing, list_directory


@dataclass(frozen=True)
class Stream:
    root: Path
    name: str  # a glob, relative to `root`
    file_names: list[str]  # relative to `root`
    kind: Kind = "color"
    reason: str = "color frames"

    @cached_property
    def paths(self) -> list[Path]:
        return [self.root / name for name in self.file_names]


@dataclass(frozen=True)
class Tree:
    listing: Listing
    streams: list[Stream]  # of images
    other_streams: list[Stream]  # the other files, by suffix

    @property
    def root(self) -> Path:
        return self.listing.root

    @property
    def has_frames(self) -> bool:
        return any(stream.kind in ("color", "ambiguous") for stream in self.streams)

    @property
    def other_paths(self) -> list[Path]:
        return [path for stream in self.other_streams for path in stream.paths]


def scan_directory(root: Path, frame_globs: Sequence[str] = ()) -> Tree:
    return scan_listing(list_directory(root), frame_globs)


def scan_listing(listing: Listing, frame_globs: Sequence[str] = ()) -> Tree:
    """Classify every file. If any image matches `frame_globs`, exactly those are color frames."""
    root, image_names, names_by_suffix = listing.root, [], defaultdict(list)
    for name in listing.files:
        if (suffix := get_suffix(name)) in IMAGE_SUFFIXES:
            image_names.append(name)
        else:
            names_by_suffix[suffix].append(name)
    selected = {name: None for glob in frame_globs for name in match_glob(glob, root, image_names)}
    streams = classify_streams(root, [name for name in image_names if name not in selected])
    if selected:
        reason = "not among the frames that you named"
        streams = [
            replace(s, kind="other", reason=reason) if s.kind in ("color", "ambiguous") else s
            for s in streams
        ]
        streams[:0] = [
            Stream(root, template, [*chain(*group.values())], reason="named by you")
            for template, group in group_names(selected).items()
        ]
    other_streams = [
        Stream(root, f"*{suffix}" if names[1:] else names[0], names, "video", "video")
        if suffix in VIDEO_SUFFIXES
        else Stream(root, f"*{suffix}" if names[1:] else names[0], names, "other", "not an image")
        for suffix, names in names_by_suffix.items()
    ]
    return Tree(listing, streams, other_streams)


def get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 (a Path per file is too slow)


def match_glob(glob: str, root: Path, names: Iterable[str]) -> list[str]:
    """Return the `names` whose full paths end in `glob`, or lie below a directory that does."""
    tail = re.sub(r"^(\.?\.?/)+", "", str(Path(glob).expanduser()))
    pattern = re.compile(f"{translate(f'*/{tail}')}|{translate(f'*/{tail}/*')}")
    root_name = os.path.abspath(root)  # noqa: PTH100 (it removes `..` but keeps links)
    return [name for name in names if pattern.match(f"{root_name}/{name}")]


def require_glob_matches(frame_globs: Iterable[str], streams: list[Stream]) -> None:
    for glob in frame_globs:
        if not any(match_glob(glob, stream.root, stream.file_names) for stream in streams):
            names = ", ".join(f"{s.root.absolute().name}/{s.name}" for s in streams[:10])
            raise Sim2RealError(f"No image matches the frames {glob!r}. The streams are {names}.")


def classify_streams(root: Path, names: list[str]) -> list[Stream]:
    groups = [
        (glob, Candidate(template, file_names))
        for template, group in group_names(names).items()
        for glob, file_names in group.items()
    ]
    verdicts = decide_kinds(root, [candidate for _, candidate in groups])
    return merge_streams(
        (candidate.template, Stream(root, glob, candidate.file_names, *verdict))
        for (glob, candidate), verdict in zip(groups, verdicts, strict=True)
    )


def merge_streams(streams: Iterable[tuple[str, Stream]]) -> list[Stream]:
    """Join the streams of a template if they agree, and a directory's single files if they do."""
    by_template, merged = defaultdict(list), defaultdict(list)
    for template, stream in streams:
        by_template[template].append(stream)
    for template, group in by_template.items():
        is_uniform = len({(stream.kind, stream.reason) for stream in group}) == 1
        for stream in group:
            name = template if is_uniform and group[1:] else stream.name
            if len(group) == len(stream.file_names) == 1 and stream.kind == "color":
                directory, separator, _ = stream.file_names[0].rpartition("/")
                name = f"{directory}{separator}*{get_suffix(template)}"
            merged[name, stream.kind, stream.reason].append(stream)
    return [
        replace(group[0], name=name, file_names=[n for stream in group for n in stream.file_names])
        for (name, _, _), group in merged.items()
    ]


def select_frame_streams(tree: Tree, advice: str) -> list[Stream]:
    """Return the streams of color frames. In an error, a glob replaces `{}` in `advice`."""
    if not tree.streams:
        suffixes = " ".join(sorted(IMAGE_SUFFIXES))
        raise Sim2RealError(f"The directory {tree.root} contains no images ({suffixes}).")
    selected = [stream for stream in tree.streams if stream.kind == "color"]
    ambiguous = [stream for stream in tree.streams if stream.kind == "ambiguous"]
    if selected and not ambiguous:
        return selected
    candidates = selected + ambiguous or tree.streams
    problem = "It is unclear which files are the frames in" if ambiguous else "No frames are in"
    example = f"{tree.root.absolute().name}/{candidates[0].name}"
    raise Sim2RealError(
        "\n".join(
            [
                f"{problem} {tree.root}. The candidates are:",
                *(f"  {describe_stream(stream)}" for stream in candidates[:20]),
                f"Are some of them camera frames? {advice.format(example)}",
            ]
        )
    )


def describe_stream(stream: Stream) -> str:
    count = len(stream.file_names)
    return f"{stream.name} ({count:,} file{'s' * (count != 1)}): {stream.reason}"
