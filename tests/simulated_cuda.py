"""CUDA graphs on a CPU: a capture records torch's operators, and a replay runs only those again.

Like a real graph, it keeps Python scalars as constants, works on the tensors that it captured, has
no effect during the capture, and fails if the host reads a tensor.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sim2real_lib.training import cuda_graph, trainer


class SimulatedGraph(TorchDispatchMode):
    active_graph = None

    def __init__(self):
        super().__init__()
        self.calls, self.original_storages = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        # An alias, since an operator such as `unsqueeze_` later changes a tensor's own shape.
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for leaf in tree_leaves(inputs):
            if isinstance(leaf, torch.Tensor):
                storage = leaf.untyped_storage()
                if storage.data_ptr() not in self.original_storages:
                    self.original_storages[storage.data_ptr()] = storage, storage.clone()
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten" and not function.is_view:
            outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, result)
            self.calls.append((function, inputs, outputs))
        return result

    @torch.no_grad()
    def replay(self):
        for function, (args, kwargs), outputs in self.calls:
            if torch.Tag.inplace_view not in function.tags:
                results = tree_leaves(function(*args, **kwargs))
                for output, result in zip(tree_leaves(outputs), results, strict=True):
                    if isinstance(output, torch.Tensor):
                        output.copy_(result)

    def pool(self):
        return None


@contextmanager
def capture_graph(graph, *arguments, **options):
    SimulatedGraph.active_graph = graph
    try:
        with graph:
            yield
    finally:
        SimulatedGraph.active_graph = None
        for storage, original in graph.original_storages.values():
            storage.copy_(original)
        graph.original_storages.clear()


def build_graphed_step(recipe, dtype, step_count):
    return cuda_graph.GraphedStep(recipe, dtype, step_count >= cuda_graph.MIN_COMPILED_STEP_COUNT)


def simulate_cuda_graphs(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    replacements = {
        "CUDAGraph": SimulatedGraph,
        "graph": capture_graph,
        "is_current_stream_capturing": lambda: SimulatedGraph.active_graph is not None,
        "Stream": lambda device: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
        "mem_get_info": lambda device: (10**12, 10**12),
        "memory_allocated": lambda device: 0,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(cuda_graph, "raise_on_synchronization", nullcontext)
    # Here the CPU's generator is the device's, so a step may draw from it.
    monkeypatch.setattr("sim2real_lib.training.capture_checks.hash_host_generators", lambda: "")
    monkeypatch.setattr(trainer, "build_step_function", build_graphed_step)
