"""A run is a directory: run.json, history.jsonl, best.safetensors, last.pt, and previews."""

import itertools
import json
import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sim2real_lib import checkpoints
from sim2real_lib.checkpoints import HistoryEntry, NewerFormatError, RunRecord, select_checkpoint
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import acquire_lock, remove_temporary_files, write_atomically
from sim2real_lib.fingerprint import list_changes
from sim2real_lib.models.translator import Translator

logger = logging.getLogger(__name__)

MAX_LISTED_CHANGES = 3


class Run:
    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.weights_path = self.directory / checkpoints.WEIGHTS_FILE
        self.history_path = self.directory / checkpoints.HISTORY_FILE
        self.state_path = self.directory / "last.pt"

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"

    @property
    def exists(self) -> bool:
        return (self.directory / checkpoints.RECORD_FILE).exists()

    @property
    def record(self) -> RunRecord:
        return checkpoints.read_run_record(self.directory)

    @property
    def history(self) -> list[HistoryEntry]:
        return checkpoints.read_history(self.directory, self.record)

    def translator(self, like: Translator | None = None, **arguments: Any) -> Translator:
        """Load the selected checkpoint on the CPU. `like` is an architecture from a notebook."""
        return checkpoints.load_translator(self.directory, like, **arguments)

    def update_record(self, **changes: Any) -> None:
        checkpoints.write_run_record(self.directory, self.record.model_copy(update=changes))

    def save_history(self, history: list[HistoryEntry]) -> None:
        with write_atomically(self.history_path) as path:
            path.write_text("".join(json.dumps(entry.model_dump()) + "\n" for entry in history))

    def save_state(self, state: dict[str, Any]) -> None:
        with write_atomically(self.state_path) as path, path.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch wraps a failed write in an error of its own
                raise error.__context__ or error from None

    def load_state(self) -> dict[str, Any] | None:
        """Return the "networks", "optimizers" and "history" of the last checkpoint, if any."""
        if not self.state_path.exists():
            return None
        try:
            with zipfile.ZipFile(self.state_path) as archive:  # torch.load ignores the CRCs
                if member := archive.testzip():
                    raise zipfile.BadZipFile(member)
            state = torch.load(self.state_path, "cpu", weights_only=True)
        except PermissionError, MemoryError:
            raise
        except Exception as error:  # the parsers' exceptions have no common base class
            raise Sim2RealError(f"{self.state_path} is corrupt.") from error
        if self.record.format == 1:
            state["networks"] = checkpoints.migrate_state_dict(state["networks"])
            state["optimizers"] = checkpoints.migrate_loss_names(state["optimizers"])
            for entry in state["history"]:
                entry["losses"] = checkpoints.migrate_loss_names(entry["losses"])
        return state

    def verify_outputs(self) -> None:
        """Raise Sim2RealError unless the selected weights and the history are intact."""
        checkpoints.read_weights(self.weights_path)
        _ = self.history

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Become the run's only writer, after any process that is training it."""
        with acquire_lock(self.directory, f"training {self.directory}"):
            remove_temporary_files(self.directory)
            yield

    def archive_directory(self) -> Path:
        paths = (Path(f"{self.directory}.earlier-{number}") for number in itertools.count(1))
        return self.directory.rename(next(path for path in paths if not path.exists()))


def prepare_run(run: Run, requested: RunRecord) -> None:
    """Make `run` the `requested` one: keep it to reuse or resume, or archive it and start anew."""
    if any(run.directory.glob("*")):
        try:
            if not (reason := find_mismatch(run.record, requested)):
                return restore_outputs(run)
        except NewerFormatError:
            raise
        except Sim2RealError as error:
            reason = str(error)
        logger.info(
            f"{requested.method}: training starts again. {reason} "
            f"The earlier run is kept as {run.archive_directory().name}."
        )
    checkpoints.write_run_record(run.directory, requested)


def find_mismatch(stored: RunRecord, requested: RunRecord) -> str | None:
    return find_format_mismatch(stored) or format_changes(
        list_changes(stored.fingerprints, requested.fingerprints)
    )


def find_format_mismatch(record: RunRecord) -> str | None:
    if record.format == checkpoints.RUN_FORMAT:
        return None
    return f"The run has format {record.format}, whose fingerprint cannot be checked."


def format_changes(changes: list[str]) -> str | None:
    changes = list(dict.fromkeys(changes))
    listed, others = changes[:MAX_LISTED_CHANGES], changes[MAX_LISTED_CHANGES:]
    remainder = f"; and {len(others):,} more" if others else ""
    return f"Changed: {'; '.join(listed)}{remainder}." if changes else None


def restore_outputs(run: Run) -> None:
    """Mark a run with corrupt outputs as unfinished. Raise if last.pt cannot restore them."""
    record, state = run.record, run.load_state()
    if state:
        history = [HistoryEntry(**entry) for entry in state["history"]]
        if select_checkpoint(history, record.select_by) is not history[-1]:
            checkpoints.read_weights(run.weights_path)  # the only copy of the selected weights
    if record.finished:
        try:
            run.verify_outputs()
        except Sim2RealError as error:
            if not state:
                raise
            logger.warning(f"{record.method}: {error} It is restored from the last checkpoint.")
            run.update_record(finished=False)
