import base64
import hashlib
import os
from pathlib import Path

import matplotlib
import pytest
from conftest import save_noise
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from simulators import TREES, render_sensors, save_stream, save_tree

from sim2real_lib.data.inventory import build_inventory
from sim2real_lib.data.manifest import read_manifest
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.streams.grouping import group_names
from sim2real_lib.streams.scan import require_glob_matches, scan_directory, select_frame_streams

FRAME_SENSORS = "rendering", "camera", "night"


def find_frame_names(root, *frame_globs):
    streams = select_frame_streams(scan_directory(root, frame_globs), "{}")
    return sorted(name for stream in streams for name in stream.file_names)


@pytest.mark.parametrize(
    ("dataset", "domain"), [*zip(TREES, ["synthetic", "real"] * 6, strict=False)]
)
def test_only_color_frames_are_used_and_a_time_step_has_one_split(tmp_path, dataset, domain):
    time_indices, other_names = save_tree(tmp_path / domain, dataset)
    save_stream(tmp_path / ("real" if domain == "synthetic" else "synthetic"), "{}.png", "camera")
    (tmp_path / "splits.toml").write_text("paired = false")
    inventory = build_inventory(read_manifest(tmp_path))
    actual = {
        split: sorted(time_indices[name.removeprefix(f"{domain}/")] for name in names)
        for split, names in inventory["frames"][domain].items()
    }
    expected = {"train": [*range(6)], "val": [7, 8], "test": [10, 11]}
    camera_count = len(TREES[dataset][0])
    assert actual == {split: sorted(indices * camera_count) for split, indices in expected.items()}
    left_out = inventory["left_out"]
    assert sum(stream["count"] for stream in left_out["streams"]) == len(other_names)
    assert len(left_out["frames_in_no_split"]) == 2 * camera_count + 2


@pytest.mark.parametrize("sensor", render_sensors())
def test_pixels_decide_whatever_the_names(tmp_path, sensor):
    names = save_stream(tmp_path, "rgb/{}.png", sensor, 3)
    if sensor in (*FRAME_SENSORS, "gray"):
        assert find_frame_names(tmp_path) == names
    else:
        with pytest.raises(Sim2RealError, match=r"(?s)No frames.*rgb/\*\.png \(3 files\)"):
            find_frame_names(tmp_path)
    camera_names = save_stream(tmp_path, "b/{}.png", "camera", 3)
    assert find_frame_names(tmp_path) == camera_names + names * (sensor in FRAME_SENSORS)


def test_scene_named_like_ground_truth_is_still_a_scene(tmp_path):
    scenes = "forest", "forest_flow", "long_distance", "normal", "seg_01"
    names = [name for s in scenes for name in save_stream(tmp_path, s + "/{}.png", "camera", 2)]
    assert find_frame_names(tmp_path) == names


def test_last_directory_that_names_a_sensor_decides(tmp_path):
    for scene in ("traffic", "traffic_flow"):
        for name, sensor in [("rgb", "camera"), ("albedo", "rendering"), ("semseg", "mask")]:
            save_stream(tmp_path, f"{scene}/{name}/{{}}.png", sensor, 2)
    kinds = {(s.name.split("/")[1], s.kind) for s in scan_directory(tmp_path).streams}
    assert kinds == {("rgb", "color"), ("albedo", "other"), ("semseg", "labels")}


def test_depth_in_an_unknown_colormap_is_ambiguous(tmp_path):
    save_stream(tmp_path, "0/{}.png", "camera", 3)
    pixels = matplotlib.colormaps["Spectral"](render_sensors()["depth8"], bytes=True)
    (tmp_path / "1").mkdir()
    for index in range(3):
        Image.fromarray(pixels).save(tmp_path / "1" / f"{index}.png")
    with pytest.raises(Sim2RealError, match=r"1/\*\.png \(3 files\): untextured"):
        find_frame_names(tmp_path)


def test_ambiguous_streams_are_named_and_a_glob_resolves_them(tmp_path):
    names = save_stream(tmp_path, "a/{}.png", "camera", 3)
    (tmp_path / "b").mkdir()
    for index in range(3):
        mask = Image.fromarray(render_sensors()["mask"]).resize(
            (576, 384), Image.Resampling.NEAREST
        )
        mask.save(tmp_path / "b" / f"{index}.jpg", quality=90)
    with pytest.raises(Sim2RealError, match=r"(?s)unclear.*a/\*\.png.*b/\*\.jpg"):
        find_frame_names(tmp_path)
    for glob in ("a/*.png", "./a/*", "a", "a/", f"{tmp_path}/a"):
        assert find_frame_names(tmp_path, glob) == names
    with pytest.raises(Sim2RealError, match=r"No image matches the frames 'c'.*a/\*\.png"):
        require_glob_matches(["c"], scan_directory(tmp_path, ["c"]).streams)


def test_alternating_frames_and_masks_are_an_error_but_one_loading_screen_is_not(tmp_path):
    names = save_stream(tmp_path, "{:02}.png", "camera", 20)
    mask = Image.fromarray(render_sensors()["mask"])
    mask.save(tmp_path / names[2])
    assert find_frame_names(tmp_path) == names
    for name in names[::2]:
        mask.save(tmp_path / name)
    with pytest.raises(Sim2RealError, match=r"\.png looks like a frame, but .* like ground truth"):
        find_frame_names(tmp_path)


def test_thumbnails_and_recycle_bins_are_no_frames(tmp_path):
    for name in (
        "@eaDir/0.png/SYNOPHOTO_THUMB_M",
        "$RECYCLE.BIN/S-1/$R0",
        "#recycle/0",
        "._0",
        "0",
    ):
        save_noise(tmp_path / f"{name}.png")
    assert find_frame_names(tmp_path) == ["0.png"]


@pytest.mark.parametrize("name", ["7.png", "town02"])
def test_dangling_link_is_an_error(tmp_path, name):
    save_noise(tmp_path / "0.png")
    (tmp_path / name).symlink_to("unmounted")
    with pytest.raises(Sim2RealError, match=f"{name} -> unmounted"):
        scan_directory(tmp_path)


def test_unreadable_subdirectory_is_an_error(tmp_path, monkeypatch):
    def scan_unless_locked(path, scandir=os.scandir):  # permissions do not stop the superuser
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    save_noise(tmp_path / "locked" / "0.png")
    monkeypatch.setattr(os, "scandir", scan_unless_locked)
    with pytest.raises(Sim2RealError, match=r"locked cannot be read \(Permission denied\)"):
        scan_directory(tmp_path)


def test_links_between_two_outside_directories_do_not_repeat_frames(tmp_path):
    for name, other in ["ab", "ba"]:
        save_noise(tmp_path / name / "0.png")
        (tmp_path / name / "next").symlink_to(f"../{other}")
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "start").symlink_to("../a")
    assert find_frame_names(tmp_path / "root") == ["start/0.png", "start/next/0.png"]


@given(st.sets(st.text("ab01_/*", min_size=1, max_size=8), max_size=30))
def test_every_name_is_in_exactly_one_group(names):
    groups = group_names(names).values()
    assert sorted(n for group in groups for part in group.values() for n in part) == sorted(names)


def test_random_identifiers_form_one_stream_for_each_ending():
    stems = [base64.urlsafe_b64encode(hashlib.md5(b"%d" % i).digest())[:22] for i in range(300)]
    names = [f"a/{stem.decode()}{ending}" for stem in stems for ending in (".png", "_mask.png")]
    groups = group_names(names)
    assert {glob: len(group[glob]) for glob, group in groups.items()} == {
        "a/*.png": 300,
        "a/*_mask.png": 300,
    }
