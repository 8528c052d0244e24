"""The frames of one domain, and an account of the files that are not among them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from sim2real_lib.data.naming import Frame, sort_frames
from sim2real_lib.streams.conventions import match_convention
from sim2real_lib.streams.scan import Stream, Tree, select_frame_streams

FRAMES_ADVICE = 'Name them in the data file or in splits.toml, as in `frames = "{}"`.'
SPLIT_DIRECTORY_PATTERN = re.compile(  # also train2017, train_extra, training and validation
    r"(?i)(?:^|/)(?:(train|test)(?:ing)?|(val)(?:id|idation)?)(?:20\d\d|_extra)?(?=/|$)"
)
MIN_NUMBERED_FRACTION = 0.8
STREAM_DIRECTORIES = {"images", "leftImg8bit", "rightImg8bit"}  # not part of a scene's name


@dataclass(frozen=True)
class Domain:
    frames: list[Frame]
    streams: list[Stream]  # that `frames` come from
    excluded_streams: list[Stream] = field(default_factory=list)
    ignored_paths: list[Path] = field(default_factory=list)  # hidden and system entries
    videos: dict[Path, Path] = field(default_factory=dict)  # extracted frames' directory -> video

    def select_frames(self, predicate: Callable[[Frame], bool], reason: str) -> Self:
        """Keep the frames that satisfy `predicate`, and record the others with `reason`."""
        frames = [frame for frame in self.frames if predicate(frame)]
        if len(frames) == len(self.frames):
            return self
        removed = {frame.path for frame in self.frames} - {frame.path for frame in frames}
        streams, excluded_streams = [], [*self.excluded_streams]
        for stream in self.streams:
            names = dict(zip(stream.file_names, stream.paths, strict=True))
            if retained_names := [name for name in names if names[name] not in removed]:
                streams.append(replace(stream, file_names=retained_names))
            if removed_names := [name for name in names if names[name] in removed]:
                excluded_streams.append(replace(stream, file_names=removed_names, reason=reason))
        return replace(self, frames=frames, streams=streams, excluded_streams=excluded_streams)


def read_domain(tree: Tree) -> Domain:
    """Take the color frames of `tree` or, if it has none, those of its videos."""
    listing = tree.listing
    ignored_paths = [tree.root / name for name in listing.hidden + listing.system]
    video_streams = [stream for stream in tree.other_streams if stream.kind == "video"]
    if video_streams and not tree.has_frames:
        domain = read_videos(video_streams)
    else:
        streams = select_frame_streams(tree, FRAMES_ADVICE)
        domain = Domain(parse_frames(streams), streams)
    selected = {id(stream) for stream in domain.streams}
    excluded_streams = [s for s in tree.streams + tree.other_streams if id(s) not in selected]
    domain = replace(domain, excluded_streams=excluded_streams, ignored_paths=ignored_paths)
    return remove_stream_directories(remove_stray_images(domain))


def remove_stray_images(domain: Domain) -> Domain:
    """Remove what lies beside a directory named images, and previews among numbered frames."""
    subdirectories = {f"/{frame.subdirectory}/" for frame in domain.frames}
    parents = tuple(
        name.partition("/images/")[0] + "/" for name in subdirectories if "/images/" in name
    )
    beside = {
        name for name in subdirectories if "/images/" not in name and name.startswith(parents)
    }
    reason = "beside a directory named images"
    domain = domain.select_frames(lambda frame: f"/{frame.subdirectory}/" not in beside, reason)
    numbered_count = sum(frame.number.isdecimal() for frame in domain.frames)
    if numbered_count < MIN_NUMBERED_FRACTION * len(domain.frames):
        return domain
    reason = "not numbered, as the frames are"
    return domain.select_frames(lambda f: any(map(str.isdecimal, f.number + f.prefix)), reason)


def remove_stream_directories(domain: Domain) -> Domain:
    scenes = {
        name: "/".join(part for part in name.split("/") if part not in STREAM_DIRECTORIES)
        for name in {frame.subdirectory for frame in domain.frames}
    }
    if all(name == scene for name, scene in scenes.items()):
        return domain
    frames = (replace(frame, subdirectory=scenes[frame.subdirectory]) for frame in domain.frames)
    return replace(domain, frames=sort_frames(frames))


def parse_frames(streams: Iterable[Stream]) -> list[Frame]:
    frames = []
    for stream in streams:
        convention, _ = match_convention(stream.file_names[0]) or (None, None)
        for path, name in zip(stream.paths, stream.file_names, strict=True):
            frames.append(Frame.from_name(path, name, convention))
    return sort_frames(frames)


def read_videos(streams: list[Stream]) -> Domain:
    """Each of several videos is a scene, named by its relative path."""
    from sim2real_lib.data.videos import extract_frames  # imports FFmpeg

    frames = []
    videos: dict[Path, Path] = {}
    names = {stream.root / name: name for stream in streams for name in stream.file_names}
    for video, name in names.items():
        directory = extract_frames(video)
        if videos.setdefault(directory, video) == video:  # a copy would leak into another split
            scene = name.rpartition(".")[0] + "/" if len(names) > 1 else ""
            frames += [Frame.from_name(p, scene + p.name) for p in directory.glob("[0-9]*.png")]
    return Domain(sort_frames(frames), streams, videos=videos)


def merge_domains(domains: Iterable[Domain]) -> Domain:
    merged = Domain([], [])
    for domain in domains:
        merged.frames.extend(domain.frames)
        merged.streams.extend(domain.streams)
        merged.excluded_streams.extend(domain.excluded_streams)
        merged.ignored_paths.extend(domain.ignored_paths)
        merged.videos.update(domain.videos)
    return merged


def parse_split_directories(frames: list[Frame]) -> list[Frame] | None:
    """Move a path part into `split`, if every frame has one and train is among them."""
    fields = {}
    for name in {frame.subdirectory for frame in frames}:
        if not (match := SPLIT_DIRECTORY_PATTERN.search(name)):
            return None
        subdirectory = (name[: match.start()] + name[match.end() :]).strip("/")
        fields[name] = subdirectory, (match[1] or match[2]).lower()
    if all(split != "train" for _, split in fields.values()):
        return None
    return [
        replace(
            frame, subdirectory=fields[frame.subdirectory][0], split=fields[frame.subdirectory][1]
        )
        for frame in frames
    ]
