import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from conftest import CHECKOUT, list_archived_runs, save_noise, train_method
from PIL import Image
from torch import nn

from sim2real_lib.data.loaders import PairedLoader
from sim2real_lib.losses import pixel
from sim2real_lib.training.recipes import paired
from sim2real_lib.training.run import Run

SMALL_UNET = "[paired]\nunet_width = 2\n"


def test_a_run_is_reused_unless_its_own_settings_or_pixels_change(make_experiment, data):
    modified_time = train_method(make_experiment(SMALL_UNET)).weights_path.stat().st_mtime_ns
    save_noise(data / "real" / "c_0.png", seed=999)  # a test frame
    Image.open(data / "real/a_0.png").save(data / "real/a_0.png", compress_level=0)
    experiment = make_experiment(f"{SMALL_UNET}l1_weight = 3\n[turbo]\nsteps = 9")
    run = train_method(experiment)
    assert run.weights_path.stat().st_mtime_ns == modified_time and not list_archived_runs(run)
    assert experiment.find_stale_reason("unet") is None


@dataclass
class SquaredLoss(pixel.PixelLoss):
    def __call__(self, x, y):
        yield "translator", {"l1": (self.translator(x) - y).square().mean()}


class FirstBatchLoader(PairedLoader):
    def __getitem__(self, step):
        return super().__getitem__(0)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("steps", "schedule.steps: 4 -> 2"),
        ("frame", "data.train"),
        ("loss", "compute_l1_loss"),
        ("objective", "SquaredLoss"),
        ("loader", "FirstBatchLoader"),
        ("layer", "translator.up.3.1: torch.nn.modules.activation.ReLU -> "),
        ("weights", "translator.head.weight: other values"),
        ("rate", "optimizers.translator.param_groups.0.lr: 0.001 -> 1e-05"),
    ],
)
def test_any_change_is_named_archives_the_run_and_trains_again(
    make_experiment, data, monkeypatch, capfd, change, expected
):
    old_weights = train_method(make_experiment(SMALL_UNET)).weights_path.read_bytes()
    if change == "frame":
        save_noise(data / "real" / "a_0.png", seed=999)
    experiment = make_experiment(SMALL_UNET + ("steps = 2" if change == "steps" else ""))
    recipe = experiment.recipe("unet")
    match change:
        case "loss":
            monkeypatch.setattr(pixel, "compute_l1_loss", lambda a, b: (a - b).square().mean())
        case "objective":
            recipe.objective = SquaredLoss(recipe.translator)
        case "loader":
            recipe.loader = FirstBatchLoader
        case "layer":
            recipe.translator.up[3][1] = nn.GELU()
        case "weights":
            nn.init.zeros_(recipe.translator.head.weight)
        case "rate":
            recipe.optimizers["translator"].param_groups[0]["lr"] = 1e-5
    run = experiment.fit(recipe)

    log = capfd.readouterr().err
    assert "training starts again" in log and expected in log
    assert run.weights_path.read_bytes() != old_weights
    (archived,) = map(Run, list_archived_runs(run))
    assert archived.weights_path.read_bytes() == old_weights
    assert archived.translator()(torch.rand(1, 3, 8, 8)).shape == (1, 3, 8, 8)


@pytest.mark.parametrize("change", ["constant", "fit", "builder", "settings", "data"])
def test_evaluation_accepts_an_edited_recipe_until_its_inputs_change(
    make_experiment, data, monkeypatch, change
):
    experiment = make_experiment(SMALL_UNET)
    recipe = experiment.recipe("unet")
    recipe.objective = SquaredLoss(recipe.translator)
    edited_weights = experiment.fit(recipe).weights_path.read_bytes()
    assert (
        make_experiment(SMALL_UNET).ensure_run("unet").weights_path.read_bytes() == edited_weights
    )

    if change == "fit":
        monkeypatch.setattr("sim2real_lib.training.staleness.fit", train_method)
    if change == "builder":
        monkeypatch.setattr(paired, "build_unet_recipe", paired.build_transformer_recipe)
    if change == "constant":
        monkeypatch.setattr("sim2real_lib.training.fit.LOSS_READ_SECONDS", 0.5)
    if change == "data":
        save_noise(data / "real" / "b_0.png", seed=999)
    experiment = make_experiment(SMALL_UNET + ("batch = 2" if change == "settings" else ""))
    expected = {
        "constant": "0.2 -> 0.5",
        "fit": "training.0",
        "builder": "builder",
        "settings": "paired.batch: 4 -> 2",
        "data": "data.val",
    }
    assert expected[change] in experiment.find_stale_reason("unet")
    if change != "builder":  # which would train the transformer's run
        assert experiment.ensure_run("unet").weights_path.read_bytes() != edited_weights


