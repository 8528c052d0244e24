"""SD-Turbo's real architecture, with random weights."""

import gc
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from benchmarks import memory
from benchmarks.stubs import build_sd_turbo
from sim2real_lib.devices import release_cached_memory
from sim2real_lib.inference import load, translate_image
from sim2real_lib.training.run import Run

pytestmark = pytest.mark.slow


def release_memory():
    gc.collect()
    release_cached_memory()


def count_millions(tensors):
    return round(sum(tensor.numel() for tensor in tensors) / 1e6, 1)


@pytest.fixture(scope="module")
def full_backbone(tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("sd-turbo"), build_sd_turbo()
    sizes = [sum(p.numel() for p in part.parameters()) for part in (model.unet, model.vae)]
    assert sizes == [865_910_724, 83_653_863]
    model.save_pretrained(directory)
    del model
    yield directory
    shutil.rmtree(directory)


@pytest.mark.parametrize(("dtype", "limit_gb"), [(torch.bfloat16, 11), (torch.float32, 13.5)])
def test_a_paper_step_fits_12_gb_in_bf16_and_14_gb_in_fp32(
    make_experiment, full_backbone, dtype, limit_gb
):
    paper = make_experiment(f"[turbo]\nbackbone = '{full_backbone}'", extends="paper")
    counted = memory.count_step_memory(paper.recipe("turbo"), paper.settings.size, dtype)
    # At the least, each of six passes keeps ten tensors of 128 channels at the frame's size.
    assert counted["saved_tensors"] > 6 * 10 * 128 * 256 * 384 * 2 / 1e9
    assert counted["total"] < limit_gb  # the rest is for temporary tensors


def test_it_trains_saves_resumes_and_translates(make_experiment, full_backbone, monkeypatch):
    paper = make_experiment(
        "size = [32, 48]\ninception = 'torchvision'\n"
        f"[turbo]\nbackbone = '{full_backbone}'\nsteps = 2",
        extends="paper",
    )
    release_memory()
    recipe = paper.recipe("turbo")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "save_history", lambda *_: 1 / 0)
        paper.fit(recipe)
    release_memory()  # the exception's traceback holds the interrupted run's networks
    run = paper.fit(recipe)
    assert [entry.step for entry in run.history] == [1, 2]

    saved, initial = load_file(run.weights_path), recipe.translator.state_dict()
    del saved["probe"]
    assert count_millions(saved.values()) == 132.6  # the authors' count, without frozen weights
    for name in ("unet.conv_in.base_layer.weight", "vaes.1.skips.0.base_layer.weight"):
        assert not torch.equal(saved[name], initial[name])
    del recipe, saved, initial
    release_memory()
    assert translate_image(load(run.directory), Image.new("RGB", (70, 41))).size == (70, 41)
    shutil.rmtree(paper.output_directory)
