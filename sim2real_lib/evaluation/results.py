"""The schemas of results.json and studies.json. Field names are the JSON keys."""

import json
from pathlib import Path
from typing import Any, Final

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_validator,
    model_serializer,
)

from sim2real_lib.checkpoints import HistoryEntry, migrate_loss_names
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import write_json

RESULTS_FILE: Final = "results.json"
STUDIES_FILE: Final = "studies.json"
RESULTS_FORMAT: Final = 2
STUDIES_FORMAT: Final = 1

type Scores = dict[str, float | None]  # by metric; `kid_std` is None for two frames
type Interval = tuple[float, float] | None  # the 95% confidence interval, if there is one
type Margins = dict[str, dict[str, float | None]]  # [a][b]: half the interval's width for a - b


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, validate_assignment=True)


class ExcludedFrames(Record):
    unmatched: list[str]  # images without a counterpart, relative to the data directory
    scenes_in_no_split: dict[str, int]  # frame counts


class ReferenceKID(Record):
    """The KID between the real training frames and the real frames of a held-out split."""

    kid: float
    interval: Interval


class Cost(Record):
    parameters: int
    gflop: float
    fps: float
    training_seconds: float  # mean over the seeds, without validation


class RunSummary(Record):
    steps: int
    select_by: str | None
    commit: str
    hardware: str
    selected_step: int
    history: list[HistoryEntry]

    @field_validator("history")
    @classmethod
    def migrate_history(cls, history: list[HistoryEntry]) -> list[HistoryEntry]:
        return [
            entry.model_copy(update={"losses": migrate_loss_names(entry.losses)})
            for entry in history
        ]


class Provenance(Record):
    data: str
    built_in_data: bool
    profile: str
    seeds: list[int]
    backbone: str
    inception: str
    commit: str
    hardware: str


class Results(Record):
    """The scores of every method's selected checkpoints on val and test."""

    format: int = RESULTS_FORMAT
    inputs: str  # hash of the scored weights, frames and scoring code
    paired: bool
    splits: dict[str, int]  # synthetic frame counts
    real_frames: dict[str, int]
    scenes: dict[str, list[str]]
    left_out: ExcludedFrames
    notes: list[str]
    scores: dict[str, dict[str, Scores]]  # [split][method], mean over the seeds
    by_seed: dict[str, dict[str, list[Scores]]]  # [split][method][seed index]
    intervals: dict[str, dict[str, dict[str, Interval]]]  # [split][method][metric]
    margins: dict[str, dict[str, Margins]]  # [split][metric]
    blocks: dict[str, int]  # jackknife blocks of each split
    real_kid: dict[str, ReferenceKID]  # [split]
    kid_subset: dict[str, int]  # [split]
    cost: dict[str, Cost]  # [method]
    examples: list[str]  # file stems of the example val frames
    pictures: dict[str, str]  # "data" or a method -> its subdirectory of evaluations/
    runs: dict[str, RunSummary]  # [method], for the first seed
    provenance: Provenance
    settings: dict[str, Any]  # as stored: the profile schema may have changed since


class DownstreamScore(Record):
    miou: float
    by_seed: list[float]


class LabelCounts(Record):
    labelled: int  # frames
    unlabelled: int  # frames, which the studies exclude
    unmatched_labels: int = 0  # label images without a frame; counted for the real frames only


class MisalignmentRow(Record):
    misalignment: float
    sharpness: float  # total variation, relative to the real frames'
    l1: float
    psnr: float
    lpips: float


class Studies(Record):
    """The results of the studies. A study that did not run is None, and absent from the JSON."""

    format: int = STUDIES_FORMAT
    inputs: str  # equals `Results.inputs` for the runs that were studied
    left_out: dict[str, str] = {}  # study -> why it was skipped
    intervals: dict[str, dict[str, Interval]] = {}  # [study][method]
    margins: dict[str, Margins] = {}  # [study]
    classes: list[str] | None = None  # the scored classes; absent means the default ones
    label_counts: dict[str, LabelCounts] | None = None  # "train", "test" and "real"
    labelled_frames: int | None = None
    downstream: dict[str, DownstreamScore] | None = None
    layout: dict[str, float] | None = None  # label consistency, as mIoU
    flicker: dict[str, float] | None = None
    real_flicker: float | None = None  # stored as null if no real frames are consecutive
    misalignment: list[MisalignmentRow] | None = None
    pretraining: dict[str, Scores] | None = None  # "pretrained" and "random"

    @model_serializer(mode="wrap")
    def drop_skipped_studies(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {
            key: value
            for key, value in serialize(self).items()
            if value is not None or (key == "real_flicker" and self.flicker is not None)
        }


def write_results(output_directory: Path, results: Results) -> None:
    write_json(output_directory / RESULTS_FILE, results.model_dump(mode="json"))


def write_studies(output_directory: Path, studies: Studies) -> None:
    write_json(output_directory / STUDIES_FILE, studies.model_dump(mode="json"))


def read_results(output_directory: Path) -> Results:
    path = output_directory / RESULTS_FILE
    if not path.is_file():
        raise Sim2RealError(f"{path} does not exist. Run `make report` first.")
    return read_record(Results, path, "`make report` scores the runs again")


def read_studies(output_directory: Path, results: Results) -> Studies | None:
    """Return None if studies.json is absent, or describes other runs than `results`."""
    path = output_directory / STUDIES_FILE
    if not path.is_file():
        return None
    studies = read_record(Studies, path, "Remove it, or `make studies` writes it again")
    return studies if studies.inputs == results.inputs else None


def read_record[Schema: Record](schema: type[Schema], path: Path, advice: str) -> Schema:
    """Parse `path`, checking its format version first. Errors end with `advice`."""
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise Sim2RealError(f"{path} is corrupt ({error}). {advice}.") from error
    stored_format = values.get("format") if isinstance(values, dict) else None
    supported_format = schema.model_fields["format"].default
    if not isinstance(stored_format, int):
        raise Sim2RealError(f"{path} is corrupt (it has no format version). {advice}.")
    if stored_format != supported_format:
        age = "a newer" if stored_format > supported_format else "an older"
        raise Sim2RealError(
            f"{path} was written by {age} version: it has format {stored_format}, and this "
            f"version reads format {supported_format}. {advice}."
        )
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise Sim2RealError(f"{path} is corrupt ({key}: {first['msg']}). {advice}.") from error
