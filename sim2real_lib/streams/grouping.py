"""Grouping file names into streams: the files that one sensor wrote, frame after frame."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

VARIABLE_PATTERN = re.compile(  # a hash, a UUID or a number
    r"([0-9a-f]{8}(?:-?[0-9a-f]{4,})+|\b[0-9a-f]{4}-[0-9a-f]{4}\b|\d+)"
)
ENDING_PATTERN = re.compile(r"(?:[-_.][a-zA-Z]+)?\.\w+$")  # _mask.png, or .png
MAX_GROUP_COUNT = 256  # for one template


def group_names(names: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Return {template: {glob: names}}. The names of a template differ only in their numbers.

    Any number but the frame's may identify a sensor, as 5 does in `img_0_5_*.png`, so the globs
    keep those numbers, beginning with the one that has the fewest values.
    """
    parts_by_template = defaultdict(list)
    for name in names:
        parts = VARIABLE_PATTERN.split(name)
        parts_by_template["*".join(parts[::2])].append(parts)
    groups: dict[str, dict[str, list[str]]] = {}
    unique_templates = [template for template, rows in parts_by_template.items() if not rows[1:]]
    if len(unique_templates) > MAX_GROUP_COUNT:
        unique_names = ["".join(parts_by_template.pop(t)[0]) for t in unique_templates]
        groups = {glob: {glob: part} for glob, part in group_by_ending(unique_names).items()}
    for template, rows in parts_by_template.items():
        counts = {i: len({row[i] for row in rows}) for i in range(1, len(rows[0]), 2)}
        indices = sorted(counts, key=counts.__getitem__)  # the last is the frame number's
        wildcard_indices, group_count = set(indices[-1:]), 1
        for index in indices[:-1]:
            group_count *= counts[index]
            if group_count > MAX_GROUP_COUNT:
                wildcard_indices.add(index)
        group = groups.setdefault(template, {})
        for row in rows:
            glob = "".join("*" if i in wildcard_indices else part for i, part in enumerate(row))
            group.setdefault(glob, []).append("".join(row))
    return groups


def group_by_ending(names: list[str]) -> dict[str, list[str]]:
    """Group random identifiers by their directory, their suffix, and any frequent last word."""
    endings = [match[0] if (match := ENDING_PATTERN.search(name)) else "" for name in names]
    counts, groups = Counter(endings), defaultdict(list)
    for name, ending in zip(names, endings, strict=True):
        directory, separator, _ = name.rpartition("/")
        if counts[ending] < len(names) / 50:
            ending = f".{name.rpartition('.')[2]}"
        groups[f"{directory}{separator}*{ending}"].append(name)
    return groups


def select_samples[T](items: list[T], count: int) -> list[T]:
    """Return `count` spread items, at even and odd indices in turn, in case two kinds alternate."""
    if len(items) <= count:
        return items
    indices = [len(items) * (2 * i + 1) // (2 * count) // 2 * 2 + i % 2 for i in range(count)]
    return [items[min(index, len(items) - 1)] for index in indices]
