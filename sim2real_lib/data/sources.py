"""The data file: a TOML file that says where the data lies, and how it is split."""

import glob
import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from sim2real_lib.data.classes import Classes
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import read_toml, validate_schema
from sim2real_lib.settings import Section
from sim2real_lib.streams.scan import Tree, scan_listing
from sim2real_lib.streams.tree import SYSTEM_ENTRY_PATTERN, list_directory

SPLITS_FILE = "splits.toml"
SPLITS_FILE_PATTERN = r"splits?\.toml(\.txt)?"  # Notepad appends .txt

Patterns = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]


class DataFile(Section):
    synthetic: Patterns = Field(default_factory=list)
    real: Patterns = Field(default_factory=list)
    extra_real: Patterns = Field(default_factory=list)
    labels: Patterns = Field(default_factory=list)
    labelled: Patterns = Field(default_factory=list)
    frames: Patterns = Field(default_factory=list)  # globs that override the detection of frames
    paired: bool | None = None
    train: list[str] | None = None
    val: list[str] | None = None
    test: list[str] | None = None
    classes: Classes = Field(default_factory=dict)


def read_data_file(path: Path) -> DataFile:
    """Return the defaults if `path` does not exist."""
    return validate_schema(DataFile, read_toml(path) if os.path.lexists(path) else {}, path)


def find_splits_file(directory: Path) -> Path:
    return find_entry(directory, SPLITS_FILE_PATTERN) or directory / SPLITS_FILE


def find_entry(directory: Path, pattern: str) -> Path | None:
    """Return the entry whose name matches `pattern` in any case, as macOS and Windows would."""
    matches = sorted(p for p in directory.iterdir() if re.fullmatch(pattern, p.name, re.IGNORECASE))
    if matches[1:]:
        raise Sim2RealError(f"Both {matches[0]} and {matches[1]} exist. Remove or rename one.")
    return matches[0] if matches else None


def scan_source(
    patterns: str | Sequence[str], directory: Path, frame_globs: Sequence[str] = ()
) -> Tree:
    """Scan the directories and files that `patterns` name, relative to `directory`.

    The tree's root is their common directory, up to the first wildcard.
    """
    roots, members = [], []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        root, paths = expand_pattern(pattern, directory.absolute())
        roots.append(root)
        members += paths
    return scan_listing(list_directory(Path(os.path.commonpath(roots)), members), frame_globs)


def expand_pattern(pattern: str, directory: Path) -> tuple[Path, list[Path]]:
    """Return the directory before any wildcard, and the matches. An existing path is no glob."""
    parts = Path(pattern).expanduser().parts
    is_literal = os.path.lexists(directory.joinpath(*parts))
    fixed_parts = parts if is_literal else [*takewhile(lambda p: glob.escape(p) == p, parts)]
    root = directory.joinpath(*fixed_parts)
    if ".." in root.parts:  # resolved up to the last `..`, so that later links keep their names
        index = len(root.parts) - root.parts[::-1].index("..")
        root = Path(*root.parts[:index]).resolve().joinpath(*root.parts[index:])
    if is_literal:
        return root if root.is_dir() else root.parent, [root]
    if len(fixed_parts) == len(parts):
        raise Sim2RealError(f"{root} does not exist. Relative paths count from {directory}.")
    names = glob.glob(str(Path(*parts[len(fixed_parts) :])), root_dir=root, recursive=True)  # noqa: PTH207
    paths = [
        root / name
        for name in sorted(names)
        if not any(map(SYSTEM_ENTRY_PATTERN.fullmatch, name.split("/")))
    ]
    if not paths:
        raise Sim2RealError(f"Nothing matches {pattern!r}. Relative paths count from {directory}.")
    return root, paths
