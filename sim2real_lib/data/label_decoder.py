"""From the ids or colors of a set of label images to class indices."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from sim2real_lib.data.classes import (
    CLASSES,
    IGNORED,
    ClassValues,
    LabelValue,
    format_color,
    is_color,
    is_rgb_triple,
)
from sim2real_lib.data.label_detection import (
    LabelSample,
    detect_schemes,
    has_conflict,
    read_label_sample,
)
from sim2real_lib.data.label_pixels import LabelImage, find_distinct_values
from sim2real_lib.data.label_schemes import FALLBACK_CLASSES, ClassNames, normalize_class_name
from sim2real_lib.data.label_sidecars import Sidecar, find_sidecar
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import ImageDecodeError

logger = logging.getLogger(__name__)

MAX_LISTED_VALUES = 12


@dataclass
class LabelDecoder:
    """Reads all of `paths` in one scheme, which `choose_scheme` must choose first."""

    paths: Sequence[Path]
    classes: Mapping[str, ClassValues]  # empty for CLASSES
    domain: str
    view: str = ""  # of LabelImage; empty if each sidecar's keys select it
    class_names: ClassNames = field(default_factory=dict)
    sidecars: Mapping[Path, Sidecar] = field(default_factory=dict)

    @cached_property
    def values_by_class(self) -> dict[str, tuple[LabelValue, ...] | None]:
        classes = self.classes or dict.fromkeys(CLASSES, ClassValues())
        return {name: getattr(values, self.domain) for name, values in classes.items()}

    @cached_property
    def index_by_value(self) -> dict[LabelValue, int]:
        """The ids and colors that [classes] gives."""
        return {
            value: index
            for index, values in enumerate(self.values_by_class.values())
            for value in values or ()
            if isinstance(value, int) or is_color(value)
        }

    @cached_property
    def index_by_name(self) -> dict[str, int]:
        """The normalized names of the scheme's classes that [classes] selects."""
        indices: dict[str, int] = {}
        for index, (class_name, values) in enumerate(self.values_by_class.items()):
            for name in map(str, [class_name] if values is None else values):
                if values is not None and (name.isdecimal() or is_color(name)):
                    continue
                if (other := indices.setdefault(normalize_class_name(name), index)) != index:
                    raise Sim2RealError(
                        f"In [classes], {[*self.classes][other]!r} and {class_name!r} both select "
                        f"the {self.domain} class {name!r}."
                    )
        return indices

    @cached_property
    def sample(self) -> LabelSample:
        return read_label_sample(self.paths)

    @property
    def description(self) -> str:
        directory = os.path.commonpath({path.parent.absolute() for path in self.paths})
        return f"The {self.domain} labels in {directory}"

    def choose_scheme(self) -> None:
        scheme_name = "[classes]"
        if not self.index_by_name:
            self.view = self.select_declared_view()
        else:
            found = {path: find_sidecar(path) for path in self.paths}
            sidecars = {path: sidecar for path, sidecar in found.items() if sidecar}
            if len(sidecars) == len(found):
                self.sidecars = sidecars
                scheme_name = f"sidecar files such as {sidecars[self.paths[0]].path.name}"
            else:
                scheme_name = self.detect_scheme(found.keys() - sidecars.keys() if sidecars else [])
        logger.info(f"{self.description} are read with {scheme_name}.")

    def select_declared_view(self) -> str:
        """Return the view in which the values of [classes] cover the most pixels."""

        def compute_coverage(view: str) -> float:
            histogram = self.sample.compute_histogram(view)
            is_absent = not histogram or (view == "color") not in map(is_color, self.index_by_value)
            return (
                -1
                if is_absent
                else sum(histogram[v].sum() for v in self.index_by_value & histogram.keys())
            )

        view = max(("id", "gray", "color"), key=compute_coverage)
        self.validate_value_types(view)
        return view

    def detect_scheme(self, paths_without_sidecar: Iterable[Path]) -> str:
        candidates = detect_schemes(self.sample, self.index_by_name)
        if len(candidates) != 1:
            alternatives = " or ".join(candidate.scheme.name for candidate in candidates)
            cause = f"could be {alternatives}" if candidates else "fit no known scheme"
            if path := min(paths_without_sidecar, default=None):
                cause += f", and {path} lacks the sidecar file that others have"
            raise self.build_error(cause)
        (best,) = candidates
        for directory, sample in split_sample(self.sample).items():
            others = detect_schemes(sample, self.index_by_name)
            if len(others) == 1 and has_conflict(sample, best, others[0], self.index_by_name):
                raise Sim2RealError(
                    f"{self.description} have {best.scheme.name}, but those in {directory} have "
                    f"{others[0].scheme.name}. List each scheme's directories as a separate entry "
                    "of `labels` or `labelled` in a TOML file, or give the values in [classes]."
                )
        self.view, self.class_names = best.view, best.scheme.class_names
        self.validate_value_types(self.view)
        names = set(map(normalize_class_name, self.class_names.values()))
        names |= {FALLBACK_CLASSES[name] for name in names & FALLBACK_CLASSES.keys()}
        if self.classes and (unknown_names := sorted(self.index_by_name.keys() - names)):
            raise Sim2RealError(
                f"{self.description} have {best.scheme.name}, with no class {unknown_names[0]!r}. "
                f"In [classes], set `{self.domain}` to an id, a color, [] if the class is absent, "
                f"or one of {', '.join(dict.fromkeys(self.class_names.values()))}."
            )
        return best.scheme.name

    def validate_value_types(self, view: str) -> None:
        """Raise if [classes] gives ids for images of colors, or the reverse."""
        for name, values in self.values_by_class.items():
            for value in self.index_by_value.keys() & (values or ()):
                value_view = "color" if is_color(value) else "id"
                is_palette = any(
                    image.encoding == "color" and "id" in image.views
                    for image in self.sample.images
                )
                is_other_type = (value_view == "color") != (view == "color") and not is_palette
                if is_other_type or self.sample.get_pixels(value_view) is None:
                    cause = f"cannot contain {value!r}, the {value_view} of {name!r}"
                    if is_rgb_triple(values):
                        cause += f' (for one color, write "{format_color(values)}")'
                    raise self.build_error(cause)

    def build_error(self, cause: str) -> Sim2RealError:
        has_colors = any(image.encoding == "color" for image in self.sample.images)
        histogram = self.sample.compute_histogram("color" if has_colors else "id")
        values = sorted(histogram, key=lambda value: -histogram[value].sum())[:MAX_LISTED_VALUES]
        names = (
            self.sidecars[self.paths[0]].read_class_names(self.paths[0]) if self.sidecars else {}
        )
        listed = (
            f"{value} ({f'{names[value]}, ' if value in names else ''}{histogram[value].sum():.0%})"
            for value in values
        )
        example = '"#804080"' if has_colors else "1"
        return Sim2RealError(
            f"{self.description} {cause}. Their most frequent values are {', '.join(listed)}. "
            "Give each class's values under [classes] in the data's TOML file, as in "
            f"road = {{ {self.domain} = {example} }}."
        )

    def convert_image(self, path: Path, image: LabelImage) -> np.ndarray:
        """Return class indices, uint8 (H, W). An id or color in [classes] overrides a name."""
        names = self.sidecars[path].read_class_names(path) if self.sidecars else self.class_names
        view = self.view or ("color" if all(map(is_color, names)) else "id")
        if view not in image.views:
            expected = "colors" if view == "color" else "ids"
            raise ImageDecodeError(f"{path}: expected {expected}, as in the other labels")
        values, positions = find_distinct_values(image.views[view], view)
        labels = np.uint8([self.get_class_index(names.get(value, "")) for value in values])[
            positions
        ]
        for other_view in ("gray" if view == "gray" else "id", "color"):
            if self.index_by_value and other_view in image.views:
                values, positions = find_distinct_values(image.views[other_view], other_view)
                indices = np.uint8([self.index_by_value.get(v, IGNORED) for v in values])[positions]
                labels = np.where(indices == IGNORED, labels, indices)
        return labels

    def get_class_index(self, scheme_class: str) -> int:
        names = [normalize_class_name(name) for name in (scheme_class, *scheme_class.split(","))]
        names += [FALLBACK_CLASSES.get(name, "") for name in names]
        return next((self.index_by_name[n] for n in names if n in self.index_by_name), IGNORED)


def split_sample(sample: LabelSample) -> dict[Path, LabelSample]:
    """Group by the subdirectories of the paths' common directory, which may be two datasets."""
    depth = len(Path(os.path.commonpath([path.absolute() for path in sample.paths])).parts)
    samples: dict[Path, LabelSample] = defaultdict(lambda: LabelSample([], []))
    for path, image in zip(sample.paths, sample.images, strict=True):
        group = samples[Path(*path.absolute().parent.parts[: depth + 1])]
        group.paths.append(path)
        group.images.append(image)
    return samples if len(samples) > 1 else {}
