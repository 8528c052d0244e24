"""Sharing an output directory: processes with the same data run in parallel, and others wait."""

import logging
import os
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sim2real_lib.devices import BATCH_MODE_VARIABLE
from sim2real_lib.files import hold_lock_file, remove_temporary_files

logger = logging.getLogger(__name__)

LOCK_PREFIX = ".in-use-"
MAX_POLL_SECONDS = 0.5


@contextmanager
def share_directory(directory: Path, key: str, description: str) -> Iterator[None]:
    """Wait until no process uses `directory` under another `key`, and keep those out meanwhile."""
    if BATCH_MODE_VARIABLE in os.environ:  # a kernel of `report`, which holds the directory
        yield
        return
    # Each holder locks a file of its own before it looks for others, so two never miss each other.
    lock_path, has_waited = directory / f"{LOCK_PREFIX}{key}-{uuid.uuid4().hex}", False
    while True:
        with hold_lock_file(lock_path, description):
            if not (holder := find_conflicting_holder(directory, key)):
                remove_temporary_files(directory)
                yield
                return
        if not has_waited:
            logger.warning("Waiting, because %s. Another --out would not wait.", holder)
        has_waited = True
        # Random, so that two that withdrew do not collide again. Seeded generators are untouched.
        time.sleep(random.SystemRandom().uniform(0, MAX_POLL_SECONDS))


def find_conflicting_holder(directory: Path, key: str) -> str | None:
    """Describe a live holder with another `key`, and remove the lock files of killed ones."""
    for path in list(directory.glob(f"{LOCK_PREFIX}*")):
        try:
            with hold_lock_file(path, f"checking {directory}", blocking=False):
                pass
        except BlockingIOError as error:
            if not path.name.startswith(f"{LOCK_PREFIX}{key}-"):
                return str(error)
    return None