def test_an_objective_may_refer_to_the_experiment_and_hold_a_module(make_experiment):
    experiment = make_experiment(SMALL_UNET)

    @dataclass
    class ReferringLoss(pixel.PixelLoss):
        losses: object

        def __call__(self, x, y):
            y_hat = self.translator(x.to(experiment.device))
            yield "translator", {"l1": self.losses.compute_l1_loss(y_hat, y)}

    recipe = experiment.recipe("unet")
    recipe.objective = ReferringLoss(recipe.translator, pixel)
    experiment.fit(recipe)
    assert not list_archived_runs(experiment.fit(recipe))


@pytest.mark.slow
def test_a_changed_miniature_makes_stage_4_stale(make_experiment):
    train_method(make_experiment(), "turbo")
    assert make_experiment().find_stale_reason("turbo") is None
    experiment = make_experiment("[miniature]\nsteps = 1")
    assert "settings.miniature.steps: 4 -> 1" in experiment.find_stale_reason("turbo")
    experiment.recipe("turbo")  # pretrains the new miniature
    assert experiment.find_stale_reason("turbo") == "Its backbone has changed."


@pytest.mark.slow
def test_edits_to_library_files_count_unless_they_are_comments(make_experiment, data, tmp_path):
    package = shutil.copytree(CHECKOUT / "sim2real_lib", tmp_path / "copy" / "sim2real_lib")
    make_experiment(SMALL_UNET)
    command = [sys.executable, "-m", "sim2real_lib", "train", "unet", "--data", data]
    command += ["--profile", tmp_path / "custom.toml", "--out", tmp_path / "out"]

    def train_after_edits(*edits):
        for name, old, new in edits:
            source = (package / name).read_text()
            assert old in source
            (package / name).write_text(source.replace(old, new, 1))
        environment = os.environ | {"PYTHONHASHSEED": str(len(edits))}
        options = {"cwd": package.parent, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(command, check=True, **options).stderr

    train_after_edits()
    (cache,) = (tmp_path / "out/cache").iterdir()
    names = ["images.py", "training/fit.py", "models/unet.py"]
    log = train_after_edits(*((name, "\ndef ", "\n# A comment.\ndef ") for name in names))
    assert "finished earlier and unchanged" in log and cache.exists()
    log = train_after_edits(
        ("training/fit.py", "loader[step]", "loader[step + 1]"),
        ("training/step.py", ".sum().backward", ".mean().backward"),
    )
    assert "fit.fit: edited" in log and "step.train_step: edited" in log


CELL_SCRIPT = """
import sys
from IPython import InteractiveShell

shell = InteractiveShell.instance()
for cell in sys.argv[1:]:
    shell.run_cell(cell, store_history=True).raise_error()
"""


@pytest.mark.slow
def test_a_class_from_a_cell_is_fingerprinted_and_accepted_by_the_evaluation(
    make_experiment, data, tmp_path
):
    experiment = make_experiment(SMALL_UNET)
    setup = f"""
from sim2real_lib.losses import pixel
from sim2real_lib.training.experiment import Experiment
experiment = Experiment("{tmp_path}/custom.toml", "{data}", out="{tmp_path}/out")
pixel.compute_l1_loss = lambda a, b: (a - b).square().mean()
"""
    cell = """
import torch
class PowerLoss(pixel.PixelLoss):
    def __call__(self, x, y):  # COMMENT
        yield "translator", {"l1": torch.pow(pixel.compute_l1_loss(self.translator(x), y), 2)}
recipe = experiment.recipe("unet")
recipe.objective = PowerLoss(recipe.translator)
experiment.fit(recipe);
"""
    cells = [setup, cell, cell.replace("COMMENT", "other words"), cell.replace("2)}", "3)}")]
    command = [sys.executable, "-c", CELL_SCRIPT, *cells]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    log = subprocess.run(
        command, capture_output=True, text=True, check=True, env=environment
    ).stderr
    assert log.count("so it is reused") == log.count("__main__.PowerLoss.__call__: edited") == 1
    assert experiment.find_stale_reason("unet") is None
