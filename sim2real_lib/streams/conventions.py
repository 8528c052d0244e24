"""What a file's name says: the conventions of known datasets, and words that any dataset uses."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

type Kind = Literal["color", "gray", "labels", "depth", "other", "video", "ambiguous"]


@dataclass(frozen=True)
class Convention:
    """A dataset's file names. `regex` matches the end of a relative path without its suffix.

    Its groups are `number`, and optionally `scene` (by default the directory), `view` (the camera
    or the weather) and `annotation`, which matches only in the names of ground truth.
    """

    dataset: str
    regex: str
    default_view: str = ""  # the view that pairs with a domain that has only one
    scene_digits: int = 0  # the scene is zero-padded to this width

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(rf"(?:^|/){self.regex}\.\w+$")


VIRTUAL_KITTI_2 = Convention(
    "Virtual KITTI 2",
    r"Scene(?P<scene>\d\d)/(?P<view>[^/]+/frames/(?:rgb|(?P<annotation>\w+))/Camera_\d)"
    r"/[a-zA-Z]+_(?P<number>\d+)",
    default_view="clone/frames/rgb/Camera_0",
    scene_digits=4,
)
VIRTUAL_KITTI_1 = Convention(
    "Virtual KITTI 1",
    r"(?:[^/]*_(?P<annotation>[a-z]+gt)/)?(?P<scene>\d{4})"
    r"/(?P<view>clone|fog|morning|overcast|rain|sunset|\d\d-deg-(?:left|right))/(?P<number>\d{5})",
    default_view="clone",
)
KITTI_TRACKING = Convention(  # testing/ contains other sequences under the same scene names
    "KITTI tracking",
    r"(?<!testing/)(?P<view>image_0[23])/(?P<scene>\d{4})/(?P<number>\d+)",
    default_view="image_02",
)
# CARLA, GTA5, SYNTHIA, Isaac Sim and KITTI raw need no row: see KIND_BY_WORD and `Frame.from_name`.
CONVENTIONS = (
    VIRTUAL_KITTI_2,
    VIRTUAL_KITTI_1,
    KITTI_TRACKING,
    Convention(  # img_<vehicle>_<camera>_<ImageType>_<nanoseconds>; type 0 is the color frame
        "AirSim", r"img_(?P<view>[^/]+)_(?:0|(?P<annotation>\d\d?))_(?P<number>\d{16,})"
    ),
    Convention(
        "Unity Perception", r"step(?P<number>\d+)\.(?P<view>[^./]+)(?:\.(?P<annotation>[^/]+))?"
    ),
    Convention(  # <city>_<snippet>_<frame>_<type>
        "Cityscapes",
        r"(?P<prefix>[^/]+)_(?P<number>\d{6}_\d{6})"
        r"_(?:(?P<view>(?:left|right)Img8bit[^/]*)|(?P<annotation>(?:gt[A-Z]|disparity)[^/]*))",
        default_view="leftImg8bit",
    ),
)
KIND_BY_AIRSIM_TYPE: dict[str, Kind] = {t: "labels" if t == "5" else "depth" for t in "12345"}

WORDS_BY_KIND: dict[Kind, str] = {  # in order of precedence
    "depth": "depth depths depthgt disparity disp distance",
    "other": "normals flow flowgt albedo topdown birdview overlay",
    "labels": "label labels mask masks seg semseg segmentation semantic semantics instance "
    "instances panoptic annotation annotations gt scenegt classgt groundtruth",
}
KIND_BY_WORD = {word: kind for kind, words in WORDS_BY_KIND.items() for word in words.split()}
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".ivf", ".m2ts", ".m4v", ".mkv"}
    | {".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)
COLOR_WORDS = frozenset({"rgb", "rgba", "color", "colour", "image", "images", "img", "frames"})
WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def match_convention(name: str) -> tuple[Convention, re.Match[str]] | None:
    for convention in CONVENTIONS:
        if match := convention.pattern.search(name):
            return convention, match
    return None


def split_words(name: str) -> frozenset[str]:
    """`CameraRGB/front_01.png` has the words camera, rgb and front."""
    return frozenset(map(str.lower, WORD_PATTERN.findall(name.rpartition(".")[0])))


def get_kind_from_words(words: frozenset[str]) -> Kind | None:
    return next((kind for word, kind in KIND_BY_WORD.items() if word in words), None)


def get_kind_from_convention(name: str) -> tuple[Kind, str] | None:
    """Return the kind and the dataset, if `name` is that of a known dataset's ground truth."""
    if not (result := match_convention(name)):
        return None
    convention, match = result
    if not (annotation := match.groupdict().get("annotation")):
        return None
    kind = KIND_BY_AIRSIM_TYPE.get(annotation) or get_kind_from_words(split_words(f"{annotation}."))
    return kind or "other", convention.dataset
