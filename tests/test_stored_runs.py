import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import list_archived_runs, train_method
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from sim2real_lib.checkpoints import compute_reference_output
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.inference import load, translate_image
from sim2real_lib.methods import METHODS
from sim2real_lib.models.realtime import Realtime
from sim2real_lib.models.transformer import TransformerUNet
from sim2real_lib.models.unet import UNet
from sim2real_lib.training.run import Run

FORMAT_1_RUN = Path(__file__).parent / "stored" / "format-1"
FORMAT_1_PREFIXES = {"upsample": "enlarge", "stem": "first", "projections": "narrow"}


def test_weights_never_load_silently_into_other_layers(make_experiment):
    experiment = make_experiment()
    recipe = experiment.recipe("unet")
    recipe.translator.up[3][3] = nn.Tanh()
    run = experiment.fit(recipe)
    assert isinstance(run.translator(like=recipe.translator).up[3][3], nn.Tanh)
    with pytest.raises(Sim2RealError, match=r"do not fit the current UNet.*tolerance 0\.01"):
        run.translator()


@pytest.mark.slow
def test_a_turbo_run_loads_and_is_reused_after_its_output_directory_has_moved(
    make_experiment, tmp_path
):
    experiment, x = make_experiment(), torch.rand(1, 3, 16, 24)
    expected = train_method(experiment, "turbo").translator()(x)
    shutil.move(experiment.output_directory, tmp_path / "moved")
    assert torch.equal(Run(tmp_path / "moved/runs/turbo/seed-7").translator()(x), expected)
    assert not list_archived_runs(train_method(make_experiment(out="moved"), "turbo"))


def test_a_run_stored_in_format_1_opens_from_a_string_path():
    """Loading also checks the weights against the reference output that was stored with them."""
    run = Run(str(FORMAT_1_RUN))
    assert run.translator().get_config() == {"width": 1}
    assert run.record.selected == run.history[-1]
    assert run.history[-1].model_dump() == run.load_state()["history"][-1]


def write_format_1_run(directory, translator, optimizer_name):
    state = {}
    for key, value in translator.state_dict().items():
        prefix, _, rest = key.partition(".")
        state[f"{FORMAT_1_PREFIXES.get(prefix, prefix)}.{rest}"] = value
    entry = {
        "step": 1,
        "batch": 1,
        "seconds": 1,
        "losses": {f"{optimizer_name}.real": 2},
        "val": {},
    }
    record = json.loads((FORMAT_1_RUN / "run.json").read_text()) | {"selected": entry, "steps": 1}
    record["translator"] = {
        "class": f"{type(translator).__module__}:{type(translator).__name__}",
        "arguments": translator.get_config(),
    }
    (directory / "run.json").write_text(json.dumps(record))
    (directory / "history.jsonl").write_text(json.dumps(entry) + "\n")
    reference = {"probe": compute_reference_output(translator).contiguous()}
    save_file(state | reference, directory / "best.safetensors")
    networks = {f"translator.{key}": value for key, value in state.items()}
    networks[f"{optimizer_name}.heads.0.bias"] = torch.ones(1)
    last = {"networks": networks, "optimizers": {optimizer_name: {}}, "history": [entry]}
    torch.save(last, directory / "last.pt")


@pytest.mark.parametrize(
    ("model", "old_name", "new_name"),
    [
        (UNet, "critic", "discriminator"),
        (TransformerUNet, "critics", "discriminators"),
        (Realtime, "critic", "discriminator"),
    ],
)
def test_format_1_names_are_migrated_on_load(tmp_path, model, old_name, new_name):
    write_format_1_run(tmp_path, translator := model(2), old_name)
    run = Run(tmp_path)
    torch.testing.assert_close(run.translator().state_dict(), translator.state_dict())
    state = run.load_state()
    expected_keys = {f"translator.{key}" for key in translator.state_dict()}
    assert set(state["networks"]) == expected_keys | {f"{new_name}.heads.0.bias"}
    assert list(state["optimizers"]) == [new_name]
    for losses in (
        run.history[0].losses,
        run.record.selected.losses,
        state["history"][0]["losses"],
    ):
        assert losses == {f"{new_name}.real": 2}


def test_a_format_1_run_is_archived_and_trained_again_once(make_experiment, capfd):
    experiment = make_experiment()
    shutil.copytree(FORMAT_1_RUN, experiment.get_run("unet").directory)
    for _ in range(2):
        run = experiment.ensure_run("unet")
    assert capfd.readouterr().err.count("The run has format 1") == 1
    (archived,) = list_archived_runs(run)
    assert Run(archived).translator().get_config() == {"width": 1}


@pytest.mark.parametrize("method", METHODS)
def test_the_released_runs_give_the_released_images(samples, method):
    stored = samples / "stored-0953176"
    run = Run(stored / "out/runs" / method / "seed-7")
    actual = translate_image(load(run.directory), stored / "input.png")
    expected = Image.open(stored / "expected" / f"{method}.png")
    assert np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max() <= 1
    assert run.record.selected in run.history


def test_the_released_miniature_run_opens(samples):
    run = Run(samples / "stored-0953176/out/miniature/seed-7")
    assert type(run.translator()).__name__ == "Miniature"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class": "sim2real_lib.models.moved:UNet"}, "moved or renamed"),
        ({"class": "sim2real_lib.models.unet:Renamed"}, "moved or renamed"),
        ({"class": "os:system"}, "not a translator"),
        ({"arguments": {"depth": 3}}, "does not accept.*depth"),
    ],
)
def test_a_run_whose_class_has_changed_names_the_cause(tmp_path, changes, message):
    run = Run(shutil.copytree(FORMAT_1_RUN, tmp_path / "run"))
    record = json.loads((run.directory / "run.json").read_text())
    record["translator"] |= changes
    (run.directory / "run.json").write_text(json.dumps(record))
    with pytest.raises(Sim2RealError, match=message):
        run.translator()


def test_a_run_of_a_newer_format_is_refused_and_left_unchanged(make_experiment):
    experiment = make_experiment()
    run = train_method(experiment, "identity")
    run.update_record(format=99)
    with pytest.raises(Sim2RealError, match="newer sim2real"):
        experiment.ensure_run("identity")
    assert not list_archived_runs(run)


def test_truncated_weights_are_named(tmp_path):
    run = Run(shutil.copytree(FORMAT_1_RUN, tmp_path / "run"))
    run.weights_path.write_bytes(run.weights_path.read_bytes()[:-9])
    with pytest.raises(Sim2RealError, match=r"best\.safetensors cannot be read"):
        run.translator()
