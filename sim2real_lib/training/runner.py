"""What an Experiment delegates: building a recipe with its prerequisite, and fitting its run."""

import logging
import pkgutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sim2real_lib.checkpoints import RunRecord, describe_translator, select_checkpoint
from sim2real_lib.data.frames import Frames, load_frames
from sim2real_lib.data.manifest import Manifest
from sim2real_lib.devices import (
    describe_hardware,
    format_dtype,
    get_distributed_state,
    handle_out_of_memory,
    release_cached_memory,
)
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import (
    ensure_cached_directory,
    hash_files,
    is_cached_directory_valid,
    resolve_user_path,
)
from sim2real_lib.fingerprint import hash_user_modules
from sim2real_lib.methods import METHODS
from sim2real_lib.settings import MINIATURE, Settings
from sim2real_lib.streams.scan import describe_stream
from sim2real_lib.training.provenance import get_git_revision
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.run import Run, prepare_run
from sim2real_lib.training.staleness import compute_run_fingerprint, find_run_changes
from sim2real_lib.training.threads import ThreadLimiter
from sim2real_lib.training.trainer import Trainer

if TYPE_CHECKING:
    from sim2real_lib.training.experiment import Experiment

logger = logging.getLogger(__name__)


def log_dataset(manifest: Manifest, frames: dict[str, Frames]) -> None:
    counts = ", ".join(f"{len(split)} {name}" for name, split in frames.items())
    logger.info(f"{'Pairs' if manifest.paired else 'No pairs. Synthetic frames'}: {counts}.")
    for note in manifest.notes:
        logger.info(note)
    for name, domain in manifest.domains.items():
        if streams := domain.excluded_streams:
            count, example = sum(len(s.file_names) for s in streams), describe_stream(streams[0])
            logger.info(f"Left out: {count:,} {name} file(s), such as {example}.")
    if paths := manifest.unmatched_paths:
        logger.info(f"Left out: {len(paths)} image(s) without a counterpart, such as {paths[0]}.")


def build_recipe(experiment: Experiment, name: str) -> Recipe:
    if name not in METHODS:
        raise Sim2RealError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    if name not in experiment.methods:
        raise Sim2RealError(
            f"{name} learns from pairs, and {experiment.data} has none. Choose from "
            f"{', '.join(experiment.methods)}; or, if it has, write `paired = true` in splits.toml."
        )
    method, settings = METHODS[name], experiment.settings
    if method.prerequisite:
        backbone = str(resolve_backbone(experiment, method.prerequisite))
        turbo = settings.turbo.model_copy(update={"backbone": backbone})
        settings = settings.model_copy(update={"turbo": turbo})
    return call_builder(experiment, method.builder, settings)


def call_builder(experiment: Experiment, builder: str, settings: Settings) -> Recipe:
    build, frames = pkgutil.resolve_name(builder), experiment.frames["train"]
    with ThreadLimiter(experiment.device):
        torch.manual_seed(experiment.seed)
        return build(settings, frames)


def resolve_backbone(experiment: Experiment, builder: str) -> str | Path:
    """Return a hub name, a user's directory, or the miniature's, which is pretrained if need be."""
    name = experiment.settings.turbo.backbone
    if name != MINIATURE:
        return resolve_user_path(name) if resolve_user_path(name).is_dir() else name
    recipe = call_builder(experiment, builder, experiment.settings)
    run = fit_run(experiment, recipe, get_miniature_run(experiment))

    def save_backbone(directory: Path) -> None:
        miniature: Any = run.translator(like=recipe.translator)
        miniature.save_pretrained(directory)

    with get_distributed_state().main_process_first():
        return ensure_cached_directory(get_backbone_directory(run), save_backbone)


def get_miniature_run(experiment: Experiment) -> Run:
    return Run(experiment.output_directory / MINIATURE / f"seed-{experiment.seed}")


def get_backbone_directory(miniature: Run) -> Path:
    """It is named by the weights' hash, so that an archived run still finds its own backbone."""
    return miniature.directory.with_name(f"backbone-{hash_files([miniature.weights_path])}")


