"""Connecting `fit` to a run: resuming, validation, checkpoint files and progress."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sim2real_lib.checkpoints import (
    HistoryEntry,
    compute_reference_output,
    select_checkpoint,
    write_weights,
)
from sim2real_lib.data.frames import Frames
from sim2real_lib.devices import get_distributed_state
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import write_atomically
from sim2real_lib.images import to_image
from sim2real_lib.metrics.scores import Scorer
from sim2real_lib.models.translator import (
    Translator,
    copy_sharing_frozen_weights,
    get_trainable_state,
    load_partial_state,
    translate_frames,
)
from sim2real_lib.training.cuda_graph import build_step_function
from sim2real_lib.training.distributed import broadcast_tensors
from sim2real_lib.training.fit import fit
from sim2real_lib.training.progress import Progress
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.run import Run
from sim2real_lib.training.step import prepare_recipe
from sim2real_lib.training.threads import ThreadLimiter

logger = logging.getLogger(__name__)


class Trainer:
    """Trains a copy of `recipe`, so that a notebook cell can run twice."""

    def __init__(
        self, recipe: Recipe, run: Run, val: Frames, scorer: Scorer, dtype: torch.dtype
    ) -> None:
        self.run, self.val, self.scorer, self.dtype = run, val, scorer, dtype
        self.device, process_count = scorer.device, get_distributed_state().num_processes
        if recipe.schedule and recipe.schedule.batch < process_count:
            logger.info(f"{recipe.method}: batch_size is raised to num_processes={process_count}.")
            schedule = recipe.schedule.model_copy(update={"batch": process_count})
            recipe = replace(recipe, schedule=schedule)
        self.untrained_translator = recipe.translator
        self.recipe = prepare_recipe(recipe, self.device, dtype)
        self.networks = self.recipe.collect_networks()
        self.batch_size = recipe.schedule.batch if recipe.schedule else 0
        self.history: list[HistoryEntry] = []
        self.example_indices = val.select_example_indices(1)

    def train_to_end(self, frames: Frames, seed: int, threads: ThreadLimiter) -> None:
        """Train from the run's last checkpoint to the end of the schedule."""
        if state := self.run.load_state():
            self.restore_state(state)
        broadcast_tensors(get_trainable_state(self.networks).values())
        if self.recipe.schedule is None:
            return None if self.history else self.save_checkpoint(0, 0.0, {})
        start_step = self.history[-1].step if self.history else 0
        step_count = self.recipe.schedule.count_steps(len(frames))
        if get_distributed_state().is_main_process:
            self.run.update_record(steps=step_count)
        progress = Progress(self.recipe.method, start_step, step_count, self.render_preview)

        def report_step(losses: dict[str, float]) -> None:
            progress.report_step(losses)
            threads.update_thread_count()

        run_step = build_step_function(self.recipe, self.dtype, step_count - start_step)
        with closing(progress):
            fit(self.recipe, run_step, frames, seed, start_step, self.save_checkpoint, report_step)

    def restore_state(self, state: dict[str, Any]) -> None:
        self.history = [HistoryEntry(**entry) for entry in state["history"]]
        distributed_state, directory = get_distributed_state(), self.run.directory
        if (saved_batch_size := self.history[-1].batch) != self.batch_size:
            raise Sim2RealError(
                f"Cannot resume {directory}: the checkpoint has batch_size={saved_batch_size}, but "
                f"num_processes={distributed_state.num_processes} gives batch_size="
                f"{self.batch_size}. Use the original process count or another --out."
            )
        try:
            expected_keys = set(get_trainable_state(self.networks))
            load_partial_state(self.networks, state.pop("networks"), expected_keys)
            saved_optimizers = state.pop("optimizers")
            for name, optimizer in self.recipe.optimizers.items():
                # The parameter groups stay: they hold the initial rates, and this device's options.
                saved = {"state": saved_optimizers[name]["state"]}
                optimizer.load_state_dict(optimizer.state_dict() | saved)
        except (RuntimeError, KeyError, ValueError) as error:
            raise Sim2RealError(
                f"Cannot resume {directory}: last.pt does not fit the recipe ({error}). "
                "Remove that file to train from the start."
            ) from error
        logger.info(f"{self.recipe.method}: resuming from step {self.history[-1].step}.")
        if distributed_state.is_main_process:  # the last process may have stopped after last.pt
            self.save_checkpoint_outputs(self.deploy_translator())

    def deploy_translator(self) -> Translator:
        """Return what loading the run would give now: in fp32, whatever the training precision."""
        original = self.untrained_translator
        translator = copy_sharing_frozen_weights(original, original)
        state = self.recipe.translator.get_checkpoint_state()
        load_partial_state(translator, state, set(original.get_checkpoint_state()))
        # Adapters are merged on the CPU, or the GPU would hold three copies of a backbone.
        return translator.optimize_for_inference(owns_weights=False).to(self.device)

    def save_checkpoint(self, step: int, seconds: float, losses: dict[str, float]) -> None:
        if not get_distributed_state().is_main_process:
            return
        translator = self.deploy_translator()
        scores = self.run_validation(translator)
        self.history.append(
            HistoryEntry(
                step=step, batch=self.batch_size, seconds=seconds, losses=losses, val=scores
            )
        )
        state = {
            "networks": get_trainable_state(self.networks),
            "optimizers": {name: o.state_dict() for name, o in self.recipe.optimizers.items()},
            "history": [entry.model_dump() for entry in self.history],
        }
        self.run.save_state(state)
        self.save_checkpoint_outputs(translator)

    def run_validation(self, translator: Translator) -> dict[str, Any]:
        metrics = [self.recipe.select_by or "l1"]
        scores = self.scorer.score_translator(translator, self.val.synthetic, metrics)
        if (scores["structure"] or 0) < 0:
            logger.warning(
                "Warning: this checkpoint inverts brightness: the luminance correlation of input "
                f"and output is {scores['structure']:.2f}."
            )
        return scores

    def save_checkpoint_outputs(self, translator: Translator) -> None:
        """Write the files that follow from last.pt: preview, selected weights and history."""
        entry, example = self.history[-1], self.val.synthetic[self.example_indices]
        with write_atomically(self.run.directory / f"preview-{entry.step}.png") as path:
            to_image(translate_frames(translator, example, self.device)[0]).save(path)
        if select_checkpoint(self.history, self.recipe.select_by) is entry:
            state = self.recipe.translator.get_checkpoint_state()
            write_weights(self.run.weights_path, state, compute_reference_output(translator))
        self.run.save_history(self.history)

    def render_preview(self) -> Tensor:
        """Return one val frame, its current translation and the real frame, side by side."""
        x, y = self.val.synthetic[self.example_indices], self.val.real[self.example_indices]
        try:
            generated = translate_frames(self.recipe.translator, x, self.device, self.dtype)
        except torch.OutOfMemoryError:  # an eager pass cannot use a CUDA graph's memory pool
            generated = x[..., :0]
        finally:
            self.networks.train()
        return torch.cat([x, generated, y], dim=-1)[0]
