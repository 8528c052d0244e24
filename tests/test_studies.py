"""The studies, with translators whose effect is known."""

import numpy as np
import pytest
import torch
from conftest import save_noise
from PIL import Image
from safetensors.torch import load_file

from sim2real_lib.evaluation.results import Studies
from sim2real_lib.evaluation.studies.downstream import run_downstream_study
from sim2real_lib.evaluation.studies.flicker import run_flicker_study
from sim2real_lib.evaluation.studies.inputs import open_split, read_real_labelled_frames
from sim2real_lib.evaluation.studies.label_consistency import run_label_consistency_study
from sim2real_lib.evaluation.studies.recording import load_or_compute
from sim2real_lib.metrics.flicker import compute_warping_error
from sim2real_lib.models.translator import Identity, Translator
from sim2real_lib.reporting.findings import describe_classes, describe_unlabelled_frames
from sim2real_lib.training.experiment import Experiment


class HalfContrast(Translator):
    def translate(self, x):
        return x / 2


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    return Experiment("smoke", out=str(tmp_path_factory.mktemp("studies")))


@pytest.fixture
def translators():
    return {"identity": [Identity()], "half": [HalfContrast(), HalfContrast()]}


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, (48, 80)])
def test_flicker_is_relative_to_the_input_at_any_resolution(streets, translators, size):
    studies, test = Studies(inputs=""), open_split(streets, "test", size)
    assert test.synthetic.shape[2:] == test.annotations[1].shape[1:] == (size or (32, 48))
    run_flicker_study(studies, translators, test)
    assert studies.flicker == {"identity": 1, "half": pytest.approx(0.5, abs=0.1)}
    (input_error,), (real_error,) = (
        compute_warping_error(video, [video], range(3)) for video in (test.synthetic, test.real)
    )
    assert studies.real_flicker == pytest.approx(real_error / input_error)


@pytest.mark.slow
def test_a_rerun_of_the_segmenter_studies_reuses_every_segmenter(streets, translators):
    def run_studies():
        studies = Studies(inputs="")
        run_downstream_study(studies, translators, train, read_real_labelled_frames(streets, ""))
        assert list(run_label_consistency_study(studies, translators, train, test)) == ["half"]
        paths = streets.output_directory.glob("cache/studies/*/result.safetensors")
        return studies, {path: path.stat().st_mtime_ns for path in paths}

    train, test = open_split(streets, "train"), open_split(streets, "test")
    studies, modification_times = run_studies()
    assert len(modification_times) == 2 * 3 + 1
    assert [len(score.by_seed) for score in studies.downstream.values()] == [3, 3]
    assert studies.layout.keys() == studies.intervals["layout"].keys() == translators.keys()
    assert run_studies() == (studies, modification_times)


@pytest.mark.slow
def test_the_studies_score_the_users_classes_and_count_unlabelled_frames(make_experiment, data):
    ids = np.uint8([[100, 101, 102, 103], [104, 105, 106, 107]]).repeat(16, 0).repeat(12, 1)
    for name in ("labelled/real/1", "labelled/real/2", "labelled/real/3"):
        save_noise(data / f"{name}.png")
    for directory, names in [("labels", "a_0 a_1 c_0 c_1 c_2"), ("labelled/labels", "2 3 4")]:
        (data / directory).mkdir()
        for name in names.split():
            Image.fromarray(ids).save(data / directory / f"{name}.png")
    names = ["<b>{{< x >}}", *"abcdefg"]
    rows = [f'"{name}" = {{ synthetic = {n}, real = {n} }}' for n, name in enumerate(names, 100)]
    with (data / "splits.toml").open("a") as file:
        file.write("\n".join(["[classes]", *rows]))
    experiment, studies = make_experiment("[studies]\nsegmenter_steps = 1"), Studies(inputs="")
    train, test = open_split(experiment, "train"), open_split(experiment, "test")
    real = read_real_labelled_frames(experiment, "")
    run_downstream_study(studies, {"identity": [Identity()]}, train, real)
    run_label_consistency_study(studies, {"identity": [Identity()]}, train, test)
    results = map(load_file, experiment.output_directory.glob("cache/studies/*/*.safetensors"))
    matrices = next(result for result in results if len(result) == 1)["confusion_matrices"]
    assert matrices.sum(-1).tolist() == [[16 * 12] * 8] * 2
    assert studies.classes == names and studies.layout.keys() == {"identity"}
    assert not set("<{") & set(describe_classes(studies))
    assert describe_unlabelled_frames(studies, "train", "test", "real") == (
        " We exclude 3 of 5 train frames without a label, 1 of 3 real frames without a label and "
        "1 real label(s) without a frame."
    )


def test_a_study_without_its_inputs_is_skipped_with_the_reason(make_experiment, translators):
    studies, train = Studies(inputs=""), open_split(make_experiment(), "train", (32, 48))
    run_downstream_study(studies, translators, train, None)
    assert run_label_consistency_study(studies, translators, train, train) == {}
    train.files = train.files._replace(synthetic=train.files.synthetic[::2])
    run_flicker_study(studies, translators, train)
    assert studies.downstream is studies.layout is studies.flicker is None
    assert "no labels, and no real labelled frames" in studies.left_out["downstream"]
    assert "its test frames have no labels" in studies.left_out["layout"]
    assert studies.left_out["flicker"] == "no two test frames have consecutive numbers"


def test_the_cache_follows_code_and_arguments_and_is_rebuilt_when_corrupt(
    make_experiment, tmp_path, capfd
):
    def add_noise(x):
        return {"result": x + torch.rand(3)}

    def subtract_noise(x):
        return {"result": x - torch.rand(3)}

    make_experiment()  # installs the log handler
    x = torch.tensor([1.0, 0, 0])
    expected = load_or_compute(tmp_path, add_noise, x)["result"].clone()
    assert torch.equal(load_or_compute(tmp_path, add_noise, x.clone())["result"], expected)
    (path,) = tmp_path.glob("cache/studies/*/result.safetensors")
    load_or_compute(tmp_path, add_noise, x.flip(0))
    load_or_compute(tmp_path, subtract_noise, x)
    assert len(list(tmp_path.glob("cache/studies/*"))) == 3
    path.write_bytes(path.read_bytes()[:-4])
    assert not torch.equal(load_or_compute(tmp_path, add_noise, x)["result"], expected)
    assert f"{path} is missing or corrupt" in capfd.readouterr().err
