"""The DatasetLayout protocol: everything that is specific to one directory structure."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

from sim2real_lib.data.domains import Domain
from sim2real_lib.data.sources import DataFile

SPLITS = ("train", "val", "test")
DOMAINS = ("synthetic", "real")


@dataclass(frozen=True)
class Archive:
    """A published zip or tar file."""

    name: str
    member_pattern: str  # must match a member's whole name, which rules out path traversal
    domain: str = ""  # of its frames; empty for an archive of labels
    host: str = ""  # empty if it is read only from a local copy
    download_size: str = ""  # shown before the download
    byte_count: int = 0  # a tar is verified by byte_count and md5; zip members have CRCs
    md5: str = ""


class DatasetLayout(Protocol):
    """A subclass inherits the defaults, which suit a user's own paired data."""

    name: str
    description: str  # completes "expected ..." in the error for an unrecognized directory
    paired: bool = True  # unless the data file says otherwise
    default_splits: Mapping[str, str] = MappingProxyType({})  # scene -> split
    expected_pair_counts: Mapping[str, int] = MappingProxyType({})  # by scene

    archives: tuple[Archive, ...] = ()
    license_notice: str = ""  # shown before a download

    def matches_directory(self, root: Path) -> bool: ...

    def find_domains(self, root: Path, data_file: DataFile) -> list[Domain]:
        """Return the synthetic domain and the real one."""

    def matches_domains(self, synthetic: Domain, real: Domain) -> bool:
        """Whether domains that another layout found are this dataset, and get its splits."""
        return False

    def select_frames(self, synthetic: Domain, real: Domain) -> list[Domain]:
        return [synthetic, real]

    def describe_missing_pairs(self, pair_counts: Mapping[str, int]) -> str:
        """List the scenes whose count differs from `expected_pair_counts`; "" if none does."""
        return "; ".join(
            f"scene {scene} has {pair_counts.get(scene, 0)} of its {expected_count} pairs"
            for scene, expected_count in self.expected_pair_counts.items()
            if pair_counts.get(scene, 0) != expected_count
        )
