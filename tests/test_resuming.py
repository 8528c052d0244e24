import contextlib
import io
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from conftest import TWO_CHECKPOINTS, list_archived_runs, train_method
from test_files import wait_until
from torch import nn

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.losses import pixel

SAVE_HISTORY = "sim2real_lib.training.run.Run.save_history"


def get_outcome(run):
    history = [entry.model_dump(exclude={"seconds"}) for entry in run.history]
    return run.weights_path.read_bytes(), history, run.record.selected.step


def interrupt_first_checkpoint(experiment, recipe, target=SAVE_HISTORY):
    with (
        mock.patch(target, side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        experiment.fit(recipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "target"),
    [
        ("pix2pix", SAVE_HISTORY),
        ("transformer", "PIL.Image.Image.save"),  # the preview, before the weights
        ("turbo", SAVE_HISTORY),
    ],
)
def test_a_run_stopped_while_saving_resumes_to_the_same_bits(make_experiment, method, target):
    uninterrupted, stopped = (
        train_method(make_experiment(TWO_CHECKPOINTS, "uninterrupted"), method),
        make_experiment(TWO_CHECKPOINTS, "stopped"),
    )
    recipe = stopped.recipe(method)
    interrupt_first_checkpoint(stopped, recipe, target)
    (first,) = stopped.get_run(method).load_state()["history"]
    resumed = stopped.fit(recipe)  # the same objects, as when a cell is run again

    assert resumed.history[0].model_dump() == first and not list_archived_runs(resumed)
    assert get_outcome(resumed) == get_outcome(uninterrupted)
    for part in ("networks", "optimizers"):
        actual, expected = (run.load_state()[part] for run in (resumed, uninterrupted))
        if part == "optimizers":
            actual, expected = (
                [o["state"] for o in states.values()] for states in (actual, expected)
            )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@dataclass
class DivergingLoss(pixel.PixelLoss):
    steps: int = 0

    def __call__(self, x, y):
        self.steps += 1
        yield (
            "translator",
            {"l1": self.translator(x).mean() * (torch.nan if self.steps == 5 else 1)},
        )


def test_a_nan_names_its_step_and_term_and_keeps_the_last_checkpoint(make_experiment):
    experiment = make_experiment(TWO_CHECKPOINTS)
    recipe = experiment.recipe("unet")
    recipe.objective = DivergingLoss(recipe.translator)
    with pytest.raises(Sim2RealError, match=r"translator\.l1 is nan at step 5"):
        experiment.fit(recipe)
    assert experiment.get_run("unet").translator()(torch.rand(1, 3, 8, 8)).isfinite().all()


def test_a_second_writer_of_a_run_waits_for_the_first(make_experiment, caplog):
    experiment = make_experiment(SMALL_UNET)
    run = experiment.get_run("unet")
    with ThreadPoolExecutor() as executor, run.acquire_lock():
        second = executor.submit(train_method, experiment)
        wait_until(lambda: f"is training {run.directory}" in caplog.text)
        assert not run.exists
    assert second.result().record.finished


KILL_SCRIPT = """
import itertools, os, pathlib, signal, sys, traceback
from sim2real_lib.training.experiment import Experiment

profile, data, out = sys.argv[1:]
replace = pathlib.Path.replace
for write_number in itertools.count(1):  # each attempt is killed at another of the run's writes
    if os.fork() == 0:
        writes = itertools.count(1)
        def replace_or_kill(partial, final):
            if next(writes) == write_number:
                partial.write_bytes(partial.read_bytes()[:40])
                os.kill(os.getpid(), signal.SIGKILL)
            return replace(partial, final)
        pathlib.Path.replace = replace_or_kill
        try:
            Experiment(profile, data, out=f"{out}/{write_number}").ensure_run("unet")
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


@pytest.mark.slow
def test_a_run_killed_in_any_of_its_writes_resumes_to_the_same_weights(
    make_experiment, data, tmp_path
):
    toml = TWO_CHECKPOINTS.replace("[paired]", "[paired]\nunet_width = 2")
    uninterrupted = get_outcome(train_method(make_experiment(toml)))
    arguments = [tmp_path / "custom.toml", data, tmp_path / "killed"]
    subprocess.run([sys.executable, "-c", KILL_SCRIPT, *arguments], check=True)
    attempts = list((tmp_path / "killed").iterdir())
    assert len(attempts) >= 9  # the frames, the record twice, two checkpoints, and one not killed
    for directory in attempts:
        run = train_method(make_experiment(toml, directory))
        assert get_outcome(run) == uninterrupted and not list_archived_runs(run)
        assert len(list(run.directory.iterdir())) == 4 + 2  # with a preview of each checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("byte_limit", [1_000, 1_000_000])
def test_a_full_disk_is_named_and_corrupts_nothing(make_experiment, byte_limit):
    """A file size limit simulates it: first the frames do not fit, and then the state."""
    uninterrupted, limits = (
        get_outcome(train_method(make_experiment(TWO_CHECKPOINTS))),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    with contextlib.redirect_stderr(io.StringIO()), mock.patch("sys.__stderr__", io.StringIO()):
        experiment = make_experiment(TWO_CHECKPOINTS, "full")
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_limit, limits[1]))
        try:
            with pytest.raises(Sim2RealError, match="no disk space"):
                train_method(experiment)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (
        not list(experiment.output_directory.rglob(".partial*"))
        and get_outcome(train_method(experiment)) == uninterrupted
    )


SMALL_UNET = TWO_CHECKPOINTS.replace("[paired]", "[paired]\nunet_width = 2")


class ModuleObjective(nn.Module):
    """Holds a submodule, a parameter of its own, and a network in a plain list."""

    def __init__(self, translator):
        super().__init__()
        self.translator, self.head = translator, nn.Conv2d(3, 1, 1)
        self.gain, self.extra = nn.Parameter(torch.ones(())), [nn.Conv2d(3, 1, 1)]

    def forward(self, x, y):
        y_hat = self.gain * self.translator(x)
        yield "translator", {"l1": (self.head(y_hat) - self.extra[0](y)).abs().mean()}


@dataclass
class ContainerObjective(pixel.PixelLoss):
    heads: list
    extra: dict

    def __call__(self, x, y):
        y_hat = self.heads[0](self.translator(x))
        yield "translator", {"l1": (y_hat - self.extra["real.side"](y)).abs().mean()}


@pytest.mark.parametrize(("kind", "extra_count"), [("module", 5), ("containers", 4)])
def test_every_network_of_an_objective_is_trained_saved_and_resumed(
    make_experiment, kind, extra_count
):
    def build_recipe(experiment):
        recipe = experiment.recipe("unet")
        if kind == "module":
            recipe.objective = ModuleObjective(recipe.translator)
        else:
            heads = [nn.Conv2d(3, 1, 1)], {"real.side": nn.Conv2d(3, 1, 1)}
            recipe.objective = ContainerObjective(recipe.translator, *heads)
        with pytest.raises(Sim2RealError, match="No optimizer holds"):
            experiment.fit(recipe)
        recipe.optimizers["translator"] = torch.optim.Adam(recipe.collect_networks().parameters())
        return recipe

    uninterrupted, stopped = (make_experiment(SMALL_UNET, out) for out in ("one", "two"))
    expected = uninterrupted.fit(build_recipe(uninterrupted)).load_state()["networks"]
    interrupt_first_checkpoint(stopped, recipe := build_recipe(stopped))
    actual = stopped.fit(recipe).load_state()["networks"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    initial = dict(recipe.collect_networks().named_parameters())
    extra_names = [name for name in initial if not name.startswith("translator.")]
    assert len(extra_names) == extra_count
    assert not any(torch.equal(actual[name], initial[name]) for name in extra_names)


def test_resuming_refuses_a_state_with_a_missing_key(make_experiment):
    experiment = make_experiment(SMALL_UNET)
    interrupt_first_checkpoint(experiment, recipe := experiment.recipe("unet"))
    state = (run := experiment.get_run("unet")).load_state()
    del state["networks"]["translator.head.bias"]
    run.save_state(state)
    with pytest.raises(Sim2RealError, match=r"Cannot resume.*translator\.head\.bias is missing"):
        experiment.fit(recipe)


def corrupt_file(path, defect):
    content = path.read_bytes()
    middle = len(content) * 3 // 4
    match defect:
        case "truncated":
            path.write_bytes(content[:middle])
        case "zeroed":
            path.write_bytes(content[:middle] + bytes(200) + content[middle + 200 :])
        case "first line":
            path.write_bytes(content.splitlines(keepends=True)[0])
        case "renamed key":
            path.write_bytes(content.replace(b'"l1"', b'"m1"').replace(b"F32", b"I32", 1))
        case "missing":
            path.unlink()


@pytest.mark.parametrize(
    ("name", "defect", "is_restored"),
    [
        ("best.safetensors", "truncated", True),
        ("best.safetensors", "zeroed", True),
        ("best.safetensors", "missing", True),
        ("history.jsonl", "truncated", True),
        ("history.jsonl", "first line", True),
        ("history.jsonl", "renamed key", True),
        ("best.safetensors", "renamed key", True),
        ("last.pt", "truncated", False),
        ("last.pt", "zeroed", False),
        ("run.json", "truncated", False),
    ],
)
def test_a_corrupt_file_is_restored_or_trained_again_with_the_reason(
    make_experiment, capfd, name, defect, is_restored
):
    experiment = make_experiment(SMALL_UNET)
    expected = get_outcome(run := train_method(experiment))
    assert run.record.selected.step == 6
    corrupt_file(run.directory / name, defect)
    assert name == "last.pt" or name in experiment.find_stale_reason("unet")
    capfd.readouterr()
    assert get_outcome(train_method(experiment)) == expected
    log = capfd.readouterr().err
    assert name in log and "unchanged" not in log
    assert len(list_archived_runs(run)) == (0 if is_restored else 1)


@pytest.mark.parametrize("is_finished", [False, True])
def test_corrupt_weights_of_an_earlier_checkpoint_are_trained_again(make_experiment, is_finished):
    experiment = make_experiment(SMALL_UNET)
    recipe = experiment.recipe("unet")
    recipe.optimizers["translator"].param_groups[0]["maximize"] = True  # so the first is selected
    expected = get_outcome(run := experiment.fit(recipe))
    assert run.record.selected.step == 3
    run.update_record(finished=is_finished)
    corrupt_file(run.weights_path, "zeroed")
    assert get_outcome(experiment.fit(recipe)) == expected and list_archived_runs(run)


@pytest.mark.slow
def test_a_corrupt_miniature_backbone_is_rebuilt(make_experiment, capfd):
    experiment = make_experiment()
    run = train_method(experiment, "turbo")
    (path,) = experiment.output_directory.glob("miniature/backbone-*/unet/*.safetensors")
    content = path.read_bytes()
    corrupt_file(path, "zeroed")
    experiment.ensure_run("turbo")
    assert "corrupt, so backbone-" in capfd.readouterr().err
    assert path.read_bytes() == content and not list_archived_runs(run)
