"""Extracting the required members of one zip or tar file, local or remote."""

import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import requests
from remotezip import RangeNotSupported, RemoteZip, RemoteZipError
from tqdm import tqdm
from urllib3.exceptions import HTTPError

from sim2real_lib.data.download.http import IntegrityError, ResumingFetcher, download_file
from sim2real_lib.data.layouts import Archive
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import (
    compute_checksum,
    read_json,
    remove_temporary_files,
    write_atomically,
    write_json,
)

# The exceptions of requests are subclasses of OSError.
TRANSFER_ERRORS = OSError, HTTPError, RemoteZipError, IntegrityError, EOFError
ARCHIVE_ERRORS = zipfile.BadZipFile, zlib.error, tarfile.TarError


def get_extraction_marker(archive: Archive, directory: Path) -> Path:
    """Return the path of the JSON list of extracted files, which is written last."""
    return directory / f".{archive.name}.json"


def is_extracted(archive: Archive, directory: Path) -> bool:
    marker = get_extraction_marker(archive, directory)
    return marker.exists() and all((directory / name).exists() for name in read_json(marker))


def fetch_archive(archive: Archive, local_path: Path | None, directory: Path) -> None:
    """Extract `archive` into a subdirectory of `directory`, from `local_path` or from its host."""
    url, target_directory = f"{archive.host}/{archive.name}", directory / Path(archive.name).stem
    try:
        if archive.name.endswith(".zip"):
            names = extract_zip(archive, local_path or url, target_directory)
        elif local_path:
            if archive.md5 and compute_checksum(local_path, "md5").hex() != archive.md5:
                raise IntegrityError(f"its MD5 checksum is not {archive.md5}")
            names = extract_tar(archive, local_path, target_directory)
        else:
            download_path = directory / ".fetched" / archive.name
            if not download_path.exists():
                download_file(url, download_path, archive.byte_count, archive.md5)
            names = extract_tar(archive, download_path, target_directory)
        if not names:
            raise IntegrityError("it contains none of the required files")
    except (*TRANSFER_ERRORS, *ARCHIVE_ERRORS) as error:
        cause = str(error)
        if isinstance(error, RangeNotSupported):
            cause = "the server does not support range requests"
        if local_path:
            advice = f"Replace it from {url}." if archive.host else "Replace it."
        else:
            advice = f"Run the command again to resume, or download it manually into {directory}."
        raise Sim2RealError(f"{local_path or url} could not be used: {cause}.\n{advice}") from error
    for parent in {(target_directory / name).parent for name in names}:
        remove_temporary_files(parent)
    for path in (directory / ".fetched").glob(f"{archive.name}*"):  # also an abandoned download
        path.unlink()
    extracted_paths = [f"{target_directory.name}/{name}" for name in names]
    write_json(get_extraction_marker(archive, directory), extracted_paths)


def extract_zip(archive: Archive, source: Path | str, directory: Path) -> list[str]:
    """From a URL, fetch only the central directory and the required members, by range requests."""
    with requests.Session() as session:
        open_url = partial(RemoteZip, session=session, fetcher=ResumingFetcher)
        with zipfile.ZipFile(source) if isinstance(source, Path) else open_url(source) as file:
            names = [name for name in file.namelist() if re.fullmatch(archive.member_pattern, name)]
            for name in tqdm(names, archive.name, unit="file"):
                save_member(partial(file.open, name), directory / name)
    return names


def extract_tar(archive: Archive, path: Path, directory: Path) -> list[str]:
    with tarfile.open(path) as file:
        members = {member.name.removeprefix("./"): member for member in file if member.isfile()}
        names = [name for name in members if re.fullmatch(archive.member_pattern, name)]
        for name in tqdm(names, archive.name, unit="file"):
            save_member(partial(file.extractfile, members[name]), directory / name)
    return names


def save_member(open_member: Callable[[], Any], path: Path) -> None:
    if not path.exists():
        with (
            write_atomically(path) as temporary_path,
            open_member() as source,
            temporary_path.open("wb") as target,
        ):
            shutil.copyfileobj(source, target)
