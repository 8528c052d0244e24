"""Reading, migrating and writing results.json and studies.json."""

import json

import pytest

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.evaluation.results import (
    Studies,
    read_results,
    read_studies,
    write_results,
    write_studies,
)
from sim2real_lib.files import read_json, write_json


def build_results_json(losses):
    """A format 2 record with one method, whose one checkpoint has `losses`."""
    scores = {"kid": 0.5, "kid_std": None}
    origin = {"commit": "0953176", "hardware": "CPU"}
    history = [{"step": 2, "batch": 4, "seconds": 1.5, "losses": losses, "val": scores}]
    run = {"steps": 2, "select_by": "kid", "selected_step": 2, "history": history}
    return {
        "format": 2,
        "inputs": "0123",
        "paired": False,
        "splits": {"test": 2},
        "real_frames": {"test": 2},
        "scenes": {"test": ["a"]},
        "left_out": {"unmatched": [], "scenes_in_no_split": {"b": 3}},
        "notes": [],
        "scores": {"test": {"turbo": scores}},
        "by_seed": {"test": {"turbo": [scores]}},
        "intervals": {"test": {"turbo": {"kid": None}}},
        "margins": {"test": {"kid": {}}},
        "blocks": {"test": 2},
        "real_kid": {"test": {"kid": 0.1, "interval": [0.0, 0.2]}},
        "kid_subset": {"test": 2},
        "cost": {"turbo": {"parameters": 9, "gflop": 0.1, "fps": 30.0, "training_seconds": 1.5}},
        "examples": ["a_0"],
        "pictures": {"data": "45", "turbo": "67"},
        "runs": {"turbo": run | origin},
        "provenance": origin
        | {"data": "streets", "built_in_data": True, "profile": "smoke", "seeds": [7]}
        | {"backbone": "miniature", "inception": "torchvision"},
        "settings": {"turbo": {"critic_size": [64, 96]}},
    }


@pytest.fixture
def results(tmp_path):
    write_json(tmp_path / "results.json", build_results_json({}))
    return read_results(tmp_path)


def test_released_loss_names_are_migrated_and_every_other_key_is_kept(tmp_path):
    released = {"critic.real": 1.0, "critics.fake": 2.0, "translator.l1": 3.0}
    migrated = {"discriminator.real": 1.0, "discriminators.fake": 2.0, "translator.l1": 3.0}
    write_json(tmp_path / "results.json", build_results_json(released))
    for _ in range(2):  # the migration is idempotent
        write_results(tmp_path, read_results(tmp_path))
        assert read_json(tmp_path / "results.json") == build_results_json(migrated)


def test_the_stored_records_of_an_earlier_release_load_without_loss(samples):
    directory = samples / "stored-0953176" / "out"
    results = read_results(directory)
    text = (directory / "results.json").read_text()
    text = text.replace('"critic.', '"discriminator.').replace('"critics.', '"discriminators.')
    assert results.model_dump(mode="json") == json.loads(text)
    studies = read_studies(directory, results)
    assert studies.model_dump(mode="json") == read_json(directory / "studies.json")


@pytest.mark.parametrize("name", ["results.json", "studies.json"])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[: len(text) // 2], "is corrupt"),
        (lambda text: "", "is corrupt"),
        (lambda text: "[]", "is corrupt .*no format version"),
        (lambda text: text.replace('"inputs"', '"other"'), "is corrupt .*inputs: Field required"),
        (lambda text: text.replace('"format": ', '"format": 9'), "was written by a newer version"),
        (lambda text: text.replace('"format": ', '"format": -'), "was written by an older version"),
    ],
)
def test_an_unreadable_record_is_named_with_the_next_step(tmp_path, results, name, edit, cause):
    write_studies(tmp_path, Studies(inputs=results.inputs))
    (tmp_path / name).write_text(edit((tmp_path / name).read_text()))
    with pytest.raises(Sim2RealError, match=f"{name} {cause}.*`make "):
        read_studies(tmp_path, read_results(tmp_path))


def test_missing_results_are_an_error(tmp_path):
    with pytest.raises(Sim2RealError, match=r"results\.json does not exist.*make report"):
        read_results(tmp_path)


def test_absent_studies_and_those_of_other_runs_are_ignored(tmp_path, results):
    assert read_studies(tmp_path, results) is None
    write_studies(tmp_path, Studies(inputs="other runs"))
    assert read_studies(tmp_path, results) is None


def test_a_skipped_study_is_absent_from_the_json(tmp_path, results):
    studies = Studies(inputs=results.inputs, left_out={"layout": "no labels"}, flicker={"a": 1})
    write_studies(tmp_path, studies)
    assert read_json(tmp_path / "studies.json") == {
        "format": 1,
        "inputs": results.inputs,
        "left_out": {"layout": "no labels"},
        "intervals": {},
        "margins": {},
        "flicker": {"a": 1},
        "real_flicker": None,
    }
    assert read_studies(tmp_path, results) == studies
