"""The one training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from sim2real_lib.data.frames import Frames
from sim2real_lib.devices import get_distributed_state, seed_generators
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.models.translator import get_trainable_state
from sim2real_lib.settings import Schedule
from sim2real_lib.training.distributed import broadcast_tensors
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.step import EagerStep

LOSS_READ_SECONDS = 0.2  # reading a loss waits for the GPU, so we read those of many steps at once


class CheckpointWriter(Protocol):
    """Validates and saves a checkpoint, given all of its history entry but the val scores."""

    def __call__(self, step: int, seconds: float, losses: dict[str, float]) -> None: ...


def fit(
    recipe: Recipe,
    run_step: EagerStep,
    frames: Frames,
    seed: int,
    start_step: int,
    save_checkpoint: CheckpointWriter,
    report_step: Callable[[dict[str, float]], None],
) -> None:
    """Train a prepared recipe from `start_step` on. `run_step` calls or replays `train_step`."""
    schedule, state = recipe.schedule, get_distributed_state()
    assert schedule is not None
    step_count, device = schedule.count_steps(len(frames)), state.device
    crop = None if schedule.crop == "none" else schedule.crop
    loader = recipe.loader(
        frames.cache_on_device(device), schedule.batch, crop, seed, device=device
    )
    schedulers = build_schedulers(recipe, start_step, step_count)

    for stop_step in list_checkpoint_steps(schedule, step_count, start_step):
        log, start_time = LossLog(recipe.method, start_step, report_step), time.perf_counter()
        for step in range(start_step, stop_step):
            # Like the batch, dropout and augmentation depend on the seed and the step alone.
            entropy = np.random.SeedSequence([seed, step, state.process_index])
            seed_generators(int(entropy.generate_state(1)[0]), device)
            log.append_losses(run_step(loader[step]))
            for scheduler in schedulers:
                scheduler.step()
        losses, seconds = log.compute_means(), time.perf_counter() - start_time
        run_step.release_memory()
        synchronize_networks(recipe, stop_step)
        save_checkpoint(stop_step, seconds, losses)
        start_step = stop_step


def build_schedulers(recipe: Recipe, start_step: int, step_count: int) -> list[LambdaLR]:
    """With `decay`, the learning rates fall linearly to zero over the second half of training."""

    def compute_factor(steps_taken: int) -> float:
        return min(1, 2 * (1 - (start_step + steps_taken) / step_count))

    has_decay = recipe.schedule and recipe.schedule.decay
    return [LambdaLR(o, compute_factor) for o in recipe.optimizers.values() if has_decay]


def list_checkpoint_steps(schedule: Schedule, step_count: int, start_step: int) -> list[int]:
    count = min(schedule.checkpoints, step_count)
    steps = (math.ceil(step_count * (index + 1) / count) for index in range(count))
    return [step for step in steps if step > start_step]


def synchronize_networks(recipe: Recipe, step: int) -> None:
    """Make all ranks equal before a checkpoint, and refuse to save non-finite weights."""
    networks = recipe.collect_networks()
    broadcast_tensors(networks.buffers())  # each rank has its own batch statistics
    state = get_trainable_state(networks)  # a finite loss can still have had a NaN gradient
    sums = torch.stack([tensor.float().sum() for tensor in state.values()]).tolist()
    for name, value in zip(state, sums, strict=True):
        require_finite(value, f"{recipe.method}'s weight {name}", step)


@dataclass
class LossLog:
    """Keeps each step's losses on the device, and periodically reads, checks and reports them."""

    method: str
    start_step: int
    report_step: Callable[[dict[str, float]], None]

    def __post_init__(self) -> None:
        self.pending: list[dict[str, Tensor]] = []
        self.totals: dict[str, float] = {}
        self.step_count, self.read_time = 0, time.monotonic()

    def append_losses(self, losses: dict[str, Tensor]) -> None:
        self.pending.append(losses)
        if time.monotonic() > self.read_time + LOSS_READ_SECONDS:
            self.read_losses()

    def read_losses(self) -> None:
        tensors = [loss for losses in self.pending for loss in losses.values()]
        values = iter(torch.stack(tensors).tolist() if tensors else [])
        for names in self.pending:
            self.step_count += 1
            losses = {name: next(values) for name in names}
            for name, value in losses.items():
                step = self.start_step + self.step_count
                require_finite(value, f"{self.method}'s loss {name}", step)
                self.totals[name] = self.totals.get(name, 0) + value
            self.report_step(losses)
        self.pending, self.read_time = [], time.monotonic()

    def compute_means(self) -> dict[str, float]:
        self.read_losses()
        return {name: total / self.step_count for name, total in self.totals.items()}


def require_finite(value: float, name: str, step: int) -> None:
    if not math.isfinite(value):
        raise Sim2RealError(
            f"{name} is {value} at step {step}. Try a lower learning rate. "
            "The run keeps its last valid checkpoint."
        )
