import json
import shutil
from pathlib import Path

import pytest
from conftest import save_noise, save_pairs
from hypothesis import given
from hypothesis import strategies as st

from sim2real_lib.cli import main
from sim2real_lib.data.layouts import detect_layout
from sim2real_lib.data.manifest import read_manifest
from sim2real_lib.data.pairing import Frame, find_frames, pair_frames, verify_pairing
from sim2real_lib.data.sources import DataFile
from sim2real_lib.data.splits import derive_held_out_splits
from sim2real_lib.errors import Sim2RealError


def run_pairs(directory, capsys):
    main(["pairs", str(directory), "--json"])
    return json.loads(capsys.readouterr().out)


def find_train_frames(root):
    layout = detect_layout(root, DataFile())
    domains = layout.select_frames(*layout.find_domains(root, DataFile()))
    return [domain.frames for domain in domains]


def get_frame_numbers(manifest):
    return {
        name: [int(frame.number) for frame in split.real] for name, split in manifest.splits.items()
    }


def test_single_sequence_is_split_into_segments_with_gaps(tmp_path, capsys):
    save_pairs(tmp_path / "synthetic", tmp_path / "real", range(120))
    actual = get_frame_numbers(read_manifest(tmp_path))
    assert actual == {"train": [*range(64)], "val": [*range(74, 92)], "test": [*range(102, 120)]}
    summary = run_pairs(tmp_path, capsys)
    assert summary["scenes"]["val"] == ["frames 74 to 91"] and "segments" in summary["notes"][0]


@given(st.lists(st.integers(8, 60), min_size=1, max_size=12))
def test_no_held_out_frame_has_an_adjacent_frame_in_another_split(sizes):
    frames = [
        Frame(Path(f"{scene}/{number}"), str(scene), "", str(number))
        for scene, size in enumerate(sizes)
        for number in range(size)
    ]
    splits = derive_held_out_splits(frames, ["val", "test"], {})
    split_by_frame = {
        (frame.path.parent, int(frame.number)): name for name in splits for frame in splits[name]
    }
    assert (
        len(split_by_frame) == sum(map(len, splits.values()))
        and min(map(len, splits.values())) >= 2
    )
    assert all(
        split_by_frame.get((scene, number + 1), split) == split
        for (scene, number), split in split_by_frame.items()
    )
    if len(sizes) >= 3:
        assert len({(scene, split) for (scene, _), split in split_by_frame.items()}) == len(sizes)


def test_weather_variants_of_one_sequence_stay_in_one_split(tmp_path):
    names = [
        f"{scene}/{weather}/{number}"
        for scene in "abc"
        for weather in ("fog", "sun")
        for number in range(2)
    ]
    save_pairs(tmp_path / "synthetic", tmp_path / "real", names)
    assert read_manifest(tmp_path).to_dict()["scenes"]["test"] == ["b/fog", "b/sun"]


def test_train_and_val_directories_are_kept_and_test_is_derived_from_train(tmp_path, capsys):
    scenes = {"train/images/0001": 6, "train/images/0006": 3, "val/images/0002": 4}
    names = [f"{scene}_{number}" for scene, count in scenes.items() for number in range(count)]
    save_pairs(tmp_path / "synthetic", tmp_path / "real", [*names, "train/labels/0001_0"])
    summary = run_pairs(tmp_path, capsys)
    assert summary["scenes"] == {"train": ["0001"], "val": ["0002"], "test": ["0006"]}


def test_directories_from_a_random_split_of_a_video_are_split_again(tmp_path):
    names = [f"{'train' if number % 5 else 'val'}/images/frame_{number}" for number in range(40)]
    save_pairs(tmp_path / "synthetic", tmp_path / "real", names)
    manifest = read_manifest(tmp_path)
    assert (
        get_frame_numbers(manifest)["val"] == [*range(25, 31)] and "not used" in manifest.notes[0]
    )


