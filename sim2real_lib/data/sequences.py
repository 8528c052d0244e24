"""Which frames show the same drive, and at which time, as far as their names tell."""

import re
from datetime import UTC, datetime

from sim2real_lib.data.naming import Frame

# A directory, or a file name's prefix, that names a camera: image_2, CAM_F0, left_45, data_rect.
CAMERA_PATTERN = re.compile(
    r"""(?ix) (?: [lr]?cam(?:era)?s?(?:rgb)? | image | img | rgb | colou?r | data_r(?:ect|gb)
                | ring | stereo | omni | left | right | front | rear | back | side
                | (?:renderproduct_)?replicator ) (?: [^a-z].* )?"""
)
# Within any other name. With a number, as in `night_2`, a weather or a direction names a scene.
VARIANT_PATTERN = re.compile(
    r"""(?ix) (?<![a-z]) (?:
        (?: [lr]?cam(?:era)?[-_\ ]?\d* | \d+-deg ) (?![a-z\d])
      | (?: clone|clear|sun(?:ny|set|rise)?|cloudy|overcast|fog(?:gy)?|rainy?|snowy?|wet|dawn|dusk
          | (?:soft|mid|hard)rainy?|duststorm|morning|noon|evening|day|night
          | spring|summer|fall|autumn|winter
          | left|right|front|rear|back|side|cent(?:er|re|ral)|wide|narrow|rgb
        )+ (?![a-z]|_?\d)
    )"""
)
TIMESTAMP_PATTERN = re.compile(  # a Unix time, or a date and a time of day
    r"(?<!\d)(?:(1\d{9})(?:\d{3}){0,3}"
    r"|(20\d\d)[-_]?(\d\d)[-_]?(\d\d)[-_T ](\d\d)[-_:.]?(\d\d)[-_:.]?(\d\d))(?!\d)"
)
MAX_PAUSE_SECONDS = 5  # between two scenes of one sequence


def group_by_sequence(frames: list[Frame], min_count: int) -> list[str]:
    """Return each frame's sequence name. Weather and camera variants share a sequence.

    Top-level directories are the sequences if there are at least `min_count` of them.
    """
    scenes = {frame.scene for frame in frames}
    if len(scenes) == len(frames):  # names such as 000007_10.png
        return [""] * len(frames)
    names = {scene: remove_variants(scene) for scene in scenes}
    top_level_names = {scene: name.partition("/")[0] for scene, name in names.items()}
    if len(set(top_level_names.values())) >= min_count:
        names = top_level_names
    return merge_concurrent_sequences(frames, [names[frame.scene] for frame in frames])


def remove_variants(scene: str) -> str:
    parts = (part for part in scene.split("/") if not CAMERA_PATTERN.fullmatch(part))
    return "/".join(filter(None, (VARIANT_PATTERN.sub("", part).strip("_- ") for part in parts)))


def merge_concurrent_sequences(frames: list[Frame], sequences: list[str]) -> list[str]:
    """Give one name to sequences whose timestamps overlap, or nearly do."""
    ranges: dict[str, tuple[int, int]] = {}
    for frame, sequence in zip(frames, sequences, strict=True):
        if (time := parse_timestamp(frame)) is not None:
            start, end = ranges.get(sequence, (time, time))
            ranges[sequence] = min(start, time), max(end, time)
    names: dict[str, str] = {}
    name, last_end = "", -MAX_PAUSE_SECONDS - 1
    for sequence, (start, end) in sorted(ranges.items(), key=lambda item: (item[1], item[0])):
        name = sequence if start > last_end + MAX_PAUSE_SECONDS else name
        names[sequence], last_end = name, max(last_end, end)
    return [names.get(sequence, sequence) for sequence in sequences]


def parse_timestamp(frame: Frame) -> int | None:
    """Return the last time in the file name, in seconds."""
    if not (matches := TIMESTAMP_PATTERN.findall(f"{frame.prefix}_{frame.number}")):
        return None
    unix_time, *fields = matches[-1]
    if unix_time:
        return int(unix_time)
    try:
        return int(
            datetime.strptime("".join(fields), "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
        )
    except ValueError:
        return None


def assign_time_steps(frames: list[Frame]) -> list[str]:
    """Return names whose natural order is that of one sequence's `frames`. Variants share one."""
    numbers = [frame.number for frame in frames]
    times = [parse_timestamp(frame) for frame in frames]
    if None not in times and len(set(times)) > 1:
        return [
            number if TIMESTAMP_PATTERN.search(number) else f"{time}.{number}"
            for time, number in zip(times, numbers, strict=True)
        ]
    # In 007_2.jpg and 007_left_45.jpg, the last number is the camera's.
    leading_numbers = ["".join(re.findall(r"^\d+", frame.prefix)) for frame in frames]
    if all(leading_numbers) and len(set(leading_numbers)) > len(set(numbers)):
        return leading_numbers
    if len(set(numbers)) > 1:
        return numbers
    return [f"{frame.subdirectory}/{frame.prefix}".strip("/") for frame in frames]
