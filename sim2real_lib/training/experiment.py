"""An experiment binds a profile, a data source and a seed to an output directory and its runs."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from sim2real_lib.data.frames import Frames, load_frames
from sim2real_lib.data.manifest import Manifest, get_dataset_name, is_builtin_dataset, open_dataset
from sim2real_lib.data.streets import STREETS
from sim2real_lib.devices import configure_process, get_distributed_state, resolve_dtype
from sim2real_lib.files import hash_values, resolve_user_path
from sim2real_lib.methods import METHODS
from sim2real_lib.metrics.scores import Scorer
from sim2real_lib.settings import load_profile, validate_seed
from sim2real_lib.training import runner
from sim2real_lib.training.output_lock import share_directory
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.run import Run


class Experiment:
    def __init__(
        self, profile: str = "quick", data: str = "streets", seed: int = 7, out: str | None = None
    ) -> None:
        configure_process()
        is_file = ".toml" in profile.lower()
        self.settings = load_profile(resolve_user_path(profile) if is_file else profile)
        self.profile, self.data, self.seed = Path(profile).stem, data, validate_seed(seed)
        self.data_name = get_dataset_name(data)
        self.output_directory = resolve_user_path(out or f"build/{self.data_name}-{self.profile}")
        self.device: torch.device = get_distributed_state().device

    @property
    def dtype(self) -> torch.dtype:  # of training
        return resolve_dtype(self.settings.precision, self.device)

    @cached_property
    def manifest(self) -> Manifest:
        return open_dataset(self.data, self.settings, self.output_directory)

    @cached_property
    def frames(self) -> dict[str, Frames]:
        with get_distributed_state().main_process_first():  # the other ranks reuse its cache
            manifest, cache_directory = self.manifest, self.output_directory / "cache"
            with self.share_output_directory():
                return load_frames(manifest, self.settings.size, cache_directory)

    def share_output_directory(self) -> AbstractContextManager[None]:
        """Exclude processes with other frames, which would replace the cache and the runs."""
        is_builtin = is_builtin_dataset(self.data)
        data = self.data if is_builtin else resolve_user_path(self.data).resolve()
        streets = self.settings.streets if self.data == STREETS else None
        height, width = self.settings.size
        description = f"using {self.output_directory} for {data} at {height}x{width}"
        key = hash_values(data, height, width, streets)
        return share_directory(self.output_directory, key, description)

    @property
    def methods(self) -> list[str]:
        """The methods that can be trained on this data."""
        return [name for name, m in METHODS.items() if self.manifest.paired or not m.requires_pairs]

    def copy_for_seeds(self, seeds: Sequence[int] = ()) -> list[Self]:
        """Return this experiment once for each of `seeds`, or else of the profile's seeds."""
        copies = {seed: copy.copy(self) for seed in seeds or self.settings.seeds}
        for seed, experiment in copies.items():
            experiment.seed = validate_seed(seed)
        return list(copies.values())

    def describe_data(self) -> None:
        runner.log_dataset(self.manifest, self.frames)

    def scorer(self, split: str) -> Scorer:
        frames, inception = self.frames[split], self.settings.inception
        return Scorer(frames.real, inception, self.device, frames.paired, frames.release_pages)

    def recipe(self, method: str) -> Recipe:
        """Build the method's recipe, with the same initial weights on every call."""
        return runner.build_recipe(self, method)

    def get_run(self, method: str) -> Run:
        return Run(self.output_directory / "runs" / method / f"seed-{self.seed}")

    def get_trial_run(self, name: str) -> Run:
        """Return a run outside runs/, so that the article's runs stay unchanged."""
        return Run(self.output_directory / "trials" / name / f"seed-{self.seed}")

    def fit(self, recipe: Recipe, run: Run | None = None) -> Run:
        """Train, resume or reuse the recipe's run. A stale run is archived first."""
        return runner.fit_run(self, recipe, run or self.get_run(recipe.method))

    def find_stale_reason(self, method: str) -> str | None:
        """Return None if the method's run is finished, intact and current, or else the reason."""
        return runner.find_stale_reason(self, method)

    def ensure_run(self, method: str) -> Run:
        """Return the method's run as its notebook left it. If that may be stale, `fit` decides."""
        is_current = self.find_stale_reason(method) is None
        return self.get_run(method) if is_current else self.fit(self.recipe(method))
