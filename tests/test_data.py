import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from conftest import CHECKOUT, save_noise
from PIL import Image

from sim2real_lib.cli import main
from sim2real_lib.data.frames import load_frames
from sim2real_lib.data.loaders import PairedLoader
from sim2real_lib.data.manifest import read_manifest
from sim2real_lib.data.pairing import find_frames, pair_frames
from sim2real_lib.devices import configure_process
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import read_image

GRAY = np.arange(240, dtype=np.uint8).reshape(12, 20)
STORED_BY_ORIENTATION = {  # how each EXIF orientation stores the upright image GRAY
    1: GRAY,
    2: GRAY[:, ::-1],
    3: GRAY[::-1, ::-1],
    4: GRAY[::-1],
    5: GRAY.T,
    6: np.rot90(GRAY),
    7: GRAY[::-1, ::-1].T,
    8: np.rot90(GRAY, -1),
}


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "I;16"])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_other_pixel_formats_load_as_the_equivalent_rgb(tmp_path, mode, suffix):
    if mode == "I;16":
        image = Image.fromarray(GRAY.astype(np.uint16) * 257)
    else:
        image = Image.fromarray(GRAY).convert(mode)
    image.save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(read_image(path), np.dstack([GRAY] * 3))


def save_with_orientation(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED_BY_ORIENTATION[orientation]).save(path, exif=exif)


@pytest.mark.parametrize("orientation", STORED_BY_ORIENTATION)
def test_exif_orientation_is_applied(tmp_path, orientation):
    save_with_orientation(tmp_path / "a.png", orientation)
    assert np.array_equal(np.asarray(read_image(tmp_path / "a.png"))[..., 0], GRAY)


