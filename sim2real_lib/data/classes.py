"""The `[classes]` table of a data file: the scored classes, and their values in each domain."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

IGNORED = 255  # the class index of a pixel in no scored class
MAX_CLASS_COUNT = IGNORED  # class indices are uint8
MAX_ID = 65535  # PNG has at most 16 bits per channel
# The default: the classes that are frequent in both domains. A class index is a position here.
CLASSES = ("road", "building", "vegetation", "terrain", "sky", "car")

type LabelValue = int | str  # an id, a lowercase "#rrggbb", or a class name of the label scheme


def format_color(channels: Any) -> str:
    return f"#{bytes(channels).hex()}"


def is_color(value: LabelValue) -> bool:
    return isinstance(value, str) and value.startswith("#")


def is_rgb_triple(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == 3
        and all(type(channel) is int and 0 <= channel <= 255 for channel in value)
    )


def parse_label_value(value: Any) -> LabelValue:
    if type(value) is int and 0 <= value <= MAX_ID:
        return value
    if is_rgb_triple(value):
        return format_color(value)
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-f]{6}", value.lower()):
        return value.lower()
    # A color or an id in another notation is not a class name.
    if isinstance(value, str) and not re.fullmatch(
        r"(?i)(#|0x|rgba?\().*|[\W\d]*|[\da-f]{6}", value
    ):
        return value
    raise ValueError(
        f'{value!r} is not an id from 0 to {MAX_ID} without quotes, a color such as "#804080", '
        "or a class name"
    )


def parse_label_values(values: Any) -> tuple[LabelValue, ...]:
    """A list of three integers is three ids. If one repeats, an RGB color was intended."""
    if is_rgb_triple(values) and len(set(values)) < 3:
        raise ValueError(
            f"{list(values)} is read as a list of ids, and repeats one. For a color, write "
            f'"{format_color(values)}"'
        )
    return tuple(map(parse_label_value, values if isinstance(values, list | tuple) else [values]))


class ClassValues(BaseModel):
    """None selects the label scheme's class of the same name; () means absent from that domain."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    synthetic: Annotated[tuple[LabelValue, ...] | None, BeforeValidator(parse_label_values)] = None
    real: Annotated[tuple[LabelValue, ...] | None, BeforeValidator(parse_label_values)] = None

    @model_validator(mode="before")
    @classmethod
    def require_domain(cls, value: Any) -> Any:
        if not isinstance(value, dict | cls):
            raise ValueError(
                f"{value!r} names no domain. Write {{ synthetic = ..., real = ... }}, or {{}} for "
                "each dataset's own class of this name"
            )
        return value


def expand_class_names(classes: Any) -> Any:
    """`classes = ["road", "car"]` is short for `road = {}` and `car = {}`."""
    is_name_list = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    return {name: {} for name in classes} if is_name_list else classes


def validate_classes(classes: dict[str, ClassValues]) -> dict[str, ClassValues]:
    if len(classes) > MAX_CLASS_COUNT:
        raise ValueError(f"there are {len(classes)} classes, and the limit is {MAX_CLASS_COUNT}")
    for domain in ClassValues.model_fields:
        name_by_value: dict[LabelValue, str] = {}
        for name, values in classes.items():
            for value in getattr(values, domain) or ():
                if (other_name := name_by_value.setdefault(value, name)) != name:
                    raise ValueError(
                        f"{domain} = {value!r} is in both {other_name!r} and {name!r}, but a "
                        "pixel has one class"
                    )
    return classes


# By class name, in index order. An empty table selects CLASSES.
Classes = Annotated[
    dict[str, ClassValues], BeforeValidator(expand_class_names), AfterValidator(validate_classes)
]
