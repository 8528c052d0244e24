"""Deciding what `translate` writes for a directory, and first refusing what would lose data."""

import filecmp
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from natsort import natsorted

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import hash_files, normalize_name
from sim2real_lib.inference.image_files import Tag, read_tag
from sim2real_lib.streams.scan import (
    Stream,
    require_glob_matches,
    scan_listing,
    select_frame_streams,
)
from sim2real_lib.streams.tree import Listing, list_directory

FRAMES_ADVICE = "Name them, as in --frames '{}'."


@dataclass
class Job:
    source: Path
    target: Path
    stored_tag: Tag | None = None  # of the translation that is already at `target`
    source_hash: str = ""  # computed in advance only if `target` exists
    status: str = "new"


@dataclass
class Plan:
    """If the source holds more than frames, the output is a complete copy in the same formats."""

    frames: list[Job]
    copies: list[Job] = field(default_factory=list)
    copied_streams: list[Stream] = field(default_factory=list)
    directories: list[Path] = field(default_factory=list)  # including the empty ones
    links: dict[Path, str] = field(default_factory=dict)  # path -> what it points to


def plan_directory(
    source: Path, target: Path, overwrite: bool = False, frame_globs: Sequence[str] = ()
) -> Plan:
    if target.resolve() == source.resolve() or target.is_file():
        raise Sim2RealError(f"The output {target} must be a directory, and not the input's.")
    listing = list_directory(source)
    exclude_outputs(listing, target)
    tree = scan_listing(listing, frame_globs)
    require_glob_matches(frame_globs, tree.streams)
    frame_streams = select_frame_streams(tree, FRAMES_ADVICE)
    frame_names = natsorted(name for stream in frame_streams for name in stream.file_names)
    copied_streams = [s for s in tree.streams + tree.other_streams if s.kind != "color"]
    if not copied_streams:
        plan = Plan([Job(source / n, (target / n).with_suffix(".png")) for n in frame_names])
    else:
        names = [name for stream in copied_streams for name in stream.file_names]
        plan = Plan(
            [Job(source / name, target / name) for name in frame_names],
            [Job(source / name, target / name) for name in names + list_hidden_files(listing)],
            copied_streams,
            [target / name for name in listing.directories],
            {target / name: relocate_link(source / name, source) for name in listing.links},
        )
    jobs = plan.frames + plan.copies
    check_unique_targets(jobs)
    check_source_is_unchanged(jobs, listing, target)
    check_existing_targets(plan.frames, plan.copies, overwrite)
    return plan


def exclude_outputs(listing: Listing, target: Path) -> None:
    """If `target` lies inside the source, remove it and the other outputs there from `listing`."""
    root, resolved_target = listing.root, target.resolve()
    directories = listing.directories + listing.hidden
    targets = {name for name in directories if (root / name).resolve() == resolved_target}
    if not targets and not resolved_target.is_relative_to(root.resolve()):
        return
    tagged = {name: None for name in listing.files if read_tag(root / name)}
    originals = {PurePosixPath(n).with_suffix("") for n in listing.files if n not in tagged}
    # A directory is an output if it holds a translation under the relative name of an original.
    outputs = {
        str(parent)
        for path in map(PurePosixPath, tagged)
        for parent in path.parents[:-1]
        if path.relative_to(parent).with_suffix("") in originals
    }
    for prefix in targets:
        for name in listing.files:
            if name.startswith(f"{prefix}/") and name not in tagged:
                path, original = root / name, root / name.removeprefix(f"{prefix}/")
                is_copy = original.is_file() and (
                    prefix in outputs or filecmp.cmp(original, path, shallow=False)
                )
                if not is_copy and path.stat().st_size:
                    raise Sim2RealError(
                        f"{path} is not a translation, so {target} is a part of the input. "
                        "Choose another output."
                    )
    prefixes = tuple(f"{name}/" for name in targets | outputs)
    for names in (listing.files, listing.directories, listing.hidden, listing.links):
        names[:] = [name for name in names if not f"{name}/".startswith(prefixes)]


