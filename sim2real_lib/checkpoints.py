"""The stored form of a run: run.json, history.jsonl and the weights, with their migrations."""

import hashlib
import os
import pkgutil
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import hash_files, read_json, validate_schema, write_atomically, write_json
from sim2real_lib.fingerprint import Fingerprint
from sim2real_lib.models.translator import (
    Translator,
    copy_sharing_frozen_weights,
    load_partial_state,
)

RUN_FORMAT = 2
RECORD_FILE, HISTORY_FILE, WEIGHTS_FILE = "run.json", "history.jsonl", "best.safetensors"
MODELS_PACKAGE = "sim2real_lib.models"  # a run may name a class in this package and nowhere else
REFERENCE_OUTPUT = "probe"  # the key of the output on one fixed input, stored beside the weights
REFERENCE_TOLERANCE = 0.01
# The state-dict keys of format 1, in best.safetensors and in last.pt, as patterns and replacements.
FORMAT_1_KEYS = {
    r"^(translator\.)?enlarge\.": r"\1upsample.",
    r"^(translator\.)?first\.": r"\1stem.",
    r"^(translator\.)?narrow\.": r"\1projections.",
    r"^critic\.scales\.(\d+)\.level$": r"critic.feature_normalizations.\1.mean",
    r"^critic\.scales\.(\d+)\.gain$": r"critic.feature_normalizations.\1.inverse_std",
}


def migrate_loss_names[T](values: dict[str, T]) -> dict[str, T]:
    """Rename format 1's optimizer names at the start of each key."""
    return {re.sub(r"^critic(?=s?(\.|$))", "discriminator", k): v for k, v in values.items()}


def migrate_state_dict(state: dict[str, Tensor]) -> dict[str, Tensor]:
    for pattern, replacement in FORMAT_1_KEYS.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return migrate_loss_names(state)


class HistoryEntry(BaseModel):
    """One checkpoint. `losses` are means, and `seconds` a sum, since the previous checkpoint."""

    step: int
    batch: int
    seconds: float
    losses: dict[str, float]
    val: dict[str, Any]

    def migrate_format_1(self) -> None:
        self.losses = migrate_loss_names(self.losses)


class TranslatorRecord(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    class_path: str = Field(alias="class")
    arguments: dict[str, Any]


class RunRecord(BaseModel):
    """The content of run.json. The fields from `selected` to `precision` are set when it ends."""

    format: int = RUN_FORMAT
    finished: bool = False
    translator: TranslatorRecord
    method: str
    seed: int
    select_by: str | None
    settings: dict[str, Any]
    steps: int = 0  # of the whole schedule, set when training starts
    selected: HistoryEntry | None = None
    history_hash: str = ""
    commit: str = ""
    hardware: str = ""
    precision: str = ""
    user_modules: dict[str, str] = {}  # the syntax hash of each file of the user's that it ran
    fingerprints: Fingerprint

    @field_validator("settings")
    @classmethod
    def require_size(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if "size" not in settings:
            raise ValueError("size is missing")
        return settings


class NewerFormatError(Sim2RealError):
    """A later release wrote the run."""


def read_run_record(directory: Path) -> RunRecord:
    path = directory / RECORD_FILE
    if not path.exists():
        raise Sim2RealError(f"{directory} is not a run: it has no run.json.")
    values = read_json(path)
    if not (isinstance(values, dict) and {"format", "translator"} <= set(values)):
        raise Sim2RealError(f"{directory} is not a run: its run.json is another program's.")
    if isinstance(values["format"], int) and values["format"] > RUN_FORMAT:
        raise NewerFormatError(f"{directory} was made by a newer sim2real. Upgrade to open it.")
    record = validate_schema(RunRecord, values, path)
    if record.format == 1 and record.selected:
        record.selected.migrate_format_1()
    return record


def write_run_record(directory: Path, record: RunRecord) -> None:
    write_json(directory / RECORD_FILE, record.model_dump(mode="json"))


def read_history(directory: Path, record: RunRecord) -> list[HistoryEntry]:
    path = directory / HISTORY_FILE
    try:
        lines = path.read_bytes().splitlines()
        history = [HistoryEntry.model_validate_json(line) for line in lines]
    except (OSError, ValueError) as error:
        raise Sim2RealError(f"{path} is missing or corrupt.") from error
    has_changed = record.history_hash not in ("", hash_files([path]))
    if not history or (record.finished and (has_changed or history[-1].step != record.steps)):
        raise Sim2RealError(f"{path} is truncated or corrupt.")
    if record.format == 1:
        for entry in history:
            entry.migrate_format_1()
    return history


def select_checkpoint(history: list[HistoryEntry], metric: str | None) -> HistoryEntry:
    """Return the entry with the lowest `metric` on val, or without a metric the last one."""
    return min(history, key=lambda entry: entry.val[metric]) if metric else history[-1]


def describe_translator(translator: Translator, directory: Path) -> TranslatorRecord:
    """Return what the run in `directory` needs in order to construct `translator` again."""
    arguments = {
        name: {"folder": serialize_path(value, directory)} if isinstance(value, Path) else value
        for name, value in translator.get_config().items()
    }
    class_path = f"{type(translator).__module__}:{type(translator).__name__}"
    return TranslatorRecord.model_validate({"class": class_path, "arguments": arguments})


def serialize_path(path: Path, run_directory: Path) -> str:
    """Relative within the output directory and absolute outside it, so that it can be moved."""
    path, start = path.resolve(), run_directory.resolve()
    return os.path.relpath(path, start) if path.is_relative_to(start.parents[2]) else str(path)


def write_weights(path: Path, state: dict[str, Tensor], reference_output: Tensor) -> None:
    tensors = state | {REFERENCE_OUTPUT: reference_output}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"sha256": hash_tensors(tensors)}))


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read the tensors, and verify the checksum that files of format 2 carry."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksum = (file.metadata() or {}).get("sha256")
    except (SafetensorError, OSError) as error:
        raise Sim2RealError(f"{path} cannot be read: {error}.") from error
    if REFERENCE_OUTPUT not in tensors or (checksum and checksum != hash_tensors(tensors)):
        raise Sim2RealError(f"{path} is corrupt: its content does not match its checksum.")
    return tensors


