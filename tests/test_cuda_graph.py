"""Captured steps against eager ones: on CUDA, and with simulated graphs on a CPU."""

import re
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
from simulated_cuda import simulate_cuda_graphs

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.losses.pixel import PixelLoss
from sim2real_lib.training import cuda_graph
from sim2real_lib.training.recipes.turbo import build_miniature_recipe

pytestmark = pytest.mark.usefixtures("random_weights")

# Five frames in batches of four, so there are two shapes. The learning rates decay from step 6.
SCHEDULE = "steps = 12\ncheckpoints = 2\nlearning_rate = 1e-4"


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cpu", marks=pytest.mark.slow),
    ]
)
def device_type(request, monkeypatch):
    if request.param == "cpu":
        simulate_cuda_graphs(monkeypatch)
    return request.param


@pytest.fixture
def make_gpu_experiment(device_type, make_experiment, backbone):
    sections = [f"[{name}]\n{SCHEDULE}" for name in ("paired", "miniature", "realtime", "turbo")]
    toml = "\n".join([*sections, f"backbone = '{backbone}'", "skip_learning_rate = 1e-4"])
    return lambda out="out", precision="fp32": make_experiment(
        f"precision = '{precision}'\n{toml}", out
    )


def build_recipe(experiment, method):
    if method == "miniature":
        torch.manual_seed(0)
        return build_miniature_recipe(experiment.settings, experiment.frames["train"])
    return experiment.recipe(method)


def fit_eagerly(experiment, recipe):
    with mock.patch.object(cuda_graph, "EAGER_STEP_COUNT", 10**9):
        return experiment.fit(recipe, experiment.get_trial_run("eager"))


def get_update(run, recipe):
    """Return the change of the translator's trainable weights, as one vector."""
    state = run.load_state()["networks"]
    weights = recipe.translator.named_parameters()
    updates = [state[f"translator.{name}"] - w.detach() for name, w in weights if w.requires_grad]
    return torch.cat([update.flatten() for update in updates])


def assert_same_training(actual, expected, recipe, tolerance=0.1):
    for actual_entry, expected_entry in zip(actual.history, expected.history, strict=True):
        assert actual_entry.losses == pytest.approx(expected_entry.losses, rel=0.03, abs=1e-3)
    actual_update, expected_update = (get_update(run, recipe) for run in (actual, expected))
    assert (actual_update - expected_update).norm() < tolerance * expected_update.norm()


@pytest.fixture
def replay(device_type):
    original = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=original
    ) as spy:
        yield spy


@pytest.mark.parametrize(
    "method", ["unet", "pix2pix", "transformer", "miniature", "turbo", "realtime"]
)
def test_a_captured_run_equals_an_eager_one(
    make_gpu_experiment, replay, capfd, method, device_type
):
    if device_type == "cpu" and method in ("turbo", "miniature"):
        pytest.skip("simulating its thousands of operators takes minutes")
    experiment = make_gpu_experiment()
    run = experiment.fit(recipe := build_recipe(experiment, method))
    assert "eagerly" not in capfd.readouterr().err and replay.call_count >= 12
    assert_same_training(run, fit_eagerly(experiment, recipe), recipe)


@pytest.mark.parametrize("device_type", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("method", "is_compiled"),
    [("pix2pix", True), ("transformer", True), ("turbo", False), ("realtime", False)],
)
def test_a_run_in_bf16_follows_an_eager_one(
    make_gpu_experiment, monkeypatch, capfd, method, is_compiled
):
    monkeypatch.setattr(cuda_graph, "MIN_COMPILED_STEP_COUNT", 1 if is_compiled else 10**9)
    experiment = make_gpu_experiment(precision="bf16")
    run = experiment.fit(recipe := experiment.recipe(method))
    log = capfd.readouterr().err
    assert "eagerly" not in log and "not compiled" not in log
    assert_same_training(run, fit_eagerly(experiment, recipe), recipe, tolerance=0.3)


@pytest.mark.parametrize(
    ("compile_function", "message"),
    [
        (lambda forward, **options: forward, None),
        (lambda forward, **options: lambda x: forward(x) / 2, "not compiled: its losses differ"),
        (
            mock.Mock(side_effect=torch._dynamo.exc.TorchDynamoException("no compiler")),
            "no compiler",
        ),
    ],
)
def test_a_wrong_or_failed_compilation_falls_back_to_a_plain_graph(
    make_gpu_experiment, monkeypatch, replay, capfd, compile_function, message
):
    monkeypatch.setattr(cuda_graph, "MIN_COMPILED_STEP_COUNT", 1)
    monkeypatch.setattr(torch, "compile", compile_function)
    experiment = make_gpu_experiment()
    run = experiment.fit(recipe := experiment.recipe("unet"))
    log = capfd.readouterr().err
    assert message in log if message else "not compiled" not in log
    assert "eagerly" not in log and replay.call_count >= 12
    assert_same_training(run, fit_eagerly(experiment, recipe), recipe)


