"""Checks that a CUDA graph of a step trains exactly as the eager step does.

A graph replays GPU kernels and nothing else. Whatever a step does on the host would be lost.
"""

import io
import random
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from types import FunctionType
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sim2real_lib.data.loaders import Batch
from sim2real_lib.devices import seed_generators
from sim2real_lib.files import hash_values
from sim2real_lib.fingerprint import list_changes
from sim2real_lib.fingerprint.syntax import FunctionSyntax, list_global_names
from sim2real_lib.fingerprint.tensors import Entry
from sim2real_lib.fingerprint.traversal import Traversal
from sim2real_lib.training.recipe import Recipe

type StepFunction = Callable[[Batch], dict[str, Tensor]]

# GPU kernels sum in a varying order, so two eager steps differ too. A replay may differ from an
# eager step by NOISE_FACTOR times that noise, plus TOLERANCE, relative to the size of the update.
NOISE_FACTOR, TOLERANCE = 4, 0.01


class CaptureError(Exception):
    """The step cannot run as a CUDA graph. The message is the reason."""


def has_spare_memory(device: torch.device) -> bool:
    """Whether the GPU has room for three times the trainable state and a deployed copy."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return free_bytes > 3 * torch.cuda.memory_allocated(device) + 2e9


class HostTraversal(Traversal):
    """Records the values on the host, and of a device's tensors only their addresses."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        super().__init__(is_exact=True)
        self.device = device
        self.tensors: list[Tensor] = []
        self.visit_roots({"objective": recipe.objective, "optimizers": recipe.optimizers})

    def read_syntax(self, function: FunctionType) -> FunctionSyntax:
        """Follow the globals without reading the source, which may be edited during training."""
        code = function.__code__
        return FunctionSyntax("", list_global_names(code), list(code.co_names), [], [])

    def describe_tensor(self, tensor: Tensor) -> Entry:
        if tensor.device.type != self.device.type:
            return super().describe_tensor(tensor)
        self.tensors.append(tensor)
        return f"the tensor at {tensor.data_ptr():#x}"


class HostMonitor:
    """A context around one eager step. Afterwards, `reason` names what it did on the host."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.reason = recipe, device, ""

    def __enter__(self) -> Self:
        self.entries = HostTraversal(self.recipe, self.device).entries
        self.rng_hash = hash_host_generators()
        self.stack = ExitStack()
        self.stdout = self.stack.enter_context(redirect_stdout(io.StringIO()))
        self.stderr = self.stack.enter_context(redirect_stderr(io.StringIO()))
        self.warnings = self.stack.enter_context(warnings.catch_warnings(record=True))
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        if self.device.type == "cuda":
            self.stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
        return self

    def __exit__(self, *exception: object) -> None:
        self.stack.close()
        sys.stdout.write(self.stdout.getvalue())
        sys.stderr.write(self.stderr.getvalue())
        syncs = [w for w in self.warnings if "synchronizing CUDA operation" in str(w.message)]
        if syncs:
            location = f"{Path(syncs[0].filename).name}, line {syncs[0].lineno}"
            self.reason = f"the step waits for the GPU, as `.item()` does ({location})"
        elif self.stdout.getvalue() or self.stderr.getvalue():
            self.reason = "the step prints"
        elif hash_host_generators() != self.rng_hash:
            self.reason = "the step draws random numbers on the CPU"
        elif changes := list_changes(self.entries, HostTraversal(self.recipe, self.device).entries):
            self.reason = f"the step changes a Python value ({changes[0]})"


def hash_host_generators() -> str:
    numpy_state = [np.asarray(part).tobytes() for part in np.random.get_state()]
    return hash_values(random.getstate(), numpy_state, torch.get_rng_state().numpy().tobytes())


class TrainingState:
    """Every tensor that a step may update, and a snapshot of them and of the GPU's generator."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        moments = {
            id(t) for o in recipe.optimizers.values() for t in tree_leaves(list(o.state.values()))
        }
        kinds: defaultdict[object, list[Tensor]] = defaultdict(list)
        for tensor in HostTraversal(recipe, device).tensors:
            if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter):  # not frozen
                # Each kind is compared on its own scale: a step count would hide an Adam moment.
                kind = tensor.requires_grad, id(tensor) in moments, tensor.ndim == 0, tensor.dtype
                kinds[kind].append(tensor.detach())
        self.tensors = [tensor for tensors in kinds.values() for tensor in tensors]
        self.kind_counts = [len(tensors) for tensors in kinds.values()]
        self.learning_rates = [g["lr"] for o in recipe.optimizers.values() for g in o.param_groups]
        self.device = device
        self.storage = device if has_spare_memory(device) else torch.device("cpu")
        self.snapshot, self.rng_state = self.copy_tensors(), torch.cuda.get_rng_state(device)

    def copy_tensors(self) -> list[Tensor]:
        return [tensor.to(self.storage, copy=True) for tensor in self.tensors]

    def restore_snapshot(self) -> None:
        for tensor, saved in zip(self.tensors, self.snapshot, strict=True):
            tensor.copy_(saved)
        torch.cuda.set_rng_state(self.rng_state, self.device)

    def run_trial(self, step: StepFunction, batch: Batch) -> Tensor:
        """Take one step from the snapshot, and return its losses.

        The batch, seed and learning rates differ from those of a capture, so that any of them that
        a graph holds as a constant shows as a difference.
        """
        self.restore_snapshot()
        seed_generators(0, self.device)
        for learning_rate in self.learning_rates:
            learning_rate.mul_(0.5)
        flipped = Batch(*(tensor.clone().copy_(tensor.flip(-1, -2)) for tensor in batch))
        return torch.stack(list(step(flipped).values()))

    def measure_distances(self, reference: list[Tensor]) -> Tensor:
        """Return the Euclidean distance from `reference` for each kind of tensor."""
        pairs = zip(self.tensors, reference, strict=True)
        norms = torch.stack([(a.float() - b.to(self.device).float()).norm() for a, b in pairs])
        return torch.stack([part.norm() for part in norms.split(self.kind_counts)])


def verify_replay[Graph: StepFunction](
    state: TrainingState, batch: Batch, run_eager: StepFunction, capture: Callable[[Batch], Graph]
) -> Graph:
    """Return `capture(batch)`, if its replay equals an eager step from the same state."""

    def measure_errors(step: StepFunction) -> Tensor:
        losses = state.run_trial(step, batch)
        loss_error = (losses - expected_losses).norm() / expected_losses.norm()
        return torch.cat([state.measure_distances(expected) / update_sizes, loss_error[None]])

    expected_losses, expected = state.run_trial(run_eager, batch), state.copy_tensors()
    update_sizes = state.measure_distances(state.snapshot).clamp_min(1e-20)
    noise = measure_errors(run_eager)
    state.restore_snapshot()
    graph = capture(batch)
    graph(batch)  # so that the trial below is not the first replay
    errors = measure_errors(graph)
    # If the eager step itself diverges, `fit` reports the loss that is not finite.
    if noise.isfinite().all() and not (errors <= NOISE_FACTOR * noise + TOLERANCE).all():
        raise CaptureError(f"a replay differs from the eager step by {errors.max():.0%}")
    return graph
