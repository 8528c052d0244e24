"""Running `train_step` as a CUDA graph: one launch for the whole step, instead of thousands.

For each batch shape, the first steps run eagerly while `capture_checks` watches them. The step is
then captured, and replayed only if the replay matches eager steps from the same state.
"""

import gc
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sim2real_lib.data.loaders import Batch
from sim2real_lib.devices import get_distributed_state
from sim2real_lib.models.graphed import raise_on_synchronization
from sim2real_lib.training.capture_checks import (
    CaptureError,
    HostMonitor,
    TrainingState,
    has_spare_memory,
    verify_replay,
)
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.step import EagerStep, train_step

logger = logging.getLogger(__name__)

type Losses = dict[str, Tensor]

EAGER_STEP_COUNT = 2  # the first creates the optimizers' state, and the second is monitored
# Compiling takes up to 20 s and saves about a millisecond a step, so it pays off from here.
MIN_COMPILED_STEP_COUNT = 25_000
COMPILED_LOSS_TOLERANCE = 0.03  # fused kernels round less often than bf16 operators do


def build_step_function(recipe: Recipe, dtype: torch.dtype, step_count: int) -> EagerStep:
    """Return the fastest way to take `step_count` steps with a recipe from `prepare_recipe`."""
    state = get_distributed_state()
    if state.device.type != "cuda":
        return EagerStep(recipe, dtype)
    if state.num_processes > 1:
        logger.info(f"{recipe.method}: steps run eagerly, because several processes share them.")
        return EagerStep(recipe, dtype)
    return GraphedStep(recipe, dtype, should_compile=step_count >= MIN_COMPILED_STEP_COUNT)


class GraphedStep(EagerStep):
    def __init__(self, recipe: Recipe, dtype: torch.dtype, should_compile: bool = False) -> None:
        super().__init__(recipe, dtype)
        self.device, self.should_compile = get_distributed_state().device, should_compile
        self.graphs: dict[tuple[torch.Size, ...], StepGraph] = {}
        self.eager_counts: Counter[tuple[torch.Size, ...]] = Counter()
        self.stream = torch.cuda.Stream(self.device)
        self.is_enabled = True
        if should_compile:
            torch.compiler.reset()  # or the runs of one process would exhaust the recompile limit

    def __call__(self, batch: Batch) -> Losses:
        shapes = tuple(tensor.shape for tensor in batch)
        if shapes in self.graphs:
            return self.graphs[shapes](batch)
        with self.use_capture_stream():
            self.eager_counts[shapes] += 1
            if self.is_enabled and self.eager_counts[shapes] == EAGER_STEP_COUNT:
                return self.run_monitored_step(batch)
            if self.is_enabled and self.eager_counts[shapes] > EAGER_STEP_COUNT:
                try:
                    self.graphs[shapes] = self.capture_graph(batch)
                except CaptureError as error:
                    self.disable_graphs(str(error))
            return self.graphs.get(shapes, self.run_eager)(batch)

    def run_eager(self, batch: Batch) -> Losses:
        return train_step(self.recipe, batch, self.dtype)

    def run_monitored_step(self, batch: Batch) -> Losses:
        with HostMonitor(self.recipe, self.device) as monitor:
            losses = self.run_eager(batch)
        if monitor.reason:
            self.disable_graphs(monitor.reason)
        return losses

    def disable_graphs(self, reason: str) -> None:
        logger.warning(f"{self.recipe.method}: steps run eagerly, without a CUDA graph: {reason}.")
        self.is_enabled = False
        self.free_graphs()

    def free_graphs(self) -> None:
        super().release_memory()  # the gradients lie in the graphs' memory pool
        self.graphs.clear()
        torch.cuda.empty_cache()

    def capture_graph(self, batch: Batch) -> StepGraph:
        """Capture and verify the step for this batch's shape. The training state is unchanged."""
        state = TrainingState(self.recipe, self.device)
        # The rare short batch at the end of an epoch would not repay its own compilation.
        is_full_batch = self.recipe.schedule and len(batch[0]) == self.recipe.schedule.batch
        try:
            if (
                self.should_compile
                and is_full_batch
                and (graph := self.compile_graph(state, batch))
            ):
                return graph
            return verify_replay(state, batch, self.run_eager, self.record_graph)
        finally:
            state.restore_snapshot()

    def compile_graph(self, state: TrainingState, batch: Batch) -> StepGraph | None:
        """Capture the step with compiled networks, if they compile and give the same losses."""
        expected = state.run_trial(self.run_eager, batch)
        try:
            with compile_networks(self.recipe):
                error = (state.run_trial(self.run_eager, batch) - expected).norm() / expected.norm()
                if error <= COMPILED_LOSS_TOLERANCE:
                    return verify_replay(state, batch, self.run_eager, self.record_graph)
                cause = f"its losses differ by {error:.0%}"
        except torch._dynamo.exc.TorchDynamoException as exception:
            cause = str(exception).strip().partition("\n")[0]
        logger.warning(f"{self.recipe.method}: the step is not compiled: {cause}")
        self.should_compile = False
        return None

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Capture needs a side stream. Autograd ties its nodes to the stream of earlier steps."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def record_graph(self, batch: Batch) -> StepGraph:
        super().release_memory()
        # Only one graph runs at a time, and its outputs are copied, so all can share their memory.
        pool = next((step.graph.pool() for step in self.graphs.values()), None)
        graph, inputs = torch.cuda.CUDAGraph(), Batch(*(tensor.clone() for tensor in batch))
        gc.disable()  # destroying another graph would invalidate the capture
        try:
            with (
                torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"),
                raise_on_synchronization(),  # before CUDA sees it, so that the capture ends cleanly
            ):
                losses = self.run_eager(inputs)
                outputs = torch.stack(list(losses.values()))
        except RuntimeError as error:
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            raise CaptureError(f"the capture failed ({cause})") from error
        finally:
            gc.enable()
        return StepGraph(graph, inputs, list(losses), outputs)

    def release_memory(self) -> None:
        """On a small GPU, free the graphs' memory. The next step captures them again."""
        super().release_memory()
        if not has_spare_memory(self.device):
            self.free_graphs()


class StepGraph:
    """A captured step, which reads its batch from `inputs` and writes its losses to `outputs`."""

    def __init__(
        self, graph: torch.cuda.CUDAGraph, inputs: Batch, names: list[str], outputs: Tensor
    ) -> None:
        self.graph, self.inputs, self.names, self.outputs = graph, inputs, names, outputs

    def __call__(self, batch: Batch) -> Losses:
        for buffer, tensor in zip(self.inputs, batch, strict=True):
            buffer.copy_(tensor)
        self.graph.replay()
        return dict(zip(self.names, self.outputs.clone(), strict=True))


@contextmanager
def compile_networks(recipe: Recipe) -> Iterator[None]:
    """Compile each network's `forward` within the context. A graph keeps the compiled kernels."""
    networks: list[Any] = list(recipe.collect_networks().values())
    options: Any = {"fallback_random": True}  # the same dropout masks as an eager step
    originals = [vars(network).get("forward") for network in networks]
    compiled = [torch.compile(n.forward, dynamic=False, options=options) for n in networks]
    for network, forward in zip(networks, compiled, strict=True):
        network.forward = forward
    try:
        yield
    finally:
        for network, original in zip(networks, originals, strict=True):
            del network.forward
            if original:
                network.forward = original
