"""The files beside label images in which a simulator names the class of each color or id."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sim2real_lib.data.classes import LabelValue, format_color
from sim2real_lib.data.label_schemes import ClassNames
from sim2real_lib.errors import Sim2RealError


def parse_isaac_labels(text: str, _: str) -> ClassNames:
    """Keys are "(r, g, b, a)" or an id. An object with several classes has them joined by ","."""
    names: dict[LabelValue, str] = {}
    for key, semantics in json.loads(text).items():
        first, *others = map(int, re.findall(r"\d+", key))
        value = format_color([first, *others[:2]]) if others else first
        names[value] = semantics.get("class") or ",".join(semantics.values())
    return names


def parse_unity_labels(text: str, image_name: str) -> ClassNames:
    """Read SOLO's `instances` of the image `image_name`, or the earlier format's `spec`."""
    names: dict[LabelValue, str] = {}

    def collect_names(node: dict[str, Any]) -> dict[str, Any]:
        if "instances" in node and node.get("filename", image_name).endswith(image_name):
            for entry in node["instances"]:
                if "pixelValue" in entry:
                    names[format_color(entry["pixelValue"][:3])] = entry["labelName"]
        elif "pixel_value" in node:  # floats in [0, 1]
            channels = [round(255 * node["pixel_value"][channel]) for channel in "rgb"]
            names[format_color(channels)] = node["label_name"]
        return node

    json.loads(text, object_hook=collect_names)
    return names


def parse_color_table(text: str, _: str) -> ClassNames:
    """Read Virtual KITTI's rows of `Class[:instance] r g b`, after an optional header."""
    rows = [row for row in map(str.split, text.splitlines()) if row and row[1:] != ["r", "g", "b"]]
    return {
        format_color(map(int, (red, green, blue))): name.partition(":")[0]
        for name, red, green, blue in rows
    }


class SidecarFormat(NamedTuple):
    label_pattern: str  # a regular expression for the end of a label's path
    sidecar_glob: str  # relative to the label's directory, with the groups of `label_pattern`
    parse_text: Callable[[str, str], ClassNames]


SIDECAR_FORMATS = (
    SidecarFormat(
        r"/semantic_segmentation_(\w+)\.png",
        r"semantic_segmentation_labels_\1.json",
        parse_isaac_labels,
    ),
    SidecarFormat(r"/(step\d+)\.[^/]+", r"\1.frame_data.json", parse_unity_labels),
    SidecarFormat(
        r"/SemanticSegmentation[^/]*/[^/]+",
        "../Dataset*/annotation_definitions.json",
        parse_unity_labels,
    ),
    SidecarFormat(
        r"/(\d{4})/([\w-]+)/\d+\.png", r"../../\1_\2_scenegt_rgb_encoding.txt", parse_color_table
    ),
    SidecarFormat(r"/classgt_\d+\.png", "../../../colors.txt", parse_color_table),
)


class Sidecar(NamedTuple):
    path: Path
    format: SidecarFormat

    def read_class_names(self, label_path: Path) -> ClassNames:
        try:
            return self.format.parse_text(self.path.read_text("utf-8-sig"), label_path.name)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Sim2RealError(
                f"{self.path.resolve()} is corrupt ({error}). It names the classes of {label_path}."
            ) from error


def find_sidecar(label_path: Path) -> Sidecar | None:
    for row in SIDECAR_FORMATS:
        if match := re.search(f"{row.label_pattern}$", label_path.absolute().as_posix()):
            for path in label_path.parent.glob(match.expand(row.sidecar_glob)):
                return Sidecar(path, row)
    # Virtual KITTI 2's colors would fit these labels, except for the cars.
    if len(label_path.parts) > 3 and label_path.parts[-4].endswith("_scenegt"):
        raise Sim2RealError(
            f"{label_path} requires its scene's *_scenegt_rgb_encoding.txt in "
            f"{label_path.parents[2]}. Extract that file from the same archive."
        )
    return None