def test_cmyk_keeps_its_color_and_alpha_is_composited_onto_black(tmp_path):
    Image.new("RGB", (8, 8), (200, 40, 90)).convert("CMYK").save(tmp_path / "a.jpg")
    Image.new("RGBA", (8, 8), (200, 40, 90, 128)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.jpg").getpixel((4, 4)) == pytest.approx((200, 40, 90), abs=2)
    assert read_image(tmp_path / "a.png").getpixel((4, 4)) == (100, 20, 45)


@pytest.mark.parametrize("side_length", [8001, pytest.param(20000, marks=pytest.mark.slow)])
def test_image_over_the_pixel_limit_is_rejected_from_its_header(tmp_path, side_length):
    Image.new("1", (side_length, side_length)).save(path := tmp_path / "a.png")
    os.truncate(path, 100)
    with pytest.raises(Sim2RealError, match=r"a\.png: it exceeds the limit of 64,000,000"):
        read_image(path)


def test_frames_of_kittis_three_sizes_batch_with_a_marker_still_aligned(data, tmp_path):
    sizes = {"synthetic": [(1242, 375)] * 5, "real": [(1224, 370), (1241, 376)] * 3}
    for domain in sizes:
        for index, size in enumerate(sizes[domain][:5]):
            image = Image.new("RGB", size)
            marker_box = (np.array([0.25, 0.5, 0.3, 0.6]) * (size * 2)).round().astype(int)
            image.paste("white", marker_box.tolist())
            image.save(data / domain / f"a_{index}.png")
    (data / "splits.toml").write_text('paired = true\nframes = "*.png"')  # they look like masks
    x, y = PairedLoader(load_frames(read_manifest(data), (32, 48), tmp_path)["train"], 5)[0]
    assert x.max() == 1 and (x - y).abs().max() < 0.1


def pair_names(tmp_path, synthetic_names, real_names):
    for domain, names in [("s", synthetic_names), ("r", real_names)]:
        for name in names:
            save_noise(tmp_path / domain / name)
    *domains, unmatched = pair_frames(find_frames(tmp_path / "s"), find_frames(tmp_path / "r"))
    pairs = [(x.scene, x.path.name, y.path.name) for x, y in zip(*domains, strict=True)]
    return pairs, [path.name for path in unmatched]


def test_frames_pair_by_number_regardless_of_padding_prefix_or_extension(tmp_path):
    synthetic = ["x/rgb_00010.JPG", "x/rgb_00002.jpg", "x/rgb_00003.jpg", "x/._rgb_00002.jpg"]
    real = ["x/2.png", "x/000010.Png", "__MACOSX/x/3.png"]
    pairs, unmatched = pair_names(tmp_path, synthetic, real)
    assert pairs == [("x", "rgb_00002.jpg", "2.png"), ("x", "rgb_00010.JPG", "000010.Png")]
    assert unmatched == ["rgb_00003.jpg"]


@pytest.mark.parametrize("names", [("0001_5.png", "0002_5.png"), ("a/5.png", "b/5.png")])
def test_frames_of_different_scenes_never_pair(tmp_path, names):
    with pytest.raises(Sim2RealError, match=f"{names[0]}.*{names[1]}"):
        pair_names(tmp_path, names[:1], names[1:])


@pytest.mark.parametrize("names", [("frame7.png", "frame0007.png"), ("cam0_7.png", "0007.png")])
def test_prefix_needs_no_underscore_and_may_contain_a_digit(tmp_path, names):
    pairs, _ = pair_names(tmp_path, names[:1], names[1:])
    assert pairs[0][1:] == names


def test_error_names_both_files_of_a_duplicate_frame(tmp_path):
    with pytest.raises(Sim2RealError, match=r"a_0?7.*a_0?7.*same frame"):
        pair_names(tmp_path, ["a_7.png", "a_07.jpg"], ["a_7.png"])


def test_pairs_reports_the_splits_and_the_excluded_frames(data, capsys):
    (data / "real" / "a_1.png").unlink()
    for domain in ("synthetic", "real"):
        save_noise(data / domain / "d_0.png")
    main(["pairs", str(data), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["splits"] == {"train": 4, "val": 3, "test": 3}
    assert summary["left_out"] == {
        "unmatched": ["synthetic/a_1.png"],
        "scenes_in_no_split": {"d": 1},
        "frames_in_no_split": ["synthetic/d_0.png", "real/d_0.png"],
        "streams": [],
        "hidden": [],
    }


def run_python(source, *arguments, cwd):
    command = [sys.executable, "-B", "-c", source, *map(str, arguments)]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
def test_pairs_on_a_directory_does_not_import_torch(data):
    source = (
        "import sys; from sim2real_lib.cli import main; main(sys.argv[1:]); "
        "assert 'torch' not in sys.modules"
    )
    assert "train" in run_python(source, "pairs", data, cwd=CHECKOUT)


@pytest.mark.parametrize(
    "command",
    [
        ["pairs"],
        pytest.param(["train", "unet", "--profile=smoke", "--data"], marks=pytest.mark.slow),
    ],
)
def test_one_error_lists_every_corrupt_image(data, command, monkeypatch):
    monkeypatch.chdir(data.parent)
    (data / "real" / "a_1.png").unlink()
    save_noise(truncated_path := data / "real" / "a_1.jpg")
    os.truncate(truncated_path, truncated_path.stat().st_size - 200)  # the header stays valid
    (data / "synthetic" / "c_0.png").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"(?s)corrupt.*a_1\.jpg.*c_0\.png"):
        main([*command, str(data)])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ('train=["a","b"]\nval=["b"]\ntest=["c"]', "scene 'b' in both train and val"),
        ('train=["a","b"]\nval=[]\ntest=["c"]', "val split .* is empty"),
        ('train=["a"]\nval=["z"]\ntest=["c"]', "scene 'z' under val, but that scene has no pairs"),
        ('train=["a"]\nvalid=["b"]\ntest=["c"]', "valid: unknown setting"),
        ("train=[a]", "not valid TOML"),
    ],
)
def test_invalid_splits_file_error_names_the_cause(data, splits, message):
    (data / "splits.toml").write_text(splits)
    with pytest.raises(SystemExit, match=message):
        main(["pairs", str(data)])


def test_error_names_a_missing_directory(tmp_path):
    with pytest.raises(SystemExit, match="nowhere does not exist"):
        main(["pairs", str(tmp_path / "nowhere")])


def test_splits_file_with_bom_and_crlf_gives_the_same_manifest(data):
    expected, path = read_manifest(data), data / "splits.toml"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_manifest(data) == expected


def test_without_a_splits_file_the_largest_scene_is_the_train_split(data):
    (data / "splits.toml").unlink()
    assert read_manifest(data).to_dict()["scenes"] == {"train": ["a"], "val": ["b"], "test": ["c"]}


@pytest.fixture
def load_splits(data, tmp_path):
    return lambda size=(32, 48): load_frames(read_manifest(data), size, tmp_path / "cache")


