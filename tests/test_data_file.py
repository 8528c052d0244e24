import json
import shutil

import av
import numpy as np
import pytest
from conftest import save_noise, save_pairs
from simulators import render_sensors, save_stream, save_tree

from sim2real_lib.cli import main
from sim2real_lib.data.manifest import get_dataset_name, read_manifest
from sim2real_lib.data.pairing import find_frames, pair_frames
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.evaluation.directories import GENERATED_ROLES, REAL_ROLES, select_role


@pytest.fixture
def run_pairs(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run_with_data_file(text):
        (path := tmp_path / "project" / "data.toml").parent.mkdir(exist_ok=True)
        path.write_text(text)
        main(["pairs", str(path), "--json"])
        return json.loads(capsys.readouterr().out)

    return run_with_data_file


def save_video(path, offset=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, width=144, height=96)
        for index in range(12):
            pixels = np.roll(render_sensors()["camera"], offset + index, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def test_simulator_tree_and_video_need_only_two_keys(tmp_path, run_pairs):
    save_tree(tmp_path / "sim [1]", "carla")
    save_video(tmp_path / "project" / "dashcam.mp4")
    inventory = run_pairs('synthetic = "../sim [1]"\nreal = "dashcam.mp4"')
    assert not inventory["paired"]
    assert inventory["frames"]["real"]["test"] == [f"dashcam.mp4/0000{n}.png" for n in (10, 11)]
    assert inventory["frames"]["synthetic"]["val"][0] == "../sim [1]/town01/rgb/000007.png"
    assert inventory["labels"]["synthetic"] == {"labelled": 10, "unlabelled": 0, "unmatched": []}
    assert get_dataset_name(str(tmp_path / "project" / "data.toml")) == "data"


def test_each_video_is_a_scene_and_a_copy_counts_once(tmp_path, run_pairs):
    for offset, name in enumerate("abc"):
        save_video(tmp_path / "videos" / f"{name}.MP4", 20 * offset)
    shutil.copy(tmp_path / "videos" / "a.MP4", tmp_path / "videos" / "d.MP4")
    save_stream(tmp_path / "sim", "{}.png", "rendering")
    inventory = run_pairs('synthetic = "../sim"\nreal = "../videos"')
    assert inventory["real_frames"] == {"train": 12, "val": 12, "test": 12}


def test_glob_pairs_with_a_list_and_a_split_may_name_a_parent_directory(tmp_path, run_pairs):
    for town in "abc":
        save_pairs(tmp_path / "sim" / town / "rgb", tmp_path / "camera" / town, range(2))
        save_noise(tmp_path / "sim" / town / "other" / "0.png")
    sources = f'synthetic = "{tmp_path}/sim/*/rgb"\nreal = ["../camera/a", "../camera/[bc]"]\n'
    frames = run_pairs(sources + 'train = ["c"]\nval = ["a"]\ntest = ["b"]')["frames"]
    assert frames["synthetic"]["train"] == ["../sim/c/rgb/0.png", "../sim/c/rgb/1.png"]
    assert frames["real"]["train"] == ["../camera/c/0.png", "../camera/c/1.png"]
    unpaired = run_pairs(sources + 'paired = false\ntrain = ["c"]\nval = ["a"]\ntest = ["b"]')
    assert unpaired["frames"] == frames


def test_extra_real_frames_are_trained_on_but_never_held_out_ones(data, tmp_path, run_pairs):
    save_noise(data / "drives" / "0.png")
    sources = 'synthetic = "../data/synthetic"\nreal = "../data/real"\n'
    sources += 'extra_real = ["../data/drives", "../data/real"]\n'
    assert run_pairs(sources + "paired = false")["real_frames"] == {"train": 6, "val": 3, "test": 3}
    with pytest.raises(SystemExit, match=r"extra_real.*`paired = false`"):
        run_pairs(sources)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('synthetic = "sim"\nreal = "x"', r"project/sim does not exist\. Relative paths count"),
        ('synthetic = "*/rgb"\nreal = "x"', r"Nothing matches '\*/rgb'"),
        ('synthetc = "sim"', "synthetc: unknown setting"),
        ("synthetic = 7", "synthetic.*valid string"),
    ],
)
def test_data_file_error_names_the_cause(run_pairs, text, message):
    with pytest.raises(SystemExit, match=message):
        run_pairs(text)


@pytest.mark.parametrize("name", ["Splits.toml", "SPLITS.TOML", "splits.toml.txt"])
def test_splits_file_and_directories_are_found_in_any_case(data, name):
    (data / "splits.toml").unlink()
    (data / name).write_text('train = ["b"]\nval = ["c"]\ntest = ["a"]')
    (data / "real").rename(data / "Real")
    assert read_manifest(data).to_dict()["splits"] == {"train": 3, "val": 3, "test": 5}


def test_unpaired_domain_keeps_its_own_split_directories(tmp_path):
    for split, city in [("train", "ulm"), ("val", "bonn"), ("test", "kiel")]:
        name = f"real/leftImg8bit/{split}/{city}/{city}_{{:06}}_000019_leftImg8bit.png"
        save_stream(tmp_path, name, "camera", 2 if split == "train" else 3)
    save_stream(tmp_path, "synthetic/{}.png", "rendering")
    (tmp_path / "splits.toml").write_text("paired = false")
    splits = read_manifest(tmp_path).splits.values()
    assert [{frame.scene for frame in split.real} for split in splits] == [
        {"ulm"},
        {"bonn"},
        {"kiel"},
    ]


@pytest.mark.parametrize(
    ("generated_role", "real_role", "other_roles"),
    [
        ("fake_B", "real_B", "real_A rec_A fake_A"),
        ("synthesized_image", "real_image", "input_label"),
    ],
)
def test_results_directory_gives_only_its_outputs_or_its_targets(
    tmp_path, generated_role, real_role, other_roles
):
    for role in (generated_role, real_role, *other_roles.split()):
        save_noise(tmp_path / f"7_{role}.png")
    roles = GENERATED_ROLES, REAL_ROLES
    (generated,), (real,), _ = pair_frames(*(select_role(find_frames(tmp_path), r) for r in roles))
    assert (generated.path.stem, real.path.stem) == (f"7_{generated_role}", f"7_{real_role}")


def test_file_in_place_of_a_directory_is_named_as_such(tmp_path):
    save_noise(tmp_path / "a.png")
    with pytest.raises(Sim2RealError, match=r"a\.png is a file, but a directory .* is required"):
        find_frames(tmp_path / "a.png")
