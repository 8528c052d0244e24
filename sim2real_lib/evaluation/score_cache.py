"""Each run's scores and example images, cached in a subdirectory of evaluations/."""

import logging
import math
import shutil
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sim2real_lib.checkpoints import load_translator
from sim2real_lib.data.pairing import Frame
from sim2real_lib.data.splits import build_jackknife_masks
from sim2real_lib.devices import describe_hardware
from sim2real_lib.files import (
    ensure_cached_directory,
    hash_files,
    hash_values,
    is_cached_directory_valid,
    write_json,
)
from sim2real_lib.fingerprint import compute_cache_key
from sim2real_lib.fingerprint.traversal import CODE_PREFIX
from sim2real_lib.images import ImageDecodeError, read_image, to_image
from sim2real_lib.metrics.batches import Translations
from sim2real_lib.metrics.cost import measure_inference_cost
from sim2real_lib.metrics.scores import PerImageMetrics, Scorer
from sim2real_lib.models.translator import Translator, translate_frames
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.run import Run

logger = logging.getLogger(__name__)

HELD_OUT_SPLITS = ("val", "test")
SCORES_FILE = "scores.json"
MAX_LARGE_FRAME_SIZE = 1242, 1242  # of the article's opening image
MAX_REFERENCE_FRAME_COUNT = 300  # real training frames in the reference KID


class ScoreCache:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.frames, self.device = experiment, experiment.frames, experiment.device
        self.directory = experiment.output_directory / "evaluations"
        val = self.frames["val"]
        self.example_indices = val.select_example_indices()
        self.large_frame_path = val.files.synthetic[val.select_example_indices(1)[0]].path
        self.key = compute_cache_key(
            ScoreCache,
            Scorer,
            load_translator,
            experiment.settings.inception,
            describe_hardware(self.device),  # on which the frame rate depends
            [(frames.content_hash, frames.paired) for frames in self.frames.values()],
            [[f.scene for f in files] for frames in self.frames.values() for files in frames.files],
            self.example_indices,
            hash_files([self.large_frame_path]),
        )

    def get_run_directory(self, run: Run) -> Path:
        """The key omits the seed, so that runs with equal weights and code share their scores."""
        record = run.record
        code = sorted(
            item for item in record.fingerprints.items() if item[0].startswith(CODE_PREFIX)
        )
        weights = hash_files([run.weights_path])
        return self.directory / hash_values(self.key, record.translator.model_dump(), code, weights)

    def score_runs(self, runs: Sequence[Run]) -> list[Path]:
        """Return each run's directory. Uncached runs are scored together, to share real batches."""
        directories = [self.get_run_directory(run) for run in runs]
        pending = {
            directory.name: run
            for directory, run in zip(directories, runs, strict=True)
            if not is_cached_directory_valid(directory)
        }
        if not pending:
            return directories
        logger.info(f"evaluation: scoring {', '.join(r.record.method for r in pending.values())}.")
        translators = {key: run.translator() for key, run in pending.items()}
        scores = {split: self.score_split(split, translators) for split in HELD_OUT_SPLITS}
        for key, run in pending.items():
            run_scores = {split: scores[split][key] for split in HELD_OUT_SPLITS}
            write_entry = partial(self.write_run_entry, run, translators[key], run_scores)
            ensure_cached_directory(self.directory / key, write_entry)
        return directories

    def score_real_frames(self) -> Path:
        """Return the directory with the data's examples, and the KID of real training frames."""
        return ensure_cached_directory(self.directory / self.key, self.write_data_entry)

    def score_split(self, split: str, translators: dict[str, Translator]) -> dict[str, Any]:
        frames = self.frames[split]
        generated = {
            key: Translations(translator, frames.synthetic, self.device)
            for key, translator in translators.items()
        }
        return {
            key: self.summarize_metrics(split, per_image, frames.files.synthetic)
            for key, per_image in self.scorers[split].measure_frames(generated).items()
        }

    def summarize_metrics(
        self, split: str, per_image: PerImageMetrics, files: list[Frame]
    ) -> dict[str, Any]:
        """The scores of the whole split, and of the jackknife subsets that give its intervals."""
        scorer = self.scorers[split]
        masks = build_jackknife_masks(files, self.frames[split].files.real)
        subset_scores = {
            metric: [None if math.isnan(value) else value for value in values.tolist()]
            for metric, values in scorer.score_subsets(per_image, *masks).items()
        }
        return {"scores": scorer.compute_scores(per_image), "parts": subset_scores}

    def write_run_entry(
        self, run: Run, translator: Translator, scores: dict[str, Any], directory: Path
    ) -> None:
        synthetic = self.frames["val"].synthetic
        cost = measure_inference_cost(translator, synthetic[:1], self.device)
        write_json(directory / SCORES_FILE, scores | {"cost": cost})
        examples = translate_frames(translator, synthetic[self.example_indices], self.device)
        (large,) = translate_frames(translator, self.large_frame, self.device)
        save_examples(directory, "generated", examples, large=large)
        copy_previews(run.directory, directory)

    def write_data_entry(self, directory: Path) -> None:
        train, val = self.frames["train"], self.frames["val"]
        subsample = slice(None, None, math.ceil(len(train.real) / MAX_REFERENCE_FRAME_COUNT))
        per_image = {"features": self.scorers["val"].extract_features(train.real[subsample])}
        scores = {
            split: self.summarize_metrics(split, per_image, train.files.real[subsample])
            for split in HELD_OUT_SPLITS
        }
        write_json(directory / SCORES_FILE, scores)
        examples = val.synthetic[self.example_indices]
        save_examples(directory, "synthetic", examples, large=self.large_frame[0])
        save_examples(directory, "real", val.real[self.example_indices])

    @cached_property
    def scorers(self) -> dict[str, Scorer]:
        """One scorer per split, sharing one copy of the pretrained networks."""
        val, test = map(self.experiment.scorer, HELD_OUT_SPLITS)
        if val.paired:
            test.lpips = val.lpips
        test.inception = val.inception
        return {"val": val, "test": test}

    @cached_property
    def large_frame(self) -> Tensor:
        """The middle example at its file's resolution, as `sim2real translate` would read it."""
        image = read_image(self.large_frame_path)
        image.thumbnail(MAX_LARGE_FRAME_SIZE)
        return torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)


def save_examples(directory: Path, name: str, examples: Tensor, **named_frames: Tensor) -> None:
    for suffix, pixels in [*enumerate(examples), *named_frames.items()]:
        to_image(pixels).save(directory / f"{name}-{suffix}.png")


def copy_previews(run_directory: Path, target_directory: Path) -> None:
    for path in sorted(run_directory.glob("preview-*.png")):
        try:
            read_image(path)
        except ImageDecodeError as error:
            logger.warning(f"evaluation: skipping a preview that cannot be decoded: {error}.")
        else:
            shutil.copy(path, target_directory)
