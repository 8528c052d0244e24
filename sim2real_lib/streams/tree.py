"""Listing every file of a directory tree."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import TEMPORARY_PREFIX

# What file managers, NAS systems and editors create: thumbnails, recycle bins and snapshots.
SYSTEM_ENTRY_PATTERN = re.compile(
    r"(?i)\._.*|\.DS_Store|__MACOSX|\.AppleDouble|\.Spotlight-V100|\.fseventsd|\.TemporaryItems"
    r"|(eh)?thumbs\.db|desktop\.ini|\.directory|\.thumbnails|\.@__thumb|@eaDir"
    r"|\$?recycle(\.bin|r|d)|[#@]recycle|\.Trash(es|-\d+)?|Network Trash Folder"
    r"|#snapshot|@Recently-Snapshot|System Volume Information|lost\+found|\.ipynb_checkpoints"
    rf"|{re.escape(TEMPORARY_PREFIX)}.*"
)


@dataclass
class Listing:
    """The entries below `root`, as relative POSIX paths."""

    root: Path
    files: list[str] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)  # files and directories, which are not entered
    system: list[str] = field(default_factory=list)  # likewise, for SYSTEM_ENTRY_PATTERN
    links: list[str] = field(default_factory=list)  # to a directory that is listed, or an ancestor


def list_directory(root: Path, members: Iterable[Path] = ()) -> Listing:
    """List `root`, or only its `members`. An unreadable directory or a dangling link is an error.

    Symbolic links are followed, unless that would repeat files or never end.
    """
    members = list(members)
    if not members:
        require_directory(root)
    listing, dangling_links = Listing(root), []
    visited = {member.resolve() for member in members or [root]}

    def visit_directory(prefix: str, ancestors: tuple[Path, ...]) -> None:
        try:
            with os.scandir(root / prefix) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError as error:
            raise Sim2RealError(
                f"The directory {root / prefix} cannot be read ({error.strerror}), so its files "
                "would be missing. Correct its permissions, or move it."
            ) from error
        for entry in entries:
            name = prefix + entry.name
            if SYSTEM_ENTRY_PATTERN.fullmatch(entry.name):
                listing.system.append(name)
            elif entry.name.startswith("."):
                listing.hidden.append(name)
            elif entry.is_symlink() and not Path(entry).exists():
                dangling_links.append(f"  {entry.path} -> {Path(entry).readlink()}")
            elif entry.is_file():
                listing.files.append(name)
            elif not entry.is_dir():  # a socket, a pipe or a device
                listing.system.append(name)
            elif not entry.is_symlink():
                listing.directories.append(name)
                visit_directory(f"{name}/", ancestors)
            elif is_redundant(target := Path(entry).resolve(), (root / prefix, *ancestors)):
                listing.links.append(name)
            else:
                listing.directories.append(name)
                visit_directory(f"{name}/", (*ancestors, root / prefix, target))

    def is_redundant(target: Path, ancestors: tuple[Path, ...]) -> bool:
        return any(map(target.is_relative_to, visited)) or any(
            ancestor.resolve().is_relative_to(target) for ancestor in ancestors
        )

    for member in members or [root]:
        name = member.relative_to(root).as_posix()
        if member.is_dir():
            visit_directory("" if member == root else f"{name}/", ())
        elif member.exists():
            listing.files.append(name)
        else:
            dangling_links.append(f"  {member} -> {member.readlink()}")
    if dangling_links:
        heading = "The targets of these links do not exist. Restore them, or remove the links:"
        raise Sim2RealError("\n".join([heading, *dangling_links]))
    listing.files = list(dict.fromkeys(listing.files))  # members may contain each other
    return listing


def require_directory(path: Path) -> None:
    if not path.is_dir():
        if path.exists():
            raise Sim2RealError(f"{path} is a file, but a directory of frames is required.")
        raise Sim2RealError(f"The directory {path} does not exist.")
