import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import CHECKOUT, run_cli, save_noise
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from sim2real_lib.cli import main
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import read_image
from sim2real_lib.inference import load, translate_image
from sim2real_lib.inference.directory import translate_directory
from sim2real_lib.inference.model import translate_pixels
from sim2real_lib.inference.translate import compute_model_key, compute_video_key
from sim2real_lib.methods import METHODS
from sim2real_lib.models.translator import Identity, Translator
from sim2real_lib.models.unet import UNet

SIZES = [(1242, 375), (641, 479), (90, 160), (17, 9)]


def run_translate(*arguments):
    main(["translate", *map(str, arguments)])


def get_modification_times(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.glob("*.png")}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_tree_keeps_names_and_sizes_and_matches_onnx(runs, tmp_path, method):
    names = [f"[{index}] café/deep/{index}.x" for index in range(len(SIZES))]
    for name, size in zip(names, SIZES, strict=True):
        save_noise(tmp_path / "in" / f"{name}.JPG", size=size)
    run_translate(runs[method], tmp_path / "in", tmp_path / "out")
    main(["export", str(runs[method]), str(tmp_path / "model.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_modelmeta().custom_metadata_map["channels"] == "RGB"
    assert b"sim2real_lib" not in (tmp_path / "model.onnx").read_bytes()
    for name, size in zip(names, SIZES, strict=True):
        output = Image.open(tmp_path / "out" / f"{name}.png")
        x = np.float32(read_image(tmp_path / "in" / f"{name}.JPG")).transpose(2, 0, 1) / 255
        (y,) = session.run(None, {"input": np.stack([1 - x, x])})
        assert output.size == size and y.dtype == np.float32
        assert np.abs(255 * y[1].transpose(1, 2, 0) - output).max() < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("method", ["transformer", "turbo"])
def test_saved_files_reproduce_the_validation_score(runs, tmp_path, capsys, method):
    (streets,) = (runs[method].parents[2] / "data").glob("streets*")
    for path in (streets / "synthetic").glob("0001_*"):
        run_translate(runs[method], path, tmp_path)
    capsys.readouterr()
    main(["evaluate", str(tmp_path), str(streets / "real"), "--size=32x48", "--json"])
    expected = json.loads((runs[method] / "run.json").read_text())["selected"]["val"]
    assert json.loads(capsys.readouterr().out)["l1"] == pytest.approx(expected["l1"], abs=1e-5)


def test_residual_is_upsampled_without_shift_and_keeps_the_input_detail():
    class BrightenRightHalf(Translator):
        def translate(self, x):
            assert x.shape[-2:] == (32, 48)
            return x + 0.25 * (torch.arange(48) >= 24)

    translator, x = BrightenRightHalf(), 0.5 * torch.rand(1, 3, 375, 1242)
    translator.working_size = 32, 48
    residual = translator(x) - x
    assert residual[..., :560].abs().max() < 1e-5
    assert (residual[..., 682:] - 0.25).abs().max() < 1e-5
    assert residual[..., 620:622].mean() == pytest.approx(0.125, abs=1e-3)


@pytest.mark.slow
def test_python_api_matches_the_command_in_a_subprocess(runs, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.effect_noise((30, 50), 60).save(tmp_path / "in.jpg", exif=exif)
    process = run_cli("translate", runs["turbo"], tmp_path / "in.jpg", tmp_path / "out.png")
    assert process.stdout == f"{tmp_path / 'out.png'}\n", process.stderr
    output = Image.open(tmp_path / "out.png")
    assert output.size == (50, 30) and not output.getexif()
    assert np.array_equal(translate_image(load(runs["turbo"]), tmp_path / "in.jpg"), output)
    reverse_output = translate_image(load(runs["turbo"], reverse=True), tmp_path / "in.jpg")
    assert not np.array_equal(reverse_output, output)


@pytest.mark.slow
def test_resume_translates_only_missing_truncated_and_stale_outputs(runs, tmp_path):
    source, target = tmp_path, tmp_path / "out"  # so earlier outputs are among the inputs
    for index in range(5):
        save_noise(source / f"{index}.png", index)
    run_translate(runs["unet"], source, target)
    before = get_modification_times(target)
    (target / "0.png").unlink()
    (target / "1.png").write_bytes((target / "1.png").read_bytes()[:-20])
    save_noise(source / "2.png", 99)
    run_translate(runs["unet"], source, target)
    unchanged = before.items() & get_modification_times(target).items()
    assert {name for name, _ in unchanged} == {"3.png", "4.png"}
    run_translate(runs["identity"], source, target)
    run_translate(runs["color"], source, source / "other")
    assert len(list(target.rglob("*"))) == len(list((source / "other").rglob("*"))) == 5
    assert np.array_equal(Image.open(target / "4.png"), Image.open(source / "4.png"))


@pytest.mark.slow
def test_comments_keep_outputs_and_code_edits_invalidate_them(runs, tmp_path):
    package = shutil.copytree(CHECKOUT / "sim2real_lib", tmp_path / "copy" / "sim2real_lib")
    save_noise(tmp_path / "in" / "a.png")

    def translate_with_copy():
        arguments = runs["unet"], tmp_path / "in", tmp_path / "out"
        process = run_cli("translate", *arguments, cwd=package.parent)
        assert process.returncode == 0, process.stderr
        return process.stderr

    run_translate(runs["unet"], tmp_path / "in", tmp_path / "out")
    for path in (package / "images.py", package / "inference" / "translate.py"):
        path.write_text(f"# A comment that shifts every line.\n{path.read_text()}")
    assert "Frames: 1 up to date." in translate_with_copy()

    code = (package / "images.py").read_text()
    (package / "images.py").write_text(code.replace(".round()", ".floor()"))
    assert "Frames: 1 replaced." in translate_with_copy()


@pytest.mark.slow
def test_video_key_of_a_turbo_run_is_the_same_in_another_process(runs):
    code = (
        "import sys; from sim2real_lib.inference.translate import *; run = Path(sys.argv[1]); "
        "print(compute_video_key(compute_model_key(run, load(run))))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, runs["turbo"]], text=True)
    expected = compute_video_key(compute_model_key(runs["turbo"], load(runs["turbo"])))
    assert output.strip() == expected


def test_output_of_version_0_1_is_replaced_only_with_overwrite(tmp_path):
    save_noise(tmp_path / "in" / "a.png")
    text = PngInfo()
    text.add_text("sim2real", "0123456789abcdef")
    (tmp_path / "out").mkdir()
    Image.new("RGB", (48, 32)).save(tmp_path / "out" / "a.png", pnginfo=text)
    arguments = Identity(), "key", tmp_path / "in", tmp_path / "out"
    with pytest.raises(Sim2RealError, match=r"not recorded as a translation of .* --overwrite"):
        translate_directory(*arguments)
    assert translate_directory(*arguments, overwrite=True) == {"replaced": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "source", "target", "cause"),
    [
        (["in/a.jpg", "in/A.png"], "in", "out", "would both become"),
        (["in/a.jpg"], "in", "in", "not the input's"),
        (["in/a.png"], "in/a.png", "in", "would replace the input"),
        (["in/a.png", "in/in/a.png"], "in", ".", "would replace the input"),
        (["in/a.png", "in/b.png", "real/b.png"], "in", "real", "is not a translation"),
        (["in/a.png", "real/a.png"], "in/a.png", "real", "is not a translation"),
        (["in/a.png", "in/s/b.png"], "in", "in/s", "is not a translation"),
    ],
)
def test_data_loss_is_refused_before_any_write(runs, tmp_path, names, source, target, cause):
    for name in names:
        save_noise(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(SystemExit, match=cause):
        run_translate(runs["color"], tmp_path / source, tmp_path / target)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.slow
def test_corrupt_frames_are_all_named_and_the_others_translated(runs, tmp_path):
    save_noise(tmp_path / "in" / "b.png")
    (tmp_path / "in" / "a.png").write_text("not an image")
    (tmp_path / "in" / "c.jpg").touch()
    with pytest.raises(SystemExit, match=r"(?s)a\.png.*c\.jpg"):
        run_translate(runs["color"], tmp_path / "in", tmp_path / "out")
    assert list(get_modification_times(tmp_path / "out")) == ["b.png"]


@pytest.mark.slow
def test_copied_turbo_run_needs_only_the_backbone_option(runs, tmp_path):
    copied_run = shutil.copytree(runs["turbo"], tmp_path / "a" / "b" / "c")
    with pytest.raises(Sim2RealError, match="--backbone"):
        load(copied_run)
    (backbone,) = (runs["turbo"].parents[2] / "miniature").glob("backbone-*")
    x = torch.rand(1, 3, 20, 30)
    assert torch.equal(load(copied_run, backbone)(x), load(runs["turbo"])(x))


@pytest.mark.slow
def test_turbo_options_are_refused_for_other_models(runs):
    with pytest.raises(Sim2RealError, match="Only Turbo"):
        load(runs["unet"], reverse=True)


def test_frame_above_max_pixel_count_is_refused():
    with pytest.raises(Sim2RealError, match="native resolution, up to"):
        translate_pixels(UNet(1), np.zeros((2160, 3840, 3), np.uint8))


@pytest.mark.slow
def test_unknown_device_error_lists_the_available_devices(runs, tmp_path):
    process = run_cli("translate", runs["color"], tmp_path, tmp_path / "out", "--device=cuda:99")
    assert process.returncode == 1 and "'cuda:99'" in process.stderr
    assert "cpu" in process.stderr.partition("'cuda:99'")[2]


@pytest.mark.slow
def test_inference_imports_no_training_data_or_plotting_code():
    code = "import sys, sim2real_lib.inference.translate; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sim2real_lib.training", "sim2real_lib.data", "IPython", "matplotlib"} & {*modules}