@pytest.mark.parametrize("separator", ["", "_"])
def test_cyclegan_layout_is_unpaired_unless_splits_file_overrides_it(tmp_path, capsys, separator):
    for split, letter, count in [
        ("train", "A", 20),
        ("train", "B", 30),
        ("test", "A", 3),
        ("test", "B", 4),
    ]:
        for number in range(count):
            save_noise(tmp_path / f"{split}{separator}{letter}" / f"{number}_{letter}.jpg", number)
    summary = run_pairs(tmp_path, capsys)
    assert not summary["paired"]
    assert (summary["splits"]["test"], summary["real_frames"]["test"]) == (3, 4)
    assert summary["real_frames"]["train"] > summary["splits"]["train"] > 10
    (tmp_path / "splits.toml").write_text("paired = true")
    summary = run_pairs(tmp_path, capsys)
    assert summary["paired"] and len(summary["left_out"]["unmatched"]) == 11


@pytest.mark.slow
def test_uncorrelated_pairs_stop_training_and_the_error_names_the_setting(make_experiment, data):
    for seed, path in enumerate((data / "real").iterdir()):
        save_noise(path, seed)
    with pytest.raises(
        Sim2RealError, match=r"no more similar .* `paired = false` in .*splits\.toml"
    ):
        make_experiment().recipe("unet")
    (data / "splits.toml").write_text("paired = false")
    assert make_experiment().methods == ["identity", "color", "turbo", "realtime"]
    with pytest.raises(Sim2RealError, match="unet learns from pairs"):
        make_experiment().recipe("unet")


@pytest.mark.slow
def test_kitti_pairs_pass_verification_but_not_with_a_40_frame_offset(samples, tmp_path):
    directory = samples / "data" / "kitti-pairs"
    verify_pairing(read_manifest(directory))
    for domain, start in [("synthetic", 0), ("real", 40)]:
        (tmp_path / domain).mkdir()
        for number, path in enumerate(sorted((directory / domain).iterdir())[start:][:150]):
            (tmp_path / domain / f"{number}.jpg").symlink_to(path.resolve())
    with pytest.raises(Sim2RealError, match="no more similar"):
        verify_pairing(read_manifest(tmp_path))


def test_published_kitti_trees_pair_unmodified(samples, tmp_path):
    directory = samples / "data" / "official"
    for domains in [
        find_train_frames(directory),
        (find_frames(directory / "vkitti_1.3.1_rgb"), find_frames(directory / "kitti_tracking")),
    ]:
        synthetic, real, _ = pair_frames(*domains)
        assert [(frame.scene, frame.path.name) for frame in synthetic + real] == [
            ("0001", name) for name in ("00350.png", "00355.png", "000350.png", "000355.png")
        ]
    with pytest.raises(Sim2RealError, match="scene 0001 has 2 of its 447 pairs"):
        read_manifest(directory)

    shutil.copytree(
        directory, tmp_path, ignore=shutil.ignore_patterns("*1.3.1*"), dirs_exist_ok=True
    )
    save_noise(tmp_path / "kitti_tracking/training/image_02/0018/000001.png")
    save_noise(tmp_path / "kitti_tracking/testing/image_02/0018/000000.png")
    (synthetic,), _, _ = pair_frames(*find_train_frames(tmp_path))
    assert synthetic.path.match("Scene18/clone/frames/rgb/Camera_0/rgb_00001.jpg")


@pytest.mark.parametrize(
    "pattern",
    [
        "town/{weather}/{number}",
        "town_{weather}_{number}",
        "{number}_rgb",
        "{number:06}_10",
        "frame{number}",
    ],
)
def test_single_sequence_is_split_by_time_for_any_naming_scheme(tmp_path, pattern):
    names = {
        pattern.format(weather=w, number=number): number
        for w in ("clear", "fog", "rain")
        for number in range(24)
    }
    save_pairs(tmp_path / "synthetic", tmp_path / "real", names)
    splits = read_manifest(tmp_path).splits.values()
    stems = [
        [frame.path.relative_to(tmp_path / "real").with_suffix("") for frame in split.real]
        for split in splits
    ]
    actual = [sorted({names[stem.as_posix()] for stem in split}) for split in stems]
    assert actual == [[*range(12)], [*range(14, 18)], [*range(20, 24)]]


