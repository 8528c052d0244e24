"""Matching frames to label images by path, without torch.

A frame and its label have the same path, apart from the words that name a file's content:
town/rgb/007.jpg matches town/semseg/7.png. Any other word or number may name a scene or a camera.
"""

import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import normalize_name

type Tokens = tuple[str, ...]


def compile_words(words: str) -> re.Pattern[str]:
    """Match any concatenation of `words`, such as "classgt", and their plurals."""
    return re.compile(rf"(?:(?:{'|'.join(words.split())})s?)+")


SEMANTIC_WORDS = "label semseg segmentation semantic segm seg sem classes class scenegt"
LABEL_WORDS = f"{SEMANTIC_WORDS} gt groundtruth ground truth annotation annot ann mask"
COLOR_WORDS = "rgb rgba color colour colorized colored palette cityscapes converted vis"
FRAME_WORDS = (
    f"{COLOR_WORDS} image img frame camera cam raw map id trainid coarsegt jpeg dir data rect"
)
SEMANTIC_PATTERN, COLOR_PATTERN = compile_words(SEMANTIC_WORDS), compile_words(COLOR_WORDS)
FRAME_PATTERN = compile_words(FRAME_WORDS)
CONTENT_PATTERN = compile_words(f"{LABEL_WORDS} {FRAME_WORDS}")
OTHER_ANNOTATION_PATTERN = re.compile(
    r"inst(ance.*)?|objects?|(panoptic|depth|disp|flow|normal|motion).*"
)
CAMERA_PATTERN = compile_words("left right front rear back top bottom side center centre")
AIRSIM_PATTERN = re.compile(r"(?<![^/])(img_[^/]+)_(\d\d?)_(\d{16,})$")
MAX_AIRSIM_DELAY = 500_000_000  # nanoseconds
REWRITES = (  # dataset-specific names that contain digits, or words of no fixed meaning
    (re.compile(r"leftImg8bit"), "img"),
    (re.compile(r"gtFine"), "gt"),
    (re.compile(r"gtCoarse"), "gt_coarsegt"),
    (re.compile(r"(?i)train_?ids?\b"), "_trainid"),
    (re.compile(r"(?<=[a-z])annot$"), "_annot"),  # CamVid
    (re.compile(r"^100?k$"), "image"),  # BDD100K
    (re.compile(r"^image_0?2$"), "image"),  # KITTI labels only its left camera
    (re.compile(r"^(RGB|SemanticSegmentation)[\da-f]{8}(-[\da-f]+){4}$"), r"\1"),  # Unity's UUIDs
    (re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})"), "_"),
)


class Name(NamedTuple):
    """A path's tokens, without those that name its content."""

    directory: Tokens
    stem: Tokens
    directory_content: Tokens
    stem_content: Tokens

    @property
    def tokens(self) -> Tokens:
        return self.directory + self.stem

    @property
    def content(self) -> Tokens:
        return self.directory_content + self.stem_content


@lru_cache(4096)
def split_component(component: str, domain: str = "") -> tuple[Tokens, Tokens]:
    """Return the tokens of a file or directory name: those that identify a frame, and the rest."""
    if component.isdecimal():
        return (str(int(component)),), ()
    if match := AIRSIM_PATTERN.match(component):
        content = {"0": "rgb", "5": "seg"}.get(match[2], "depth")  # by ImageType
        component = f"{match[1]}_{content}_{match[3]}"
    for pattern, replacement in REWRITES:
        component = pattern.sub(replacement, component)
    tokens: list[str] = []
    content_tokens: list[str] = []
    for token in re.findall(r"[^\W\d_]+|\d+", normalize_name(component).casefold()):
        if token.isdecimal():
            tokens.append(str(int(token)))
        else:
            (content_tokens if token == domain or is_content_word(token) else tokens).append(token)
    return tuple(tokens), tuple(content_tokens)


@lru_cache(4096)
def is_content_word(word: str) -> bool:
    return bool(CONTENT_PATTERN.fullmatch(word))


def parse_name(relative_path: str, domain: str = "") -> Name:
    *directories, file_name = relative_path.split("/")
    parts = [split_component(directory, domain) for directory in directories]
    stem, stem_content = split_component(file_name.rpartition(".")[0], domain)
    directory, directory_content = (sum((part[i] for part in parts), ()) for i in (0, 1))
    return Name(directory, stem, directory_content, stem_content)


def has_label_word(content: Tokens) -> bool:
    return any(is_content_word(word) and not FRAME_PATTERN.fullmatch(word) for word in content)


def rank_label(name: Name, prefers_colors: bool) -> tuple[object, ...]:
    """Among the encodings of one annotation, the lowest rank is read."""
    return (
        "coarsegt" in name.content,
        any(map(COLOR_PATTERN.fullmatch, name.content)) != prefers_colors,
        "trainid" in name.content,
        not any(map(SEMANTIC_PATTERN.fullmatch, name.content)),
        name.content,
    )


