"""What a run's fingerprint covers, and whether a stored run is still current."""

import pkgutil
from pathlib import Path
from typing import Any

from sim2real_lib.checkpoints import select_checkpoint
from sim2real_lib.data.frames import Frames
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.fingerprint import (
    Fingerprint,
    compute_fingerprint,
    list_changes,
    list_code_changes,
    list_edited_files,
)
from sim2real_lib.methods import METHODS
from sim2real_lib.metrics.scores import Scorer
from sim2real_lib.settings import MINIATURE, Schedule, Settings
from sim2real_lib.training.fit import fit
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.run import Run, find_format_mismatch, format_changes
from sim2real_lib.training.step import EagerStep, prepare_recipe
from sim2real_lib.training.trainer import Trainer


def compute_run_fingerprint(
    recipe: Recipe, seed: int, settings: Settings, frames: dict[str, Frames], output_directory: Path
) -> Fingerprint:
    """Describe everything on which the selected weights depend."""
    roots: dict[str, object] = {"seed": seed} | get_data_hashes(frames) | vars(recipe)
    if recipe.schedule:
        # The section's other settings shape the networks and optimizers, which are traversed.
        roots["schedule"] = recipe.schedule.model_dump(include=set(Schedule.model_fields))
        roots["precision"] = settings.precision
    if recipe.select_by == "kid":
        roots["inception"] = settings.inception
    roots |= get_code_roots(recipe.method, has_steps=recipe.schedule is not None)
    return compute_fingerprint(roots, output_directory)


def get_code_roots(method: str, has_steps: bool) -> dict[str, object]:
    """Return the code that builds, trains and selects a run, and that no recipe refers to."""
    builders = {name: row.builder for name, row in METHODS.items()}
    builder = (builders | {MINIATURE: METHODS["turbo"].prerequisite}).get(method)
    roots: dict[str, object] = {"builder": builder and pkgutil.resolve_name(builder)}
    if has_steps:
        roots["training"] = [fit, EagerStep, prepare_recipe, Recipe, Schedule, Frames]
        roots["selection"] = [select_checkpoint, Scorer, Trainer.run_validation]
        roots["saving"] = [Trainer.deploy_translator, Trainer.save_checkpoint_outputs]
    return roots


def get_data_hashes(frames: dict[str, Frames]) -> dict[str, object]:
    hashes = {
        f"data.{name}": split.content_hash for name, split in frames.items() if name != "test"
    }
    return {"data.paired": frames["train"].paired, **hashes}


def find_run_changes(
    run: Run,
    section: str | None,
    settings: Settings,
    frames: dict[str, Frames],
    output_directory: Path,
) -> str | None:
    """Say why `run` is stale, without building its recipe, and so accepting edits made in cells.

    `section` is the table of the profile that the run's builder reads.
    """
    try:
        record = run.record
        if not record.finished:
            return "Its training has not finished."
        run.verify_outputs()
    except Sim2RealError as error:
        return str(error)
    if reason := find_format_mismatch(record):
        return reason
    roots = get_data_hashes(frames) | get_code_roots(record.method, has_steps=record.steps > 0)
    current = select_settings(settings.model_dump(mode="json"), section)
    current |= {k: v for k, v in compute_fingerprint(roots).items() if not k.startswith("code.")}
    stored = select_settings(record.settings, section) | record.fingerprints
    changes = list_changes({key: stored[key] for key in current if key in stored}, current)
    changes += list_code_changes(record.fingerprints, output_directory)
    return format_changes(changes + list_edited_files(record.user_modules))


def select_settings(settings: dict[str, Any], section: str | None) -> Fingerprint:
    """Flatten the settings that a method reads into keys such as `settings.paired.batch`."""
    if section is None:
        return {}
    values = {name: settings.get(name) for name in ("precision", "inception")}
    values |= {f"{section}.{name}": value for name, value in settings.get(section, {}).items()}
    return {f"settings.{name}": repr(value) for name, value in values.items()}
