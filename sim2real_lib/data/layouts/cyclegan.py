"""CycleGAN's trainA/ and trainB/, or img2img-turbo's train_A/ and train_B/. A is synthetic."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sim2real_lib.data.domains import Domain, merge_domains, read_domain
from sim2real_lib.data.layouts.base import SPLITS, DatasetLayout
from sim2real_lib.data.naming import Frame
from sim2real_lib.data.sources import DataFile, find_entry
from sim2real_lib.streams import scan_directory


class CycleGANLayout(DatasetLayout):
    name = "cyclegan"
    description = "trainA/ and trainB/"
    paired = False

    def matches_directory(self, root: Path) -> bool:
        return find_entry(root, "train_?A") is not None

    def find_domains(self, root: Path, data_file: DataFile) -> list[Domain]:
        return [merge_domains(read_splits(root, letter, data_file)) for letter in "AB"]


def read_splits(root: Path, letter: str, data_file: DataFile) -> Iterator[Domain]:
    for split in SPLITS:
        directory = find_entry(root, f"{split}_?{letter}")
        if directory or split == "train":
            tree = scan_directory(directory or root / f"train{letter}", data_file.frames)
            if tree.streams or split == "train":
                domain = read_domain(tree)
                frames = [replace(remove_letter(frame), split=split) for frame in domain.frames]
                yield replace(domain, frames=frames)


def remove_letter(frame: Frame) -> Frame:
    """CycleGAN's datasets name the two frames of a pair `x_A` and `x_B`."""
    if frame.view in ("A", "B"):
        return replace(frame, view="")
    if frame.number in ("A", "B") and frame.prefix:
        return replace(frame, prefix="", number=frame.prefix)
    return frame