def hash_tensors(tensors: dict[str, Tensor]) -> str:
    checksum = hashlib.sha256()
    for name in sorted(tensors):
        checksum.update(f"{name} {tensors[name].dtype} {list(tensors[name].shape)}".encode())
        checksum.update(tensors[name].view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def load_translator(
    directory: Path, like: Translator | None = None, **arguments: Any
) -> Translator:
    """Load a run's selected checkpoint on the CPU, ready for inference.

    `like` gives an architecture that was built in a notebook. `arguments` override the recorded
    constructor arguments, such as the path of a `backbone`.
    """
    record = read_run_record(directory)
    state = read_weights(directory / WEIGHTS_FILE)
    expected_output = state.pop(REFERENCE_OUTPUT).clone()
    if like is None:
        translator = build_translator(record.translator, directory, arguments)
    else:
        translator = copy_sharing_frozen_weights(like, like).cpu()
    try:
        if record.format == 1 and state.keys() != translator.get_checkpoint_state().keys():
            state = migrate_state_dict(state)
        load_partial_state(translator, state, set(translator.get_checkpoint_state()))
        del state
        translator.optimize_for_inference(owns_weights=like is None)
        max_error = (compute_reference_output(translator) - expected_output).abs().max().item()
        if not max_error <= REFERENCE_TOLERANCE:
            raise RuntimeError(
                f"the output on the reference input differs from the stored output by "
                f"{max_error:.3g} (tolerance {REFERENCE_TOLERANCE})"
            )
    except RuntimeError as error:
        raise Sim2RealError(
            f"The weights in {directory} do not fit the current {type(translator).__name__}: "
            f"{error}. If you changed its layers in a notebook, make that change in "
            "sim2real_lib/models instead, or load the run with translator(like=your_model)."
        ) from error
    if not translator.uses_native_resolution:
        translator.working_size = tuple(record.settings["size"])
    return translator


def build_translator(
    record: TranslatorRecord, directory: Path, overrides: dict[str, Any]
) -> Translator:
    model = None
    if record.class_path.startswith(f"{MODELS_PACKAGE}."):
        try:
            model = pkgutil.resolve_name(record.class_path)
        except ImportError, AttributeError, ValueError:
            model = None
    advice = "or load the run with translator(like=your_model)."
    if not (isinstance(model, type) and issubclass(model, Translator)):
        raise Sim2RealError(
            f"{directory} holds a {record.class_path}, which is not a translator in "
            f"{MODELS_PACKAGE}. If the class was moved or renamed, restore it; {advice}"
        )
    arguments = {
        name: (directory / value["folder"]).resolve() if is_serialized_path(value) else value
        for name, value in record.arguments.items()
    }
    try:
        return model(**arguments | overrides)
    except TypeError as error:
        raise Sim2RealError(
            f"{directory} has arguments that the current {model.__name__} does not accept "
            f"({error}). Restore its constructor, {advice}"
        ) from error


def is_serialized_path(value: object) -> bool:
    return isinstance(value, dict) and set(value) == {"folder"}


@torch.no_grad()
def compute_reference_output(translator: Translator) -> Tensor:
    image = (torch.arange(3 * 32 * 48, device=translator.device).view(1, 3, 32, 48) % 97) / 96
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return translator.eval()(image)