@pytest.mark.parametrize("has_spare_memory", [True, False])
def test_a_captured_run_resumes(make_gpu_experiment, monkeypatch, capfd, has_spare_memory):
    for module in ("cuda_graph", "capture_checks"):
        target = f"sim2real_lib.training.{module}.has_spare_memory"
        monkeypatch.setattr(target, lambda device: has_spare_memory)
    uninterrupted, stopped = make_gpu_experiment("one"), make_gpu_experiment("two")
    expected = uninterrupted.fit(recipe := uninterrupted.recipe("transformer"))
    interrupt = mock.patch(
        "sim2real_lib.training.run.Run.save_history", side_effect=KeyboardInterrupt
    )
    with interrupt, pytest.raises(KeyboardInterrupt):
        stopped.fit(recipe)
    assert_same_training(stopped.fit(recipe), expected, recipe)
    log = capfd.readouterr().err
    assert "resuming from step 6" in log and "eagerly" not in log


@dataclass
class UncapturableLoss(PixelLoss):
    effect: str
    step: int = 0

    def __call__(self, x, y):
        loss = (self.translator(x) - y).abs().mean()
        match self.effect:
            case "item":
                loss = loss / loss.item()
            case "print":
                print("a step")
            case "warm-up":
                self.step += 1
                loss = loss * (1 if self.step < 8 else -1)
        yield "translator", {"l1": loss}


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        ("item", "waits for the GPU|capture failed"),
        ("print", "prints"),
        ("warm-up", "objective.step: 2 -> 3"),
    ],
)
def test_an_uncapturable_objective_runs_eagerly_with_one_line(
    make_gpu_experiment, capfd, effect, reason
):
    experiment = make_gpu_experiment()
    recipe = experiment.recipe("unet")
    recipe.objective = UncapturableLoss(recipe.translator, effect)
    run = experiment.fit(recipe)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "eagerly" in line]
    assert re.search(reason, line)
    assert_same_training(run, fit_eagerly(experiment, recipe), recipe)


class ConstantRateWhenCaptured(torch.optim.Adam):
    def step(self):
        (group,) = self.param_groups
        learning_rate = group["lr"]
        if torch.cuda.is_current_stream_capturing():
            group["lr"] = 1e-4
        super().step()
        group["lr"] = learning_rate


@dataclass
class SynchronizingWhenCaptured(PixelLoss):
    def __call__(self, x, y):
        if torch.cuda.is_current_stream_capturing():
            x.sum().item()
        yield from super().__call__(x, y)


@pytest.mark.parametrize(
    ("part", "reason"), [("optimizer", "replay differs"), ("objective", "failed")]
)
def test_a_graph_that_differs_or_fails_is_discarded(make_gpu_experiment, capfd, part, reason):
    experiment = make_gpu_experiment()
    recipe = experiment.recipe("transformer")  # whose dropout needs the generator afterwards
    if part == "optimizer":
        optimizer = ConstantRateWhenCaptured(recipe.translator.parameters(), 1e-4, fused=True)
        recipe = replace(recipe, optimizers={"translator": optimizer})
    else:
        recipe = replace(recipe, objective=SynchronizingWhenCaptured(recipe.translator))
    run = experiment.fit(recipe)
    assert reason in capfd.readouterr().err
    assert_same_training(run, fit_eagerly(experiment, recipe), recipe)


class DivergingLoss(torch.nn.Module):
    def __init__(self, translator):
        super().__init__()
        self.translator = translator
        self.register_buffer("step", torch.zeros(()))

    def forward(self, x, y):
        self.step.add_(1)
        yield "translator", {"l1": self.translator(x).mean() * (8.5 - self.step).sqrt()}


def test_a_nan_in_a_replay_names_its_step(make_gpu_experiment, capfd):
    experiment = make_gpu_experiment()
    recipe = experiment.recipe("unet")
    recipe.objective = DivergingLoss(recipe.translator)
    with pytest.raises(Sim2RealError, match=r"translator\.l1 is nan at step 9"):
        experiment.fit(recipe)
    assert "eagerly" not in capfd.readouterr().err
    assert experiment.get_run("unet").history[-1].step == 6
