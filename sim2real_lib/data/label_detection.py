"""Choosing the scheme of a set of label images, from a sample of their pixels.

Most schemes use the same small ids, so an id alone identifies none. Each scheme is scored by how
much of the sample it reads as a street scene: frequent classes, with the sky above the road.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sim2real_lib.data.classes import CLASSES, IGNORED, LabelValue
from sim2real_lib.data.label_pixels import LabelImage, decode_label_images, find_distinct_values
from sim2real_lib.data.label_schemes import (
    DEFAULT_SCHEME,
    FALLBACK_CLASSES,
    SCHEMES,
    LabelScheme,
    normalize_class_name,
)

SAMPLE_COUNT = 32
SAMPLE_SIZE = 48, 64
# What a pixel adds to a scheme's score in the top, middle and bottom third of the image. A class
# that is not listed adds 0, and "" is a value that the scheme does not define.
CLASS_WEIGHTS = {
    "sky": (1, 1, 0),
    **dict.fromkeys(("road", "sidewalk", "terrain", "car"), (0, 1, 1)),
    **dict.fromkeys(("building", "vegetation"), (1, 1, 1)),
    "unlabeled": (0.5, 0.5, 0.5),
    "": (-1, -1, -1),
}
DATASET_BONUS = 0.5  # only the scheme's dataset has such paths, or 16-bit RGB
ENCODING_BONUS = 0.2  # the ids are stored as the scheme's dataset stores them
GEOMETRY_PENALTY = 0.2  # for no sky, or a bottom third that is not mostly road
MIN_SCORE = 0.7
MIN_MARGIN = 0.1  # over every scheme that reads the pixels as other classes
MIN_CLASS_COUNT = 4  # of CLASSES: a user's own few ids may agree with a scheme by chance
MAX_OWN_ID = 11  # the shortest scheme, CARLA's first, ends at 12
MIN_DEFINED_FRACTION = 0.95  # of the colors: those agree with a scheme only by design
MAX_CONFLICT_FRACTION = 0.01

type Histogram = dict[LabelValue, np.ndarray]  # fractions of all pixels, by third of the image


@dataclass(frozen=True)
class LabelSample:
    paths: list[Path]
    images: list[LabelImage]

    def get_pixels(self, view: str) -> np.ndarray | None:
        """Return (N, H, W), or None unless every image has `view`."""
        if all(view in image.views for image in self.images):
            return np.stack([image.views[view] for image in self.images])
        return None

    def compute_histogram(self, view: str) -> Histogram:
        if (pixels := self.get_pixels(view)) is None:
            return {}
        values, indices = find_distinct_values(pixels, view)
        thirds = np.split(indices, 3, axis=1)
        counts = np.stack([np.bincount(third.ravel(), minlength=len(values)) for third in thirds])
        return dict(zip(values, counts.T / pixels.size, strict=True))


class Candidate(NamedTuple):
    scheme: LabelScheme
    view: str
    score: float


def read_label_sample(paths: Sequence[Path]) -> LabelSample:
    indices = np.unique(np.linspace(0, len(paths) - 1, SAMPLE_COUNT).astype(int))
    images: dict[int, LabelImage] = {}
    paths = [paths[index] for index in indices]
    decode_label_images(paths, SAMPLE_SIZE, images.__setitem__)
    return LabelSample(paths, [images[index] for index in range(len(paths))])


def get_class_name(scheme: LabelScheme, value: LabelValue) -> str:
    name = scheme.class_names.get(value, "unlabeled" if value == IGNORED else "")
    name = normalize_class_name(name)
    return FALLBACK_CLASSES.get(name, name)


def score_colors(scheme: LabelScheme, histogram: Histogram) -> float | None:
    """Return the fraction of the pixels in a class of `scheme`, or None if it does not fit."""
    names = {value: get_class_name(scheme, value) for value in histogram}
    fractions = {v: histogram[v].sum() for v, name in names.items() if name != "unlabeled"}
    defined_fraction = sum(fraction for value, fraction in fractions.items() if names[value])
    is_defined = defined_fraction >= MIN_DEFINED_FRACTION * sum(fractions.values())
    return defined_fraction if is_defined and len({*CLASSES} & {*names.values()}) > 1 else None


def score_ids(scheme: LabelScheme, sample: LabelSample, histogram: Histogram) -> float | None:
    """Return how well `scheme` reads the ids as a street scene, or None if it does not fit."""
    fractions: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for value, fraction in histogram.items():
        fractions[get_class_name(scheme, value)] += fraction
    score = sum(float(f @ CLASS_WEIGHTS.get(name, (0, 0, 0))) for name, f in fractions.items())
    encodings = {image.encoding for image in sample.images} - {"color"} or {"gray"}
    score += ENCODING_BONUS * (scheme.encoding in encodings)
    paths = (path.absolute().as_posix() for path in sample.paths)
    has_path = bool(scheme.path_pattern) and all(re.search(scheme.path_pattern, p) for p in paths)
    if evidence_count := has_path + (encodings == {scheme.encoding} == {"16-bit RGB"}):
        score += DATASET_BONUS * evidence_count
    elif scheme is DEFAULT_SCHEME:  # other schemes have frequent classes at 7, 8, 11 and 22 too
        if fractions.keys().isdisjoint({"vegetation", "sky", "car"}):
            return None
        score -= GEOMETRY_PENALTY * ("road" not in fractions)
    elif len(fractions.keys() & {*CLASSES}) < MIN_CLASS_COUNT or is_short_range(histogram):
        return None
    elif "sky" not in fractions or max(fractions, key=lambda n: fractions[n][-1]) != "road":
        score -= GEOMETRY_PENALTY
    return score if score >= MIN_SCORE else None


def is_short_range(histogram: Histogram) -> bool:
    """Whether the ids count from 0 or 1 to less than any scheme does, as a user's own would."""
    ids = [int(value) for value in histogram if value != IGNORED]
    return max(ids) <= min(len(ids), MAX_OWN_ID)


