"""Parsing the scene, the view and the frame number from an image's relative path."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from natsort import natsorted

from sim2real_lib.files import normalize_name
from sim2real_lib.streams.conventions import Convention

type FrameKey = tuple[str, str, str, str]  # subdirectory, prefix, view, number

STEM_PATTERN = re.compile(r"(.*\d)[-_. ](\D+|(?i:cam|camera)\d\d?)")  # the frame, then its view
GLUED_PREFIX_PATTERN = re.compile(r"(\D+)(\d+)")


@dataclass(frozen=True)
class Frame:
    """`town/a_007_left.jpg` has subdirectory "town", prefix "a", number "7" and view "left"."""

    path: Path
    subdirectory: str
    prefix: str
    number: str
    view: str = ""  # a camera or a weather, where the name has one apart from the scene
    split: str = ""  # the split that the frame's directory names, if any

    @property
    def scene(self) -> str:
        return self.subdirectory or self.prefix

    @property
    def key(self) -> FrameKey:
        return self.subdirectory, self.prefix, self.view, self.number

    @classmethod
    def from_name(cls, path: Path, name: str, convention: Convention | None = None) -> Self:
        """Parse `name`, the POSIX path of `path` relative to its domain's directory."""
        name = normalize_name(name)
        subdirectory, _, file_name = name.rpartition("/")
        if convention and (match := convention.pattern.search(name)):
            groups = match.groupdict()
            scene = groups.get("scene", "").zfill(convention.scene_digits) or subdirectory
            view = "" if groups["view"] == convention.default_view else groups["view"] or ""
            return cls(path, scene, groups.get("prefix", ""), str(int(groups["number"])), view)
        stem, view = file_name.rpartition(".")[0], ""
        if match := STEM_PATTERN.fullmatch(stem):
            stem, view = match.groups()
        prefix, _, number = stem.rpartition("_")
        if not prefix and (match := GLUED_PREFIX_PATTERN.fullmatch(number)):
            prefix, number = match.groups()
        number = str(int(number)) if number.isdecimal() else number
        return cls(path, subdirectory, prefix, number, view)


def sort_frames(frames: Iterable[Frame]) -> list[Frame]:
    """Sort by key in natural order. Each distinct string is compared once, which is far faster."""
    frames = list(frames)
    texts = natsorted(sorted({text for frame in frames for text in frame.key}))
    ranks = {text: rank for rank, text in enumerate(texts)}
    return sorted(frames, key=lambda frame: [ranks[text] for text in frame.key])
