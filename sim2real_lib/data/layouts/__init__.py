"""The ways in which one directory holds both domains. Each is a DatasetLayout in LAYOUTS."""

from pathlib import Path

from sim2real_lib.data.layouts.base import DOMAINS, SPLITS, Archive, DatasetLayout
from sim2real_lib.data.layouts.cyclegan import CycleGANLayout
from sim2real_lib.data.layouts.generic import GenericLayout
from sim2real_lib.data.layouts.kitti import KittiLayout
from sim2real_lib.data.sources import DataFile
from sim2real_lib.errors import Sim2RealError

__all__ = [
    "DEFAULT_DOWNLOAD",
    "DOMAINS",
    "LAYOUTS",
    "SPLITS",
    "Archive",
    "DatasetLayout",
    "detect_layout",
]

DEFAULT_DOWNLOAD = KittiLayout()  # what `sim2real download` fetches
# The first match is used.
LAYOUTS: tuple[DatasetLayout, ...] = (GenericLayout(), CycleGANLayout(), DEFAULT_DOWNLOAD)


def detect_layout(root: Path, data_file: DataFile) -> DatasetLayout:
    if data_file.synthetic or data_file.real:
        return GenericLayout()
    for layout in LAYOUTS:
        if layout.matches_directory(root):
            return layout
    descriptions = ", or ".join(layout.description for layout in LAYOUTS)
    raise Sim2RealError(
        f"{root} has no known layout. Expected {descriptions}. For data that lies elsewhere, give "
        'a TOML file with `synthetic = "..."` and `real = "..."`.'
    )