def get_content_hashes(splits):
    return [frames.content_hash for frames in splits.values()]


def test_frame_cache_is_rebuilt_when_an_image_changes(data, load_splits, tmp_path):
    before = load_splits()
    save_noise(data / "real" / "b_2.png", seed=999)
    after = load_splits()
    assert np.array_equal(after["val"].real[2].permute(1, 2, 0), Image.open(data / "real/b_2.png"))
    is_unchanged = np.equal(get_content_hashes(before), get_content_hashes(after))
    assert is_unchanged.tolist() == [True, False, True]
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_content_hash_depends_on_pixels_and_shape_but_not_on_file_format(data, load_splits):
    expected = get_content_hashes(load_splits())
    read_image(path := data / "real" / "a_0.png").save(path.with_suffix(".bmp"))
    path.unlink()
    assert get_content_hashes(load_splits()) == expected

    for path in data.glob("*/a_*"):
        Image.new("RGB", (8, 8)).save(path)
    landscape, portrait = (load_splits(size)["train"] for size in [(32, 48), (48, 32)])
    assert landscape.content_hash != portrait.content_hash  # although the bytes are equal


def test_native_size_is_the_upright_size_of_the_first_synthetic_file(data, load_splits):
    save_with_orientation(data / "synthetic" / "b_0.png", 6)
    splits = load_splits((64, 64))
    assert [frames.native_size for frames in splits.values()] == [(32, 48), GRAY.shape, (32, 48)]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: b"", "it has 0 bytes, expected"),
        (lambda content: content[:5000], "it has 5,000 bytes, expected"),
        (lambda content: content[:5000] + bytes(4096) + content[9096:], "checksums"),
        (lambda content: content[:-200] + bytes(200), "checksums"),
    ],
    ids=["empty", "truncated", "zeroed block", "zeroed end"],
)
def test_corrupt_frame_cache_is_rebuilt_with_a_warning(
    load_splits, tmp_path, capfd, corrupt, cause
):
    configure_process()
    expected = {name: frames.synthetic.clone() for name, frames in load_splits().items()}
    (path,) = (tmp_path / "cache").iterdir()
    content = path.read_bytes()
    path.write_bytes(corrupt(content))
    splits = load_splits()
    assert all(torch.equal(splits[name].synthetic, expected[name]) for name in expected)
    assert path.read_bytes() == content
    load_splits()
    (message,) = capfd.readouterr().err.splitlines()
    assert f"{path} is corrupt" in message and cause in message and "rebuilt" in message


def test_verifying_the_frame_cache_does_not_read_it_into_memory(data, load_splits, tmp_path):
    for number in range(5, 100):
        for domain in ("synthetic", "real"):
            shutil.copy(data / domain / "a_0.png", data / domain / f"a_{number}.png")
    load_splits((256, 256))
    (path,) = (tmp_path / "cache").iterdir()
    tracemalloc.start()
    try:
        load_splits((256, 256))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 5


@pytest.mark.slow
def test_caches_survive_an_added_comment_but_not_a_code_change(data, tmp_path):
    package = tmp_path / "sim2real_lib"
    shutil.copytree(CHECKOUT / "sim2real_lib", package, ignore=shutil.ignore_patterns("*.pyc"))
    source = (
        "import sys; from pathlib import Path; from sim2real_lib.settings import load_profile; "
        "from sim2real_lib.data import frames, manifest; "
        "manifest.open_dataset('streets', load_profile('smoke'), Path('out')); "
        "frames.load_frames(manifest.read_manifest(Path(sys.argv[1])), (64, 64), Path('out/cache'))"
    )

    def list_caches():
        run_python(source, data, cwd=tmp_path)  # `-c` imports the copy in the working directory
        return {(path, path.stat().st_mtime_ns) for path in (tmp_path / "out").glob("*/*")}

    def patch_source(name, old, new):
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))

    original = list_caches()
    assert len(original) == 2
    for name in ("images.py", "data/streets/shading.py"):
        patch_source(name, "\n    return ", "\n    # a comment\n    return ")
    assert list_caches() == original

    patch_source("images.py", "Resampling.BICUBIC", "Resampling.BILINEAR")
    patch_source("data/streets/mesh.py", "[0.01, 1, 0]", "[0.02, 1, 0]")
    assert {path.parent.name for path, _ in list_caches() - original} == {"cache", "data"}
