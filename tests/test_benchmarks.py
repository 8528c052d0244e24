"""The benchmarks, at the smallest size."""

import json
import os
import sys
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest

from benchmarks import speed
from benchmarks.cases import CASES, shorten_schedule
from benchmarks.inputs import WORKLOADS
from benchmarks.quality import train_variants
from benchmarks.speed import measure_side
from sim2real_lib.settings import load_profile


@pytest.mark.parametrize(("section", "checkpoint_count"), [("paired", 4), ("realtime", 2)])
def test_a_shortened_run_validates_no_more_often_than_needed(section, checkpoint_count):
    schedule = shorten_schedule(getattr(load_profile("paper"), section), WORKLOADS["gpu"])
    assert (schedule.count_steps(512), schedule.checkpoints) == (4 * 128, checkpoint_count)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_both_sides_of_a_case_do_the_same_work(name, tmp_path):
    workload = replace(WORKLOADS["smoke"], directory=tmp_path)
    baseline, library = (measure_side(name, workload, is_baseline) for is_baseline in (True, False))
    assert baseline["work"] == library["work"]
    for measurement in (baseline, library):
        assert 0 < measurement["steady_seconds"] <= measurement["seconds"]
        assert measurement["seconds"] <= measurement["total_seconds"]


@pytest.mark.slow
def test_a_worker_measures_in_a_process_of_its_own(tmp_path):
    with closing(speed.Worker(True, str(tmp_path))) as worker:
        assert worker.run_task(os.getpid) != os.getpid()


@pytest.mark.slow
def test_a_failing_case_does_not_stop_the_next(tmp_path, monkeypatch, capsys):
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench/video-64x48-2.mp4").write_text("not a video")
    options = ["--workload=smoke", "--epochs=3", f"--out={tmp_path / 'bench'}"]
    monkeypatch.setattr(sys, "argv", ["speed", "translate_video", "train_unet", *options])
    monkeypatch.setattr(speed.Worker, "run_task", lambda _, function, *args: function(*args))
    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match="1"):
        speed.main()
    assert "train_unet" in capsys.readouterr().out

    results = json.loads((tmp_path / "bench.json").read_text())
    assert set(results) == {"hardware", "precision", "commit", "translate_video", "train_unet"}
    assert "InvalidDataError" in results["translate_video"]["error"]
    result = results["train_unet"]
    assert result["ratio"] == result["baseline_seconds"] / result["ours_seconds"]
    assert result["work"].startswith("3 epochs") and result["hardware"] == results["hardware"]


@pytest.mark.slow
def test_quality_variants_differ_in_precision_and_share_one_miniature(
    make_experiment, random_weights
):
    experiment = make_experiment("[turbo]\nsteps = 1\n[miniature]\nsteps = 1")
    records = {name: run.record for name, run in train_variants(experiment)}
    assert {name: record.precision for name, record in records.items()} == {
        "authors-fp32": "float32",
        "ours-fp32": "float32",
        "ours-bf16": "bfloat16",
    }
    assert len({str(record.translator.arguments["backbone"]) for record in records.values()}) == 1
    assert not list(experiment.output_directory.rglob("*.earlier-*"))
