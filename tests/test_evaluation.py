import shutil

import numpy as np
import pytest

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.evaluation.results import Results, read_results
from sim2real_lib.evaluation.scoring import evaluate_methods
from sim2real_lib.reporting import notebooks, pipeline
from sim2real_lib.reporting.article import build_article
from sim2real_lib.training.experiment import Experiment

pytestmark = pytest.mark.slow


@pytest.fixture
def experiment(make_experiment, monkeypatch):
    """An experiment with one baseline and the companion, which keeps these tests short."""
    monkeypatch.setattr(Experiment, "methods", ["identity", "realtime"])
    return make_experiment()


def test_a_second_seed_repeats_every_stage_and_reuses_the_first(report_directory, tmp_path, capfd):
    out = shutil.copytree(report_directory, tmp_path / "out")
    results = evaluate_methods(Experiment("smoke", out=str(out)), [7, 8, 7])
    assert results.provenance.seeds == [7, 8] and not list(out.rglob("*.earlier-*"))
    log = capfd.readouterr().err
    assert log.count("evaluation: scoring") == 1 and "evaluation: scoring unet," in log
    for method, by_seed in results.by_seed["test"].items():
        first, second = (scores["l1"] for scores in by_seed)
        assert (first == second) == (method in ("identity", "color"))
        assert results.scores["test"][method]["l1"] == pytest.approx((first + second) / 2)
        # Student's t with one degree of freedom is 12.7, and the frames add to that.
        assert np.ptp(results.intervals["test"][method]["l1"]) > 12.7 * abs(first - second)
    with pytest.raises(Sim2RealError, match="other runs than"):
        build_article(out)


def test_a_corrupt_score_cache_is_rebuilt_and_a_corrupt_preview_is_skipped(experiment, capfd):
    expected = evaluate_methods(experiment)
    assert read_results(experiment.output_directory) == expected
    assert "realtime" not in capfd.readouterr().err  # a companion that was never trained
    directories = {
        name: experiment.output_directory / "evaluations" / key
        for name, key in expected.pictures.items()
    }
    preview_path = experiment.get_run("identity").directory / "preview-0.png"
    cached_paths = directories["identity"] / "scores.json", directories["data"] / "real-0.png"
    for path in (preview_path, *cached_paths):
        path.write_bytes(path.read_bytes()[:100])

    results, log = evaluate_methods(experiment), capfd.readouterr().err
    assert (results.scores, results.real_kid) == (expected.scores, expected.real_kid)
    assert all(f"{path} is missing or corrupt" in log for path in cached_paths)
    assert f"skipping a preview that cannot be decoded: {preview_path}" in log
    assert not (directories["identity"] / preview_path.name).exists()


def test_a_stale_companion_is_excluded_with_its_reason(experiment, make_experiment, capfd):
    experiment.ensure_run("realtime")
    assert "realtime" in evaluate_methods(experiment).runs
    edited = make_experiment("[realtime]\nanchor = 0.125")
    capfd.readouterr()
    assert "realtime" not in evaluate_methods(edited).runs
    (line,) = (line for line in capfd.readouterr().err.splitlines() if "realtime" in line)
    assert "excluded" in line and edited.find_stale_reason("realtime") in line and "anchor" in line


def test_each_seed_gets_each_training_notebook_before_any_is_scored(data, tmp_path, monkeypatch):
    def record_call(source_path, output_directory, parameters):
        calls.append((source_path.stem[:2], parameters.get("seed", parameters.get("seeds"))))

    calls, out = [], str(tmp_path / "out")
    monkeypatch.setattr(notebooks, "run_notebook", record_call)
    monkeypatch.setattr(pipeline, "read_results", lambda _: Results.model_construct(inputs=""))
    monkeypatch.setattr(pipeline, "build_article", lambda output_directory: output_directory)
    monkeypatch.setattr(pipeline, "fetch_pretrained_weights", lambda experiment: None)
    pipeline.build_report("smoke", str(data), [3, 4], out, labelled="")
    training_calls = [(f"0{number}", seed) for number in (1, 2, 3, 4, 5, 8) for seed in (4, 3)]
    assert calls == [*training_calls, ("06", [3, 4]), ("07", [3, 4])]
    with pytest.raises(Sim2RealError, match="absent must be a directory of labelled frames"):
        pipeline.build_report("smoke", str(data), [], out, labelled="absent")
    assert len(calls) == 14