def select_semantic_labels(
    frames: Mapping[Path, Name], labels: Mapping[Path, Name]
) -> dict[Path, Name]:
    """Drop instance, panoptic and depth maps. A word that frames have too names a scene."""
    words = collect_tokens(labels) - collect_tokens(frames)
    excluded_words = set(filter(OTHER_ANNOTATION_PATTERN.fullmatch, words))
    return {path: name for path, name in labels.items() if excluded_words.isdisjoint(name.tokens)}


def collect_tokens(names: Mapping[Path, Name]) -> set[str]:
    return {token for name in names.values() for token in name.tokens}


def iter_key_functions(
    frames: Mapping[Path, Name], labels: Mapping[Path, Name], is_same_tree: bool
) -> Iterator[Callable[[Name], Tokens]]:
    """Yield the strict key, then keys for trees that name their content with unknown words."""
    yield lambda name: name.tokens
    unshared_words = {
        token
        for token in collect_tokens(frames) ^ collect_tokens(labels)
        if not token.isdecimal() and not CAMERA_PATTERN.fullmatch(token)
    }

    def drop_unshared_words(name: Name) -> Tokens:
        directory, stem = name.directory, name.stem
        if is_same_tree and not name.content:
            directory = tuple(token for token in directory if token not in unshared_words)
        if not name.stem_content:
            stem = tuple(token for token in stem if token not in unshared_words)
        return directory + stem

    yield drop_unshared_words
    if any(all(len(name.stem) == 1 for name in names.values()) for names in (frames, labels)):
        yield lambda name: (
            *name.directory,
            *filter(CAMERA_PATTERN.fullmatch, name.stem),
            *name.stem[-1:],
        )


def match_labels(
    frames: Mapping[Path, Name],
    labels: Mapping[Path, Name],
    prefers_colors: bool = False,
    is_same_tree: bool = True,
) -> tuple[dict[Path, Path], list[Path]]:
    """Return each frame's label, and the labels of no frame, in one encoding each."""
    labels = synchronize_airsim_labels(frames, labels)
    for pass_index, get_key in enumerate(iter_key_functions(frames, labels, is_same_tree)):
        labels_by_key = defaultdict(list)
        for path, name in labels.items():
            labels_by_key[get_key(name)].append(path)
        keys = {path: get_key(name) for path, name in frames.items()}
        if pass_index:  # a dropped word that distinguishes two frames names a scene
            counts = Counter(keys.values())
            keys = {path: key for path, key in keys.items() if counts[key] == 1}
        if labels_by_key.keys().isdisjoint(keys.values()):
            continue
        for paths in labels_by_key.values():
            if paths[1:]:
                paths.sort(key=lambda path: rank_label(labels[path], prefers_colors))
        matches = {}
        for frame, key in keys.items():
            if key in labels_by_key:
                matches[frame], *others = labels_by_key[key]
                if others and labels[others[0]].content == labels[matches[frame]].content:
                    raise Sim2RealError(
                        f"Both {matches[frame]} and {others[0]} could be the label of {frame}. "
                        "Remove one, or select the other with `labels` in a TOML file."
                    )
        used_keys = set(keys.values())
        return matches, [paths[0] for key, paths in labels_by_key.items() if key not in used_keys]
    return {}, list(labels)


def synchronize_airsim_labels(
    frames: Mapping[Path, Name], labels: Mapping[Path, Name]
) -> dict[Path, Name]:
    """AirSim names each image by the time at which it is saved. Give labels their frames' times."""

    def group_by_camera(names: Mapping[Path, Name]) -> dict[Tokens, dict[int, Path]]:
        cameras: dict[Tokens, dict[int, Path]] = defaultdict(dict)
        for path, name in names.items():
            if "img" in name.stem_content and AIRSIM_PATTERN.match(path.stem):
                cameras[name.tokens[:-1]][int(name.stem[-1])] = path
        return cameras

    synchronized, label_cameras = dict(labels), group_by_camera(labels)
    for camera, frame_times in group_by_camera(frames).items() if label_cameras else ():
        paths = label_cameras[camera]
        for label_time, frame_time in match_times(sorted(paths), sorted(frame_times)):
            name = labels[path := paths[label_time]]
            if abs(label_time - frame_time) <= MAX_AIRSIM_DELAY:
                synchronized[path] = name._replace(stem=(*name.stem[:-1], str(frame_time)))
    return synchronized


def match_times(label_times: list[int], frame_times: list[int]) -> Iterator[tuple[int, int]]:
    """Pair in order if the two lists alternate, and otherwise within a quarter of a period."""
    indices = [bisect(frame_times, time) for time in label_times]
    if indices in (list(range(start, start + len(frame_times))) for start in (0, 1)):
        yield from zip(label_times, frame_times, strict=True)
        return
    intervals = ([b - a for a, b in pairwise(times)] for times in (label_times, frame_times))
    period = min((median(values) for values in intervals if values), default=0)
    for time, index in zip(label_times, indices, strict=True):
        for frame_time in frame_times[max(0, index - 1) : index + 1]:
            if abs(frame_time - time) <= period / 4:
                yield time, frame_time
