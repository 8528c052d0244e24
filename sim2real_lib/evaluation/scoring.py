"""Scoring every method's selected checkpoints on val and test, into results.json."""

import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from sim2real_lib.data.streets.dataset import STREETS
from sim2real_lib.devices import describe_hardware
from sim2real_lib.evaluation.results import (
    Cost,
    Provenance,
    ReferenceKID,
    Results,
    RunSummary,
    Scores,
    write_results,
)
from sim2real_lib.evaluation.score_cache import HELD_OUT_SPLITS, SCORES_FILE, ScoreCache
from sim2real_lib.files import hash_values, read_json
from sim2real_lib.methods import METHODS
from sim2real_lib.metrics.intervals import (
    Estimate,
    compute_pairwise_margins,
    to_confidence_interval,
)
from sim2real_lib.metrics.kid import get_subset_size
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.provenance import get_git_revision
from sim2real_lib.training.run import Run

logger = logging.getLogger(__name__)

type CacheEntry = dict[str, Any]  # the content of a scores.json


def evaluate_methods(experiment: Experiment, seeds: Sequence[int] = ()) -> Results:
    """Write results.json for `seeds`, or the profile's. Missing or stale stages are trained."""
    frames, settings = experiment.frames, experiment.settings
    experiments = experiment.copy_for_seeds(seeds)
    runs = {
        method: [seeded.ensure_run(method) for seeded in experiments]
        for method in experiment.methods
        if not METHODS[method].companion or is_companion_current(method, experiments)
    }
    cache = ScoreCache(experiment)
    by_seed = [cache.score_runs(seed_runs) for seed_runs in zip(*runs.values(), strict=True)]
    directories = dict(zip(runs, zip(*by_seed, strict=True), strict=True))
    entries = {m: [read_json(d / SCORES_FILE) for d in directories[m]] for m in runs}
    data_directory = cache.score_real_frames()
    real_entry = read_json(data_directory / SCORES_FILE)
    results = Results(
        inputs=hash_values([directory.name for m in runs for directory in directories[m]]),
        **experiment.manifest.to_dict(),
        **compute_statistics(entries),
        real_kid={split: summarize_reference_kid(real_entry[split]) for split in HELD_OUT_SPLITS},
        kid_subset={s: get_subset_size(min(map(len, frames[s].files))) for s in HELD_OUT_SPLITS},
        cost={
            method: Cost(**entry["cost"], training_seconds=compute_training_seconds(runs[method]))
            for method, (entry, *_) in entries.items()
        },
        examples=[frames["val"].files.synthetic[i].path.stem for i in cache.example_indices],
        pictures={"data": data_directory.name} | {m: directories[m][0].name for m in runs},
        runs={method: summarize_run(runs[method][0]) for method in runs},
        provenance=Provenance(
            data=experiment.data_name,
            built_in_data=experiment.data == STREETS,
            profile=experiment.profile,
            seeds=[seeded.seed for seeded in experiments],
            backbone=settings.turbo.backbone,
            inception=settings.inception,
            commit=get_git_revision(),
            hardware=describe_hardware(experiment.device),
        ),
        settings=settings.model_dump(mode="json"),
    )
    write_results(experiment.output_directory, results)
    return results


def is_companion_current(method: str, experiments: Sequence[Experiment]) -> bool:
    """Whether every seed's run is current. If it was trained but is not, log the reason."""
    if not any(experiment.get_run(method).exists for experiment in experiments):
        return False
    for experiment in experiments:
        if reason := experiment.find_stale_reason(method):
            logger.warning(
                f"evaluation: {method} is excluded, because its run for seed {experiment.seed} is "
                f"not current ({reason}). `make studies` trains it again."
            )
            return False
    return True


def compute_statistics(entries: dict[str, list[CacheEntry]]) -> dict[str, Any]:
    """Means over the seeds, their confidence intervals, and the margins of all differences."""
    fields: dict[str, Any] = {
        key: {} for key in ("scores", "by_seed", "intervals", "margins", "blocks")
    }
    for split in HELD_OUT_SPLITS:
        by_seed = {m: [entry[split]["scores"] for entry in entries[m]] for m in entries}
        means: dict[str, Any] = {m: average_scores(by_seed[m]) for m in entries}
        estimates = {m: build_estimates([entry[split] for entry in entries[m]]) for m in entries}
        fields["by_seed"][split], fields["scores"][split] = by_seed, means
        fields["intervals"][split] = {
            method: {
                metric: to_confidence_interval(means[method][metric], estimate.margin)
                for metric, estimate in estimates[method].items()
            }
            for method in entries
        }
        fields["margins"][split] = {
            metric: compute_pairwise_margins({m: estimates[m][metric] for m in entries})
            for metric in estimates["identity"]
        }
        fields["blocks"][split] = estimates["identity"]["kid"].block_count
    return fields


def summarize_reference_kid(split_entry: dict[str, Any]) -> ReferenceKID:
    kid, margin = split_entry["scores"]["kid"], build_estimates([split_entry])["kid"].margin
    return ReferenceKID(kid=kid, interval=to_confidence_interval(kid, margin))


def build_estimates(split_entries: list[dict[str, Any]]) -> dict[str, Estimate]:
    """Stack each metric's jackknife scores over the seeds. A stored null becomes NaN."""
    return {
        metric: Estimate(np.array([entry["parts"][metric] for entry in split_entries], float))
        for metric in split_entries[0]["parts"]
    }


def average_scores(by_seed: list[dict[str, Any]]) -> Scores:
    """Average each metric over the seeds. `kid_std` is None for two frames."""
    columns = {metric: [scores[metric] for scores in by_seed] for metric in by_seed[0]}
    return {metric: None if None in values else fmean(values) for metric, values in columns.items()}


def compute_training_seconds(runs: list[Run]) -> float:
    """The mean duration of a run's training steps, without validation."""
    return fmean(sum(entry.seconds for entry in run.history) for run in runs)


def summarize_run(run: Run) -> RunSummary:
    record = run.record
    assert record.selected is not None  # the run is finished
    fields = record.model_dump(include={"steps", "select_by", "commit", "hardware"})
    return RunSummary(**fields, selected_step=record.selected.step, history=run.history)