def list_hidden_files(listing: Listing) -> list[str]:
    paths = [listing.root / name for name in listing.hidden]
    paths += [inner_path for path in paths for inner_path in path.rglob("*")]
    return [path.relative_to(listing.root).as_posix() for path in paths if path.is_file()]


def relocate_link(link: Path, root: Path) -> str:
    """A link that stays inside `root` becomes relative, so that it stays inside the copy too."""
    if (destination := link.resolve()).is_relative_to(root.resolve()):
        return os.path.relpath(
            destination.relative_to(root.resolve()), link.parent.relative_to(root)
        )
    return str(destination)


def check_unique_targets(jobs: list[Job]) -> None:
    jobs_by_name: dict[str, Job] = {}
    for job in jobs:
        name = normalize_name(str(job.target)).casefold()  # as macOS and Windows compare paths
        if (other := jobs_by_name.setdefault(name, job)) is not job:
            raise Sim2RealError(
                f"{other.source} and {job.source} would both become {job.target}. "
                "Rename one of them."
            )


def check_source_is_unchanged(jobs: list[Job], listing: Listing, target: Path) -> None:
    """Raise if an output would be written among the inputs, by its path or through a link."""
    source_directories = {(listing.root / name).resolve() for name in ["", *listing.directories]}
    resolved_parents = {parent: parent.resolve() for parent in {job.target.parent for job in jobs}}
    resolved_target = target.resolve()
    for parent, resolved in resolved_parents.items():
        for ancestor in (resolved, *resolved.parents):
            if ancestor == resolved_target:
                break
            if ancestor in source_directories:
                raise Sim2RealError(
                    f"The output would replace the input, or add to it: {parent} lies in "
                    f"{ancestor}. Choose another output."
                )
            if ancestor.is_file():
                raise Sim2RealError(
                    f"{ancestor} is a file, but the output needs a directory there."
                )
    if linked_inputs := {job.source.resolve() for job in jobs if job.source.is_symlink()}:
        for job in jobs:
            if resolved_parents[job.target.parent] / job.target.name in linked_inputs:
                raise Sim2RealError(f"The output would replace the input {job.target}.")


def check_existing_targets(frames: list[Job], copies: list[Job], overwrite: bool) -> None:
    """Set the status of each job whose target exists. Raise if replacing one would lose data.

    A translation may be replaced if it has the same source. A few changed sources among unchanged
    ones are edits, but mostly changed sources are another sequence with the same file names.
    """

    def inspect_frame(job: Job) -> str | None:
        job.stored_tag, job.source_hash = read_tag(job.target), hash_files([job.source])
        return None if job.stored_tag else "is not a translation"

    def inspect_copy(job: Job) -> str | None:
        if not filecmp.cmp(job.source, job.target, shallow=False):
            return f"differs from {job.source}"
        job.status = "up to date"
        return None

    conflicts: list[tuple[Job, str]] = []
    for jobs, inspect in [(frames, inspect_frame), (copies, inspect_copy)]:
        existing = [job for job in jobs if job.target.exists()]
        for job in existing:
            job.status = "replaced"
            if job.target.is_dir():
                raise Sim2RealError(f"{job.target} is a directory, but the output is a file.")
        with ThreadPoolExecutor() as executor:
            causes = zip(existing, executor.map(inspect, existing), strict=True)
            conflicts += [
                (job, cause) for job, cause in causes if cause and job.target.stat().st_size
            ]
    tags = [(job, job.stored_tag) for job in frames if job.stored_tag]
    changed = [job for job, tag in tags if tag.source_hash != job.source_hash]
    if 2 * len(changed) > len(tags):
        conflicts += [(job, f"is not recorded as a translation of {job.source}") for job in changed]
    if conflicts and not overwrite:
        (job, cause), other_count = conflicts[0], len(conflicts) - 1
        others = f" {other_count:,} more files would be replaced too." if other_count else ""
        raise Sim2RealError(
            f"{job.target} exists, and {cause}.{others} Nothing was written. "
            "Choose another output, or add --overwrite."
        )