def has_conflict(
    sample: LabelSample, first: Candidate, second: Candidate, scored_names: Collection[str]
) -> bool:
    """Whether the candidates read the same pixels as different classes, of which one is scored."""
    names = []
    for scheme, view, _ in (first, second):
        values, indices = find_distinct_values(np.asarray(sample.get_pixels(view)), view)
        names.append(np.array([get_class_name(scheme, value) for value in values])[indices])
    differs = (names[0] != names[1]) & (names[0] != "") & (names[1] != "")
    is_scored = np.isin(names, [FALLBACK_CLASSES.get(name, name) for name in scored_names]).any(0)
    return bool((differs & is_scored).mean() > MAX_CONFLICT_FRACTION)


def detect_schemes(sample: LabelSample, scored_names: Collection[str]) -> list[Candidate]:
    """Return the best scheme, then those that conflict with it and score nearly as well."""

    def score_scheme(scheme: LabelScheme, histogram: Histogram) -> float | None:
        if scheme.encoding == "color":
            return score_colors(scheme, histogram)
        return score_ids(scheme, sample, histogram)

    candidates = [
        Candidate(scheme, view, score)
        for view in ("id", "gray", "color")
        if (histogram := sample.compute_histogram(view))
        for scheme in SCHEMES
        if (scheme.encoding == "color") == (view == "color")
        and (score := score_scheme(scheme, histogram)) is not None
    ]
    if not candidates:
        return []
    best = max(candidates, key=lambda candidate: candidate.score)
    alternatives = {
        candidate.scheme.name: candidate
        for candidate in candidates
        if candidate.score > best.score - MIN_MARGIN
        and has_conflict(sample, best, candidate, scored_names)
    }
    return [best, *alternatives.values()]
