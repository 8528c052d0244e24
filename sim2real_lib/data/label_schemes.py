"""The ids and colors of published datasets and simulators. To add one, add a row to SCHEMES."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from torchvision.datasets import Cityscapes

from sim2real_lib.data.classes import IGNORED, LabelValue, format_color

type ClassNames = Mapping[LabelValue, str]  # by id or color

SYNONYMS = {"pedestrian": "person", "lanemarking": "roadline", "unlabelled": "unlabeled"}
# The class that takes another's pixels, unless that other class is scored itself.
FALLBACK_CLASSES = {"tree": "vegetation", "van": "car", "vehicle": "car"}


@dataclass(frozen=True)
class LabelScheme:
    name: str
    class_names: ClassNames
    encoding: str  # "color", or how the dataset stores its ids: "gray", "red" or "16-bit RGB"
    path_pattern: str = ""  # a regular expression that only this dataset's label paths match


@cache
def normalize_class_name(name: str) -> str:
    """Map "SideWalks" to "sidewalk" and "Pedestrian" to "person"."""
    name = re.sub(r"[\W_]+|s$", "", name.strip().casefold()) or name
    return SYNONYMS.get(name, name)


def parse_ids(table: str) -> dict[LabelValue, str]:
    """`table` has a "name#rrggbb" entry for each id from 0."""
    return {index: entry.partition("#")[0] for index, entry in enumerate(table.split())}


def parse_colors(table: str) -> dict[LabelValue, str]:
    """Of two classes with one color, the first keeps it."""
    return {entry[-7:]: entry[:-7] for entry in reversed(table.split())}


CITYSCAPES_CLASSES = [entry for entry in Cityscapes.classes if entry.id >= 0]
CITYSCAPES_IDS: dict[str, int] = {entry.name: entry.id for entry in CITYSCAPES_CLASSES}
CITYSCAPES = " ".join(
    entry.name.replace(" ", "_") + format_color(entry.color) for entry in CITYSCAPES_CLASSES
)
# LibCarla/source/carla/image/CityScapesPalette.h, from version 0.9.14 and before it.
CARLA = """
    unlabeled#000000 road#804080 sidewalk#f423e8 building#464646 wall#66669c fence#be9999
    pole#999999 traffic_light#faaa1e traffic_sign#dcdc00 vegetation#6b8e23 terrain#98fb98
    sky#4682b4 pedestrian#dc143c rider#ff0000 car#00008e truck#000046 bus#003c64 train#005064
    motorcycle#0000e6 bicycle#770b20 static#6ebea0 dynamic#aa7832 other#375a50 water#2d3c96
    road_line#9dea32 ground#510051 bridge#966464 rail_track#e6968c guard_rail#b4a5b4 rock#b48246
"""
EARLY_CARLA = """
    unlabeled#000000 building#464646 fence#642828 other#375a50 pedestrian#dc143c pole#999999
    road_line#9dea32 road#804080 sidewalk#f423e8 vegetation#6b8e23 vehicle#00008e wall#66669c
    traffic_sign#dcdc00 sky#4682b4 ground#510051 bridge#966464 rail_track#e6968c
    guard_rail#b4a5b4 traffic_light#faaa1e static#6ebea0 dynamic#aa7832 water#2d3c96 terrain#91aa64
"""
SYNTHIA_RAND = """
    unlabeled#000000 sky#4682b4 building#464646 road#804080 sidewalk#f423e8 fence#404080
    vegetation#6b8e23 pole#999999 car#00008e traffic_sign#dcdc00 pedestrian#dc143c bicycle#770b20
    motorcycle#0000e6 parking#faaaa0 road_work#804040 traffic_light#faaa1e terrain#98fb98
    rider#ff0000 truck#000046 bus#003c64 train#005064 wall#66669c lane_marking#66669c
"""
SYNTHIA_SEQS = """
    unlabeled#000000 sky#808080 building#800000 road#804080 sidewalk#0000c0 fence#404080
    vegetation#808000 pole#c0c080 car#400080 traffic_sign#c08080 pedestrian#404000 bicycle#0080c0
    lane_marking#00af00 reserved#000000 reserved#000000 traffic_light#008080
"""
VIRTUAL_KITTI_2 = """
    unlabeled#000000 terrain#d200c8 sky#5ac8ff tree#00c700 vegetation#5af000 building#8c8c8c
    road#643c64 guard_rail#fa64ff traffic_sign#ffff00 traffic_light#c8c800 pole#ff8200 misc#505050
    truck#a03c3c car#ff7f50 van#008b8b
"""

DEFAULT_SCHEME = LabelScheme(
    "Cityscapes ids",
    parse_ids(f"{CITYSCAPES} license_plate"),  # GTA5 adds id 34
    "gray",
    r"_labelIds\.png$|/semantic/\d{6}_10\.png$",
)
SCHEMES = (
    DEFAULT_SCHEME,
    LabelScheme(
        "Cityscapes train ids",
        {entry.train_id: entry.name for entry in CITYSCAPES_CLASSES if entry.train_id != IGNORED},
        "",  # users generate these files, and their own ids are gray as well
        r"(?i)train_?ids?\.png$",
    ),
    LabelScheme("CARLA ids (0.9.14 and later)", parse_ids(CARLA), "red"),
    LabelScheme("CARLA ids (before 0.9.14)", parse_ids(EARLY_CARLA), "red"),
    LabelScheme(
        "SYNTHIA-RAND-CITYSCAPES ids",
        parse_ids(SYNTHIA_RAND),
        "16-bit RGB",
        r"/GT/LABELS/\d+\.png$",
    ),
    LabelScheme("SYNTHIA-SEQS ids", parse_ids(SYNTHIA_SEQS), "16-bit RGB", r"/GT/LABELS/Stereo_"),
    # GTA5 has another color for `static`.
    LabelScheme("Cityscapes colors", parse_colors(f"{CITYSCAPES} static#141414"), "color"),
    LabelScheme("CARLA colors (0.9.14 and later)", parse_colors(CARLA), "color"),
    # Its first releases have other colors for two classes.
    LabelScheme(
        "CARLA colors (before 0.9.14)",
        parse_colors(f"{EARLY_CARLA} fence#be9999 other#faaaa0"),
        "color",
    ),
    LabelScheme("SYNTHIA-RAND-CITYSCAPES colors", parse_colors(SYNTHIA_RAND), "color"),
    # Its README gives another color for lane markings than its images have.
    LabelScheme(
        "SYNTHIA-SEQS colors", parse_colors(f"{SYNTHIA_SEQS} lane_marking#00ac00"), "color"
    ),
    LabelScheme("Virtual KITTI 2 colors", parse_colors(VIRTUAL_KITTI_2), "color"),
)