def test_labels_and_symlinks_among_the_scenes_are_not_frames(tmp_path):
    names = [
        f"{s}/{kind}/{number}"
        for s in "abc"
        for kind in ("images", "labels")
        for number in range(2)
    ]
    save_pairs(tmp_path / "synthetic", tmp_path / "real", names)
    (tmp_path / "real" / "latest").symlink_to("c")
    (tmp_path / "real" / "a" / "up").symlink_to("../..")
    manifest = read_manifest(tmp_path)
    assert {path.parent.name for path in manifest.paths} == {"images"}
    assert len(manifest.paths) == 12 and not manifest.unmatched_paths


def test_virtual_kitti_combines_with_a_users_real_frames(tmp_path):
    for number in range(20):
        save_noise(tmp_path / f"synthetic/Scene01/clone/frames/rgb/Camera_0/rgb_{number:05}.jpg")
        save_noise(tmp_path / f"real/dashcam/{number}.png")
    (tmp_path / "splits.toml").write_text("paired = false")
    assert read_manifest(tmp_path).to_dict()["real_frames"] == {"train": 12, "val": 3, "test": 3}


@pytest.mark.parametrize(
    ("synthetic_directory", "real_directory"),
    [("vkitti", "kitti/training/image_02"), ("synthetic", "real/image_02"), ("synthetic", "real")],
)
def test_kitti_trees_get_the_experiments_splits(tmp_path, synthetic_directory, real_directory):
    for scene in ("01", "02", "18"):
        for number in range(2):
            name = f"Scene{scene}/clone/frames/rgb/Camera_0/rgb_{number:05}.jpg"
            save_noise(tmp_path / synthetic_directory / name)
            save_noise(tmp_path / real_directory / f"00{scene}" / f"{number:06}.png")
    summary = read_manifest(tmp_path).to_dict()
    assert summary["scenes"] == {"train": ["0001"], "val": ["0002"], "test": ["0018"]}
    assert "scene 0001 has 2 of its 447 pairs" in summary["notes"][0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no known layout"),
        (["frames/0.png"], "no known layout.*synthetic/ and real/.*trainA/.*Virtual KITTI"),
        (["synthetic/0.png"], "real does not exist"),
        (["trainA/0.png"], "trainB does not exist"),
        (["trainA/.0.png", "testA/0.png", "testB/0.png"], "trainA contains no images"),
    ],
)
def test_incomplete_layout_error_names_the_cause(tmp_path, names, message):
    for name in names:
        save_noise(tmp_path / name)
    with pytest.raises(Sim2RealError, match=message):
        read_manifest(tmp_path)


@pytest.mark.parametrize(
    "patterns",
    [
        ["00/image_2/{index:06}", "00/image_3/{index:06}"],
        ["log/CAM_F0/{index}", "log/CAM_L0/{index}", "log/ring_side_left/{index}"],
        ["{index:03}_cam0", "{index:03}_cam1", "{index:03}_cam2"],
        ["drive/{index:03}_0", "drive/{index:03}_1"],
        ["samples/15324029{index:02}000000", "sweeps/15324029{index:02}000000"],
        ["IMG/center_2016_12_01_13_30_{second:02}_{fraction}"],
        ["14036365{second:02}_{fraction}"],
    ],
)
def test_cameras_and_timestamps_of_one_sequence_are_split_by_time(patterns):
    indices = {
        pattern.format(index=index, second=index // 4, fraction=100 + index % 4 * 250): index
        for pattern in patterns
        for index in range(24)
    }
    frames = [Frame.from_name(Path(name), f"{name}.png") for name in indices]
    splits = derive_held_out_splits(frames, ["val", "test"], {}).values()
    actual = [sorted({indices[str(frame.path)] for frame in split}) for split in splits]
    assert actual == [[*range(12)], [*range(14, 18)], [*range(20, 24)]]


@pytest.mark.parametrize("pattern", ["img_dir/{}", "{}2017", "images/10k/{}"])
def test_split_directories_are_found_at_any_depth_and_a_preview_is_no_frame(tmp_path, pattern):
    counts = {"train": 2, "val": 4, "test": 3}
    names = [f"{pattern.format(split)}/{n}" for split in counts for n in range(counts[split])]
    save_pairs(tmp_path / "synthetic", tmp_path / "real", [*names, "preview"])
    assert read_manifest(tmp_path).to_dict()["splits"] == counts
