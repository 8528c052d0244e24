"""What CUDA graphs need of a step, checked on a CPU. test_cuda_graph.py checks the capture."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sim2real_lib import devices
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.losses.pixel import PixelLoss
from sim2real_lib.training.capture_checks import HostMonitor
from sim2real_lib.training.recipes.turbo import build_miniature_recipe
from sim2real_lib.training.step import prepare_recipe, train_step

CPU, META = torch.device("cpu"), torch.device("meta")
METHODS = ["unet", "pix2pix", "transformer", "miniature", "turbo", "realtime"]


@pytest.fixture
def build_recipe(make_experiment, backbone, random_weights):
    experiment = make_experiment(f"[turbo]\nbackbone = '{backbone}'")

    def build_method(method):
        if method == "miniature":
            return build_miniature_recipe(experiment.settings, experiment.frames["train"])
        return experiment.recipe(method)

    return build_method


class OperatorLog(TorchDispatchMode):
    """Records each operator with the shapes of its results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        shapes = [leaf.shape for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.calls.append((function, shapes))
        return result


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_step_reads_no_tensor_and_always_runs_the_same_operators(build_recipe, method):
    recipe = prepare_recipe(build_recipe(method), CPU, torch.float32)
    logs = []
    for _ in range(4):
        batch = tuple(torch.rand(2, 1, 3, 32, 48))
        with OperatorLog() as log:
            train_step(recipe, batch)
        logs.append(log.calls)
    assert logs[1] == logs[2] == logs[3]  # the first step also creates the optimizers' state
    # `.item()` and `if`; `torch.tensor` and `as_tensor`; and shapes that depend on values.
    forbidden = {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "_unique2"}
    assert not forbidden & {function.overloadpacket.__name__ for function, _ in logs[1]}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_an_objective_runs_on_a_device_without_values_and_changes_nothing_on_the_host(
    build_recipe, method
):
    recipe = build_recipe(method)
    recipe.translator.optimize_for_training()
    recipe.collect_networks().train().to(META)
    batch = torch.empty(2, 1, 3, 32, 48, device=META)
    with HostMonitor(recipe, META) as monitor:
        terms = [term for _, terms in recipe.objective(*batch) for term in terms.values()]
    assert monitor.reason == "" and all(term.is_meta for term in terms)


STEP_LOG = []


@dataclass
class HostEffectLoss(PixelLoss):
    effect: str
    step: int = 0
    host_count: torch.Tensor = field(default_factory=lambda: torch.zeros(()))
    rng: np.random.Generator = field(default_factory=np.random.default_rng)

    def __call__(self, x, y):
        match self.effect:
            case "print":
                print("a step")
            case "counter":
                self.step += 1
            case "tensor":
                self.host_count.add_(1)
            case "global":
                STEP_LOG.append(0)
            case "generator":
                self.rng.random()
            case "python":
                random.random()
            case "numpy":
                np.random.rand()
            case "torch":
                torch.rand(())
        yield from super().__call__(x, y)


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        ("print", "prints"),
        ("counter", "objective.step: 0 -> 1"),
        ("tensor", "objective.host_count"),
        ("global", "STEP_LOG"),
        ("generator", "objective.rng"),
        ("python", "random numbers on the CPU"),
        ("numpy", "random numbers on the CPU"),
        ("torch", "random numbers on the CPU"),
    ],
)
def test_the_monitor_names_what_a_graph_would_not_replay(make_experiment, capsys, effect, reason):
    recipe = make_experiment("[paired]\nunet_width = 2").recipe("unet")
    recipe.objective, batch = HostEffectLoss(recipe.translator, effect), torch.rand(2, 1, 3, 16, 16)
    with HostMonitor(recipe, META) as monitor:
        list(recipe.objective(*batch))
    assert reason in monitor.reason
    assert capsys.readouterr().out == ("a step\n" if effect == "print" else "")


@pytest.mark.parametrize(
    ("capability", "is_supported"),
    [
        ((6, 0), False),
        ((7, 0), False),
        ((7, 5), True),
        ((8, 9), True),
        ((11, 0), False),
        ((13, 0), True),
    ],
)
def test_a_gpu_without_kernels_is_refused_by_name(monkeypatch, capability, is_supported):
    architectures = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla X")
    if is_supported:
        assert devices.require_cuda_kernels(torch.device("cuda")) is None
    else:
        with pytest.raises(Sim2RealError, match=r"no kernels for the Tesla X.*--device cpu"):
            devices.require_cuda_kernels(torch.device("cuda"))
