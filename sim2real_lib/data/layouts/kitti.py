"""KITTI tracking and Virtual KITTI: the experiment's pairs, splits and archives."""

from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from sim2real_lib.data.domains import Domain, read_domain
from sim2real_lib.data.layouts.base import Archive, DatasetLayout
from sim2real_lib.data.naming import Frame
from sim2real_lib.data.sources import DataFile
from sim2real_lib.streams.conventions import (
    KITTI_TRACKING,
    VIRTUAL_KITTI_1,
    VIRTUAL_KITTI_2,
    Convention,
)
from sim2real_lib.streams.scan import scan_listing
from sim2real_lib.streams.tree import list_directory

KITTI = "kitti"
SCENES = {  # scene -> (split, pair count)
    "0001": ("train", 447),
    "0006": ("train", 270),
    "0020": ("train", 837),
    "0002": ("val", 233),
    "0018": ("test", 339),
}
VIRTUAL_KITTIS = VIRTUAL_KITTI_2, VIRTUAL_KITTI_1

KITTI_HOST = "https://s3.eu-central-1.amazonaws.com/avg-kitti"
NAVER_HOST = "https://download.europe.naverlabs.com/virtual_kitti_2.0.3"
ARCHIVES = (
    Archive(
        name="data_tracking_image_2.zip",
        member_pattern=rf"training/image_02/({'|'.join(SCENES)})/\d+\.png",
        domain="real",
        host=KITTI_HOST,
        download_size="about 1.8 GB of its 15.8",
    ),
    Archive(
        name="vkitti_2.0.3_rgb.tar",
        # `clone` reproduces the real sequence, and Camera_0 is the left camera.
        member_pattern=r"Scene\d\d/clone/frames/rgb/Camera_0/rgb_\d+\.\w+",
        domain="synthetic",
        host=NAVER_HOST,
        download_size="7.5 GB",
        byte_count=7_532_472_320,
        md5="1e00a143a397c2c53aa9720a868fe34a",
    ),
    Archive(
        name="vkitti_1.3.1_rgb.tar",
        member_pattern=r"vkitti_1\.3\.1_rgb/\d{4}/clone/\d+\.png",
        domain="synthetic",
    ),
    Archive(
        name="vkitti_2.0.3_classSegmentation.tar",
        member_pattern=(
            r"Scene\d\d/clone/(frames/classSegmentation/Camera_0/classgt_\d+\.png|colors\.txt)"
        ),
        host=NAVER_HOST,
        download_size="1.0 GB",
        byte_count=1_015_961_600,
        md5="e8658ab49250e61f1caa174625563263",
    ),
    Archive(
        name="data_semantics.zip",
        member_pattern=r"training/(image_2|semantic)/\d+_10\.png",
        host=KITTI_HOST,
        download_size="at most 0.3 GB",
    ),
)
LICENSE_NOTICE = """\
KITTI (Geiger, Lenz and Urtasun, 2012), its semantic labels (Abu Alhaija et al., 2018) and Virtual
KITTI 2 (Cabon, Murray and Humenberger, 2020) are under the license CC BY-NC-SA 3.0: credit them,
make no commercial use, and share alike. Both publishers ask you to accept their terms, and KITTI
asks you to register. If you have not, press Ctrl-C and see:
  https://www.cvlibs.net/datasets/kitti/
  https://europe.naverlabs.com/research/computer-vision/proxy-virtual-worlds-vkitti-2/"""


class KittiLayout(DatasetLayout):
    """The directory trees of both datasets, at any depth below the root."""

    name = KITTI
    description = (
        "the trees of both Virtual KITTI (its `clone` frames) and KITTI tracking "
        "(its training/image_02)"
    )
    default_splits = MappingProxyType({scene: split for scene, (split, _) in SCENES.items()})
    expected_pair_counts = MappingProxyType({scene: count for scene, (_, count) in SCENES.items()})
    archives: tuple[Archive, ...] = ARCHIVES
    license_notice = LICENSE_NOTICE

    def matches_directory(self, root: Path) -> bool:
        names = list_directory(root).files
        return any(map(KITTI_TRACKING.pattern.search, names)) and any(map(is_virtual, names))

    def find_domains(self, root: Path, data_file: DataFile) -> list[Domain]:
        """Whatever is not Virtual KITTI's, such as the semantic labels, counts as real."""
        listing = list_directory(root)
        virtual_names = dict.fromkeys(filter(is_virtual, listing.files))
        other_names = [name for name in listing.files if name not in virtual_names]
        synthetic, real = (
            read_domain(scan_listing(part, data_file.frames))
            for part in (
                replace(listing, files=[*virtual_names], hidden=[], system=[]),
                replace(listing, files=other_names),
            )
        )
        real = real.select_frames(
            lambda frame: frame.scene in SCENES and has_convention(frame, KITTI_TRACKING),
            "not among the tracking scenes that Virtual KITTI reproduces",
        )
        return [synthetic, real]

    def matches_domains(self, synthetic: Domain, real: Domain) -> bool:
        return any(frame.scene in SCENES for frame in real.frames) and any(
            frame.scene in SCENES and is_virtual(frame.path.as_posix())
            for frame in synthetic.frames
        )

    def select_frames(self, synthetic: Domain, real: Domain) -> list[Domain]:
        """If both versions of Virtual KITTI are present, use the one that gives more pairs."""
        real_keys = {frame.key for frame in real.frames}

        def count_frames(version: Convention) -> tuple[int, int]:
            frames = [frame for frame in synthetic.frames if has_convention(frame, version)]
            return sum(frame.key in real_keys for frame in frames), len(frames)

        version = max(VIRTUAL_KITTIS, key=count_frames)
        reason = f"not part of {version.dataset}, which gives the most pairs"
        return [synthetic.select_frames(lambda frame: has_convention(frame, version), reason), real]


def is_virtual(name: str) -> bool:
    return any(version.pattern.search(name) for version in VIRTUAL_KITTIS)


def has_convention(frame: Frame, convention: Convention) -> bool:
    return convention.pattern.search(frame.path.as_posix()) is not None
