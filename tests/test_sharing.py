"""Several commands with one output directory, and runs that were killed before their end."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from conftest import CHECKOUT
from test_files import wait_until

from sim2real_lib.devices import BATCH_MODE_VARIABLE
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.inference import load
from sim2real_lib.reporting import article, pipeline
from sim2real_lib.training import fit
from sim2real_lib.training.experiment import Experiment

OTHER_SIZE = "size = [32, 32]"


@pytest.mark.parametrize("difference", ["size", "data"])
def test_other_frames_wait_for_the_output_directory(make_experiment, data, caplog, difference):
    first = make_experiment()
    if difference == "size":
        second = make_experiment(OTHER_SIZE)
    else:
        other_data = shutil.copytree(data, data.with_name("other"))
        second = Experiment("smoke", str(other_data), out=str(first.output_directory))
    with ThreadPoolExecutor() as executor, first.share_output_directory():
        frames = executor.submit(lambda: second.frames)
        wait_until(lambda: f"for {data} at 32x48" in caplog.text)
        assert not (first.output_directory / "cache").exists()
    assert len(frames.result()["train"]) == 5
    assert [path.name for path in first.output_directory.iterdir()] == ["cache"]


def test_the_same_frames_and_the_kernels_of_a_report_do_not_wait(make_experiment, monkeypatch):
    first, second = make_experiment().copy_for_seeds([1, 2])
    with mock.patch("time.sleep", side_effect=TimeoutError), first.share_output_directory():
        assert len(second.frames["train"]) == 5
        monkeypatch.setenv(BATCH_MODE_VARIABLE, "1")
        assert len(make_experiment(OTHER_SIZE).frames["train"]) == 5


def test_the_files_of_a_killed_process_neither_block_nor_stay(make_experiment):
    experiment = make_experiment()
    (experiment.output_directory / "cache").mkdir(parents=True)
    for name in (".in-use-key-0", ".partial-data-results.json", "cache/.partial-data-frames-0.rgb"):
        (experiment.output_directory / name).touch()
    with mock.patch("time.sleep", side_effect=TimeoutError):
        _ = experiment.frames
    assert not list(experiment.output_directory.rglob(".*"))


@pytest.mark.parametrize("command", ["report", "article"])
def test_a_second_command_waits_for_a_report(data, tmp_path, monkeypatch, caplog, command):
    def build_report():
        return pipeline.build_report("smoke", str(data), (), str(tmp_path / "out"))

    def build_article():
        return article.build_article(tmp_path / "out")

    def run_notebooks(*_):
        if not futures:
            futures.append(executor.submit(build_report if command == "report" else build_article))
            wait_until(lambda: "is building the report" in caplog.text)
            assert not futures[0].done()

    futures = []
    monkeypatch.setattr(pipeline, "find_quarto_command", list)
    monkeypatch.setattr(pipeline, "fetch_pretrained_weights", id)
    monkeypatch.setattr(pipeline, "run_notebooks", run_notebooks)
    monkeypatch.setattr(article, "render_site", lambda directory: directory / "site")
    with ThreadPoolExecutor() as executor:
        assert build_report() == futures[0].result() == tmp_path / "out" / "site"


def test_an_unfinished_run_says_which_step_it_holds(make_experiment, caplog):
    experiment = make_experiment("[paired]\nunet_width = 2\nepochs = 4\ncheckpoints = 4\nbatch = 3")
    recipe, run = experiment.recipe("unet"), experiment.get_run("unet")
    recipe.optimizers["translator"].param_groups[0]["maximize"] = True  # so the first is selected

    def train_until_killed(checkpoint_count):
        outcomes = [None] * checkpoint_count + [KeyboardInterrupt]
        with (
            mock.patch.object(fit.EagerStep, "release_memory", side_effect=outcomes),
            pytest.raises(KeyboardInterrupt),
        ):
            experiment.fit(recipe)

    train_until_killed(0)
    with pytest.raises(Sim2RealError, match="unfinished, and has no checkpoint yet"):
        load(run.directory)
    train_until_killed(3)
    load(run.directory)
    assert "step 2 of 8, and its last checkpoint was at step 6" in caplog.text


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [({"steps": 12}, "step 4 of 12,"), ({"steps": None, "epochs": 3}, "step 4 of about 12,")],
)
def test_an_unfinished_run_of_format_1_says_so_too(tmp_path, caplog, schedule, expected):
    directory = shutil.copytree(CHECKOUT / "tests/stored/format-1", tmp_path / "run")
    load(directory)
    assert not caplog.text
    record = json.loads((directory / "run.json").read_text())
    del record["selected"], record["steps"]
    record["settings"]["paired"] |= schedule | {"checkpoints": 3}
    (directory / "run.json").write_text(json.dumps(record | {"finished": False}))
    load(directory)
    assert expected in caplog.text
