import os

import imagecodecs
import numpy as np
import pytest
from conftest import save_noise
from PIL import Image
from simulators import render_sensors, save_stream, save_tree

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import IMAGE_SUFFIXES, read_image
from sim2real_lib.inference.directory import translate_directory, translate_file
from sim2real_lib.models.translator import Translator


class Inversion(Translator):
    is_pointwise = True

    def translate(self, x):
        return 1 - x


def translate(source, target, model_key="key", **options):
    function = translate_directory if source.is_dir() else translate_file
    return function(Inversion(), model_key, source, target, **options)


def read_tree(root):
    paths = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def save_sequence(root, seed, suffix=".png", count=3):
    for index in range(count):
        save_noise(root / f"{index}{suffix}", 100 * seed + index)
    return root


@pytest.mark.parametrize("dataset", ["carla", "virtual_kitti", "unknown"])
def test_frames_are_translated_and_every_other_file_is_copied(tmp_path, dataset):
    source, target = tmp_path / "in", tmp_path / "out"
    frame_names, _ = save_tree(source, dataset)
    for name in ("annotations.json", ".calibration", "Thumbs.db"):
        (source / name).write_text(name)
    (source / "empty").mkdir()
    (source / "latest").symlink_to(source / "empty")
    before = read_tree(source)
    assert translate(source, target) == {"new": len(frame_names)}
    copy = read_tree(target)
    assert read_tree(source) == before and before.keys() - copy.keys() == {"Thumbs.db"}
    assert {name for name in copy if copy[name] != before[name]} == frame_names.keys()
    assert (target / "latest").resolve(strict=True) == target / "empty"
    for name in frame_names:
        original, output = Image.open(source / name), Image.open(target / name)
        assert output.format == original.format
        assert np.abs(255 - np.int16(original) - output).mean() < 2
    assert translate(source, target) == {"up to date": len(frame_names)}


@pytest.mark.parametrize("suffix", sorted(IMAGE_SUFFIXES))
def test_every_format_is_kept_and_resumes(tmp_path, suffix):
    source, target = save_sequence(tmp_path / "in", 0, suffix), tmp_path / "out"
    (source / "labels.txt").touch()
    translate(source, target)
    output = Image.open(target / f"0{suffix}")
    assert output.format == Image.open(source / f"0{suffix}").format
    error = np.abs(255 - np.int16(read_image(source / f"0{suffix}")) - output).mean()
    assert error <= (4 if output.format == "JPEG" else 0)
    os.truncate(target / f"1{suffix}", 0 if suffix in (".bmp", ".webp") else 1000)
    assert translate(source, target) == {"up to date": 2, "replaced": 1}
    assert translate(source, target, "another key") == {"replaced": 3}


@pytest.mark.parametrize("alpha", [0, 255])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_png_keeps_its_alpha_channel_and_bit_depth(tmp_path, alpha, scale):
    rgb = render_sensors()["camera"]
    (path := tmp_path / "in" / "0.png").parent.mkdir()
    pixels = np.dstack([rgb, np.full_like(rgb[..., 0], alpha)])
    path.write_bytes(imagecodecs.png_encode(pixels * scale))
    path.with_suffix(".json").touch()
    translate(path.parent, tmp_path / "out")
    pixels[..., :3] = 255 - rgb
    actual = imagecodecs.png_decode((tmp_path / "out" / "0.png").read_bytes())
    assert np.array_equal(actual, pixels * scale)


def test_plain_directory_gives_png_files_despite_hidden_files(tmp_path):
    source = save_sequence(tmp_path / "in", 0, ".jpg", 1)
    for name in (".DS_Store", ".gitkeep", "desktop.ini"):
        (source / name).touch()
    translate(source, tmp_path / "out")
    assert read_tree(tmp_path / "out").keys() == {"0.png"}


@pytest.mark.parametrize("name", ["", "0.png"])
def test_second_sequence_with_the_same_names_requires_overwrite(tmp_path, name):
    first, second = (save_sequence(tmp_path / str(seed), seed) / name for seed in (1, 2))
    target = tmp_path / "out" / name
    translate(first, target)
    before = read_tree(tmp_path)
    with pytest.raises(Sim2RealError, match=r"0\.png exists.*Nothing was written.*--overwrite"):
        translate(second, target)
    assert read_tree(tmp_path) == before
    translate(second, target, overwrite=True)
    expected = 255 - np.array(Image.open(tmp_path / "2" / "0.png"))
    assert np.array_equal(Image.open(tmp_path / "out" / "0.png"), expected)


@pytest.mark.parametrize("name", ["1.png", "labels.json"])
def test_users_file_at_the_output_requires_overwrite(tmp_path, name):
    source, target = save_sequence(tmp_path / "in", 0), tmp_path / "out"
    (source / "labels.json").write_text("[1]")
    target.mkdir()
    (target / name).write_text("[2]")
    with pytest.raises(Sim2RealError, match=f"{name} exists.*--overwrite"):
        translate(source, target)
    assert read_tree(target) == {name: b"[2]"}
    translate(source, target, overwrite=True)
    assert (target / name).read_bytes() != b"[2]"


@pytest.mark.parametrize("link", ["out/rgb", "in/rgb", "in/rgb/0.png"])
def test_link_between_source_and_output_is_refused_even_with_overwrite(tmp_path, link):
    destination = link.replace("out", "in") if "out" in link else link.replace("in", "out")
    save_noise(tmp_path / destination.removesuffix("/0.png") / "0.png")
    (tmp_path / link).parent.mkdir(parents=True)
    (tmp_path / link).symlink_to(tmp_path / destination)
    before = read_tree(tmp_path)
    with pytest.raises(Sim2RealError, match="would replace the input"):
        translate(tmp_path / "in", tmp_path / "out", overwrite=True)
    assert read_tree(tmp_path) == before


def test_hard_linked_output_leaves_the_source_unchanged(tmp_path):
    source = save_sequence(tmp_path / "in", 0)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "0.png").hardlink_to(source / "0.png")
    before = read_tree(source)
    translate(source, tmp_path / "out", overwrite=True)
    assert read_tree(source) == before


def test_earlier_translations_are_inputs_if_the_output_is_elsewhere(tmp_path):
    translate(save_sequence(tmp_path / "in", 0), tmp_path / "first")
    save_noise(tmp_path / "first" / "other.png")
    assert translate(tmp_path / "first", tmp_path / "second") == {"new": 4}


def test_copies_inside_the_source_are_not_copied_again(tmp_path):
    names = save_stream(tmp_path, "rgb/{}.jpg", "camera", 2)
    names += save_stream(tmp_path, "semseg/{}.png", "mask", 2)
    for target in ("a", "a", "b/c"):
        translate(tmp_path, tmp_path / target)
        assert sorted(read_tree(tmp_path / target)) == names