def find_stale_reason(experiment: Experiment, name: str) -> str | None:
    method, run = METHODS[name], experiment.get_run(name)
    context = experiment.settings, experiment.frames, experiment.output_directory
    if reason := find_run_changes(run, method.section, *context):
        return reason
    if method.prerequisite and experiment.settings.turbo.backbone == MINIATURE:
        if reason := find_run_changes(
            miniature := get_miniature_run(experiment), MINIATURE, *context
        ):
            return f"Its backbone is stale. {reason}"
        directory = get_backbone_directory(miniature)
        is_used = directory.name in str(run.record.translator.arguments)
        if not (is_used and is_cached_directory_valid(directory)):
            return "Its backbone has changed."
    return None


def fit_run(experiment: Experiment, recipe: Recipe, run: Run) -> Run:
    recipe.validate_optimizers()
    state, frames = get_distributed_state(), load_train_frames(experiment, recipe)
    lock = run.acquire_lock() if state.is_main_process else nullcontext()
    with experiment.share_output_directory(), lock, ThreadLimiter(experiment.device) as threads:
        record = build_run_record(experiment, recipe, run, frames)
        if state.is_main_process:
            prepare_run(run, record)
        state.wait_for_everyone()
        outcome = {}
        if run.record.finished:
            logger.info(f"{recipe.method}: finished earlier and unchanged, so it is reused.")
        else:
            outcome = train_run(experiment, recipe, run, frames, threads)
            release_cached_memory()
        state.wait_for_everyone()
        if state.is_main_process:  # a reused run is now known to fit this request too
            requested = {name: getattr(record, name) for name in record.model_fields_set}
            run.update_record(**requested, **outcome)
    state.wait_for_everyone()
    return run


def load_train_frames(experiment: Experiment, recipe: Recipe) -> Frames:
    """Return the training split at the recipe's `frame_size`."""
    frames = experiment.frames["train"]
    if recipe.frame_size is None or recipe.frame_size == experiment.settings.size:
        return frames
    manifest = replace(experiment.manifest, splits={"train": frames.files})
    cache_directory = experiment.output_directory / "cache" / recipe.method
    with get_distributed_state().main_process_first():
        return load_frames(manifest, recipe.frame_size, cache_directory)["train"]


def build_run_record(experiment: Experiment, recipe: Recipe, run: Run, train: Frames) -> RunRecord:
    frames = experiment.frames | {"resized": train}
    fingerprint = compute_run_fingerprint(
        recipe, experiment.seed, experiment.settings, frames, experiment.output_directory
    )
    return RunRecord(
        translator=describe_translator(recipe.translator, run.directory),
        method=recipe.method,
        seed=experiment.seed,
        select_by=recipe.select_by,
        settings=experiment.settings.model_dump(mode="json"),
        user_modules=hash_user_modules(fingerprint),
        fingerprints=fingerprint,
    )


def train_run(
    experiment: Experiment, recipe: Recipe, run: Run, frames: Frames, threads: ThreadLimiter
) -> dict[str, Any]:
    """Train `run` to its end. In the main process, return the fields that complete its record."""
    precision, hardware = format_dtype(experiment.dtype), describe_hardware(experiment.device)
    if recipe.schedule:
        logger.info(f"{recipe.method}: training on {hardware}, in {precision}.")
    batch_size, (height, width) = getattr(recipe.schedule, "batch", 1), frames.synthetic.shape[2:]
    with handle_out_of_memory(
        f"{recipe.method} ran out of memory on batches of {batch_size} frames of up to "
        f"{height}x{width}. Lower `batch`, `crop` or `size` in a custom profile."
    ):
        val, scorer = experiment.frames["val"], experiment.scorer("val")
        trainer = Trainer(recipe, run, val, scorer, experiment.dtype)
        trainer.train_to_end(frames, experiment.seed, threads)
    if not get_distributed_state().is_main_process:
        return {}
    return {
        "finished": True,
        "selected": select_checkpoint(trainer.history, recipe.select_by),
        "steps": trainer.history[-1].step,
        "history_hash": hash_files([run.history_path]),
        "commit": get_git_revision(),
        "hardware": hardware,
        "precision": precision,
    }
