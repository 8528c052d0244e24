"""Downloading and extracting the archives that a dataset layout lists, into the user's cache."""

import logging
import shutil
from collections import Counter
from pathlib import Path

from platformdirs import user_cache_path

from sim2real_lib.data.download.archives import fetch_archive, is_extracted
from sim2real_lib.data.layouts import DEFAULT_DOWNLOAD, DOMAINS, LAYOUTS, Archive, DatasetLayout
from sim2real_lib.data.pairing import pair_frames
from sim2real_lib.data.sources import SPLITS_FILE, DataFile, find_splits_file
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import acquire_lock, hash_values

logger = logging.getLogger(__name__)


def download_dataset(
    archive_directory: Path | None = None, layout: DatasetLayout = DEFAULT_DOWNLOAD
) -> Path:
    """Complete the dataset in the user's cache. Archives in `archive_directory` are not fetched."""
    directory = user_cache_path("sim2real") / layout.name
    if archive_directory and not archive_directory.is_dir():
        raise Sim2RealError(f"The archive directory {archive_directory} does not exist.")
    archives = [archive for archive in layout.archives if archive.host]
    search_directories = [archive_directory, directory] if archive_directory else [directory]
    extract_archives(archives, search_directories, directory, layout.license_notice)
    synthetic, real = layout.find_domains(directory, DataFile())
    pair_counts = Counter(frame.scene for frame in pair_frames(synthetic.frames, real.frames)[0])
    if missing_pairs := layout.describe_missing_pairs(pair_counts):
        raise Sim2RealError(f"{directory} is incomplete: {missing_pairs}. Remove it and try again.")
    return directory


def extract_local_archives(directory: Path) -> Path:
    """Return `directory` or, if it contains archives of both domains, their extracted copy."""
    for layout in LAYOUTS:
        archives = [archive for archive in layout.archives if (directory / archive.name).is_file()]
        if {archive.domain for archive in archives}.issuperset(DOMAINS):
            break
    else:
        return directory
    modification_times = [(directory / archive.name).stat().st_mtime_ns for archive in archives]
    key = hash_values(directory.resolve(), modification_times)
    target_directory = user_cache_path("sim2real") / f"unpacked-{key}"
    extract_archives(archives, [directory], target_directory, layout.license_notice)
    (target_directory / SPLITS_FILE).unlink(missing_ok=True)
    if (splits_path := find_splits_file(directory)).exists():
        shutil.copy(splits_path, target_directory / SPLITS_FILE)
    return target_directory


def extract_archives(
    archives: list[Archive], search_directories: list[Path], directory: Path, license_notice: str
) -> None:
    """Extract into `directory`, downloading the archives that no search directory contains."""
    local_paths = {
        archive: find_archive(archive, search_directories)
        for archive in archives
        if not is_extracted(archive, directory)
    }
    if not local_paths:
        return
    if remote_archives := [archive for archive, path in local_paths.items() if path is None]:
        sizes = "\n".join(f"  {item.name}: {item.download_size}" for item in remote_archives)
        logger.warning("%s\nDownloading into %s:\n%s", license_notice, directory, sizes)
    directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(directory, f"downloading into {directory}"):
        for archive, local_path in local_paths.items():
            if not is_extracted(archive, directory):  # by a process that held the lock
                fetch_archive(archive, local_path, directory)


def find_archive(archive: Archive, directories: list[Path]) -> Path | None:
    return next(filter(Path.is_file, (directory / archive.name for directory in directories)), None)
