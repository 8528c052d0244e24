"""Paths, locks, atomic writes, JSON and TOML, file hashes, and cached directories."""

import errno
import fcntl
import hashlib
import json
import logging
import os
import shutil
import tomllib
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel, ValidationError

from sim2real_lib.errors import Sim2RealError

logger = logging.getLogger(__name__)

PACKAGE_DIRECTORY = Path(__file__).parent
CHECKOUT_DIRECTORY = PACKAGE_DIRECTORY.parent
TEMPORARY_PREFIX = ".partial-"
LOCK_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
CHECKSUMS_FILE = ".checksums.json"


def resolve_user_path(path: str | Path) -> Path:
    """Resolve `path` as `make` would, although JupyterLab starts its kernels in notebooks/."""
    is_in_notebooks = Path.cwd() == CHECKOUT_DIRECTORY / "notebooks"
    return Path(".." if is_in_notebooks else ".") / Path(path).expanduser()


def find_source_directory(name: str) -> Path:
    """Return notebooks/ or report/: inside an installed package, and beside it in a checkout."""
    installed = PACKAGE_DIRECTORY / name
    return installed if installed.is_dir() else CHECKOUT_DIRECTORY / name


def normalize_name(name: str) -> str:
    """Return the NFC form of a file name. macOS stores accented letters decomposed."""
    return unicodedata.normalize("NFC", name)


@contextmanager
def acquire_lock(path: Path, description: str) -> Iterator[None]:
    """Become the only writer of the file or directory `path`, which need not exist.

    A second process or thread logs the holder's `description`, such as "training runs/unet", and
    waits. The lock is not reentrant, and is independent of `write_atomically`.
    """
    path = path.resolve()
    with hold_lock_file(path.with_name(f".{path.name}.lock"), description):
        yield


@contextmanager
def hold_lock_file(lock_path: Path, description: str, blocking: bool = True) -> Iterator[None]:
    """Lock `lock_path`, and remove it on release. The system unlocks it if the process is killed.

    If it is held and `blocking` is false, raise BlockingIOError.
    """
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    has_waited = False
    while True:
        with lock_path.open("a+b", buffering=0) as file:
            if not try_lock(file):
                file.seek(0)
                holder = file.read().decode(errors="replace") or f"another process is {description}"
                if not blocking:
                    raise BlockingIOError(holder)
                if not has_waited:
                    logger.warning("Waiting, because %s.", holder)
                has_waited = True
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), lock_path.stat()):
                    continue
            except FileNotFoundError:  # the previous holder removed the file that was opened
                continue
            try:
                with suppress(OSError):  # a full disk is reported by the write that follows
                    file.truncate(0)
                    file.write(os.fsencode(f"process {os.getpid()} is {description}"))
                yield
                return
            finally:
                with suppress(OSError):
                    lock_path.unlink()
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may share the descriptor


def try_lock(file: BinaryIO) -> bool:
    """Return False if `file` is locked already. A file system without locks always grants them."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        return False
    except OSError as error:
        if error.errno not in LOCK_UNSUPPORTED_ERRNOS:
            raise
    return True


@contextmanager
def reserve_temporary_path(path: Path, blocking: bool = True) -> Iterator[Path]:
    """Yield an unused path beside `path`, and remove it afterwards.

    Its name is fixed, so what a killed process left is found without listing the directory.
    """
    lock_path, temporary_path = (
        path.with_name(f"{TEMPORARY_PREFIX}{kind}-{path.name}") for kind in ("lock", "data")
    )
    with hold_lock_file(lock_path, f"writing {path}", blocking):
        remove_path(temporary_path)
        try:
            yield temporary_path
        finally:
            remove_path(temporary_path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or new directory, and rename it to `path` on success."""
    try:
        with reserve_temporary_path(path) as temporary_path:
            yield temporary_path
            if not path.is_dir():  # directories are content-addressed: another process wrote it
                temporary_path.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise Sim2RealError(
            f"There is no disk space for {path} ({error.strerror}). Files saved earlier are "
            "intact: free some space, and run the same command again."
        ) from error


def remove_temporary_files(directory: Path, pattern: str = "*") -> None:
    """Remove what killed processes left for names matching `pattern`. Live writers keep theirs."""
    for path in list(directory.glob(f"{TEMPORARY_PREFIX}*-{pattern}")):
        kind, _, name = path.name.removeprefix(TEMPORARY_PREFIX).partition("-")
        if name and (kind in ("lock", "data") or kind.isdigit()):  # earlier releases wrote a PID
            with suppress(OSError), reserve_temporary_path(directory / name, blocking=False):
                if kind.isdigit():  # the other two are removed on release
                    remove_path(path)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temporary_path:
        text = json.dumps(value, indent=2, allow_nan=False)
        temporary_path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Sim2RealError(f"{path} is corrupt ({error}). Restore or remove it.") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise Sim2RealError(f"{path} is not valid TOML in UTF-8: {error}.") from error


def validate_schema[Schema: BaseModel](
    schema: type[Schema], values: Any, source: str | Path
) -> Schema:
    """Validate the `values` read from `source`. The error names each invalid key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        lines = []
        for detail in error.errors():
            key, message = ".".join(map(str, detail["loc"])), detail["msg"]
            message = "unknown setting" if detail["type"] == "extra_forbidden" else message
            lines.append(f"  {key}: {message}" if key else f"  {message}")
        raise Sim2RealError("\n".join([f"{source} cannot be used:", *lines])) from error


def hash_values(*values: object) -> str:
    """Return a 16-digit hash of values whose `repr` is complete and deterministic."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the contents of the files, in order. Names and modification times are ignored."""
    return hash_values(*(compute_checksum(path) for path in paths))


def compute_checksum(path: Path, algorithm: str = "sha256") -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).digest()


def ensure_cached_directory(directory: Path, build: Callable[[Path], object]) -> Path:
    """Reuse `directory` if it is intact. Otherwise `build` fills an empty one in its place."""
    if not is_cached_directory_valid(directory):
        with write_atomically(directory) as temporary_directory:
            if directory.exists():  # another process built it while this one waited
                return directory
            temporary_directory.mkdir()
            build(temporary_directory)
            checksums = {
                path.relative_to(temporary_directory).as_posix(): hash_files([path])
                for path in sorted(temporary_directory.rglob("*"))
                if path.is_file()
            }
            write_json(temporary_directory / CHECKSUMS_FILE, checksums)
    return directory


def is_cached_directory_valid(directory: Path) -> bool:
    """Verify the checksums that `ensure_cached_directory` stored. Remove a corrupt directory."""
    remove_temporary_files(directory.parent)
    if not directory.exists():
        return False
    path = directory / CHECKSUMS_FILE  # then the file that was checked last
    with suppress(FileNotFoundError, Sim2RealError):
        checksums = read_json(path)
        if checksums and isinstance(checksums, dict):
            for name, checksum in checksums.items():
                if hash_files([path := directory / name]) != checksum:
                    break
            else:
                return True
    logger.warning(f"{path} is missing or corrupt, so {directory.name} is rebuilt.")
    with suppress(FileNotFoundError):  # another process found the same corruption
        shutil.rmtree(directory)
    return False
