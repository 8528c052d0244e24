"""Deciding what each stream is, from a sample of its pixels, its name and the other streams."""

import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from sim2real_lib.images import MAX_DECODER_THREADS
from sim2real_lib.streams.conventions import (
    COLOR_WORDS,
    KIND_BY_WORD,
    Kind,
    get_kind_from_convention,
    get_kind_from_words,
    split_words,
)
from sim2real_lib.streams.grouping import select_samples
from sim2real_lib.streams.pixels import Appearance, inspect_image

SAMPLE_COUNTS = 3, 16  # the larger sample is taken if the smaller one disagrees
MAX_FULLY_SAMPLED_STREAMS = 32  # above this, one textured color image settles a stream
MIN_MAJORITY = 0.8  # a loading screen or a tunnel may look like a label map
NOUNS: dict[Kind, str] = {
    "labels": "label maps",
    "depth": "depth maps",
    "other": "other ground truth",
}


class Verdict(NamedTuple):
    kind: Kind = "color"
    reason: str = "color frames"


@dataclass
class Candidate:
    template: str
    file_names: list[str]
    verdict: Verdict | None = None  # if the stream alone settles it
    appearance: Appearance = Appearance("unreadable")  # noqa: RUF009 (it is immutable)
    words: frozenset[str] = frozenset()  # without those that every stream has
    sensor_words: frozenset[str] = frozenset()  # of the last path part that names a kind of image

    @property
    def kind_by_name(self) -> Kind | None:
        return get_kind_from_words(self.sensor_words)


def decide_kinds(root: Path, candidates: list[Candidate]) -> list[Verdict]:
    is_quick = len(candidates) > MAX_FULLY_SAMPLED_STREAMS
    with ThreadPoolExecutor(min(MAX_DECODER_THREADS, os.process_cpu_count() or 1)) as executor:
        list(executor.map(lambda candidate: inspect_stream(root, candidate, is_quick), candidates))
    assign_words(candidates)
    cameras = [
        candidate
        for candidate in candidates
        if candidate.appearance.content in ("color", "flat") and not candidate.kind_by_name
    ]
    # Comparing every stream with every camera would take quadratic time.
    textured = [camera for camera in cameras if camera.appearance.content == "color"]
    textured.sort(key=lambda camera: camera.appearance.texture)
    references = {len(camera.file_names): camera for camera in textured}.values()
    return [
        candidate.verdict or decide_kind(candidate, cameras, references) for candidate in candidates
    ]


def inspect_stream(root: Path, candidate: Candidate, is_quick: bool) -> None:
    """Set the candidate's appearance, or its verdict."""
    if known := get_kind_from_convention(candidate.file_names[0]):
        kind, dataset = known
        candidate.verdict = Verdict(kind, f"{NOUNS[kind]} of {dataset}")
        return
    for sample_count in (1, *SAMPLE_COUNTS) if is_quick else SAMPLE_COUNTS:
        names = select_samples(candidate.file_names, sample_count)
        samples = {name: inspect_image(root / name) for name in names}
        annotations = [name for name in names if samples[name].content in NOUNS]
        frames = [name for name in names if samples[name].content in ("color", "flat")]
        is_settled = samples[names[0]].content == "color" or sample_count > 1
        if is_settled and not (annotations and frames):
            break
    if max(len(annotations), len(frames)) < MIN_MAJORITY * len(annotations + frames):
        reason = f"{frames[0]} looks like a frame, but {annotations[0]} like ground truth"
        candidate.verdict = Verdict("ambiguous", reason)
        return
    # A detailed depth map looks gray, so gray images count only if they are the majority.
    gray = [name for name in names if samples[name].content == "gray" and not frames]
    majority = [samples[name] for name in max(annotations, frames, gray, key=len) or names]
    contents, textures, saturations = zip(*majority, strict=True)
    content = Counter(contents).most_common(1)[0][0]
    candidate.appearance = Appearance(content, median(textures), median(saturations))


def assign_words(candidates: list[Candidate]) -> None:
    words = {candidate.template: split_words(candidate.template) for candidate in candidates}
    common_words = frozenset.intersection(*words.values()) if len(words) > 1 else frozenset()
    for candidate in candidates:
        candidate.words = words[candidate.template] - common_words
        # In `traffic_flow/rgb/*.png`, rgb names the sensor, so flow is part of a scene's name.
        for part in candidate.template.rpartition(".")[0].split("/"):
            part_words = split_words(f"{part}.")
            if part_words & KIND_BY_WORD.keys():
                candidate.sensor_words = part_words - common_words
            elif part_words & COLOR_WORDS and "/" + part + "/" in f"/{candidate.template}":
                candidate.sensor_words = frozenset()


def decide_kind(
    candidate: Candidate, cameras: list[Candidate], references: Iterable[Candidate]
) -> Verdict:
    """`cameras` are color frames by their pixels and names; `references` are the most textured."""
    content, kind_by_name = candidate.appearance.content, candidate.kind_by_name
    if content in ("labels", "depth", "other"):
        kind = kind_by_name or content
        return Verdict(kind, f"{NOUNS[kind]}, by their pixels")
    if kind_by_name and (
        content in ("gray", "empty")
        or any(content == "flat" or is_named_after(candidate, camera) for camera in cameras)
    ):
        return Verdict(kind_by_name, f"{NOUNS[kind_by_name]}, by their name")
    if content == "empty" and cameras:
        return Verdict("other", "single-channel images of one value")
    if content == "gray" and cameras and len(candidate.file_names) > 1:
        return Verdict("gray", "grayscale, beside color frames")
    if content in ("color", "flat") and any(is_simpler(candidate, other) for other in references):
        reason = "untextured frames, or ground truth that was colored, compressed or resized"
        return Verdict("ambiguous", reason)
    return Verdict()


def is_named_after(candidate: Candidate, camera: Candidate) -> bool:
    """True for `mask/` beside `rgb/`, and `*_mask.png` beside `*.png`; not `gt_town/`, `town/`."""
    scene_words = candidate.words - KIND_BY_WORD.keys() - COLOR_WORDS
    if camera.words & COLOR_WORDS:
        return scene_words <= camera.words
    directories = (stream.template.rpartition("/")[0] for stream in (candidate, camera))
    return scene_words == camera.words and len(set(directories)) == 1


def is_simpler(candidate: Candidate, camera: Candidate) -> bool:
    """Whether `candidate` may be a map of what `camera` shows: smoother, and in stronger colors."""
    content, texture, saturation = candidate.appearance
    if len(candidate.file_names) == 1:
        return False
    if content == "flat" and candidate.template != camera.template:
        return True
    return (
        len(candidate.file_names) == len(camera.file_names)
        and texture <= 0.6 * camera.appearance.texture
        and saturation >= max(0.4, 1.5 * camera.appearance.saturation)
    )
