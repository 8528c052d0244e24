import copy
import gc
import math
import os
import shutil
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.published import AuthorsSchedule
from sim2real_lib.cli import main
from sim2real_lib.devices import enable_autocast
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import to_image, to_uint8
from sim2real_lib.losses.cycle import CycleGAN
from sim2real_lib.models.backbone import fetch_backbone
from sim2real_lib.models.discriminators import ClipDiscriminators, apply_diffaugment, resize_by_area
from sim2real_lib.models.img2img_turbo import load_pkl, read_checkpoint
from sim2real_lib.models.pretrained import LPIPS
from sim2real_lib.models.translator import get_trainable_state
from sim2real_lib.models.turbo import REAL, SYNTHETIC, Turbo
from sim2real_lib.models.turbo_ops import replace_forward_methods
from sim2real_lib.training.step import train_step


@pytest.fixture
def reference(samples):
    return samples / "turbo-reference"


@pytest.mark.parametrize("form", ["unmerged", "optimized", "merged", "merged in place"])
def test_both_directions_match_the_authors_code(reference, form):
    turbo = load_pkl(reference / "model.pkl", reference / "backbone").eval()
    if form == "optimized":
        replace_forward_methods(turbo, use_checkpointing=True)
    if form.startswith("merged"):
        turbo = turbo.deployed() if form == "merged" else turbo.optimize_for_inference()
        assert not [name for name in turbo.state_dict() if "lora" in name]
    expected = load_file(reference / "expected.safetensors")
    for to, name in [(REAL, "synthetic_to_real"), (SYNTHETIC, "real_to_synthetic")]:
        assert (turbo(expected["input"], to=to) - expected[name]).abs().max() < 1e-4


@pytest.mark.slow
def test_translate_reads_the_authors_file_in_both_directions_and_with_a_prompt(reference, tmp_path):
    expected = load_file(reference / "expected.safetensors")
    to_image(to_uint8(expected["input"][0])).save(tmp_path / "in.png")

    def measure_error(name, *options):
        files = reference / "model.pkl", tmp_path / "in.png", tmp_path / "out.png"
        main(["translate", *map(str, files), f"--backbone={reference / 'backbone'}", *options])
        actual = torch.tensor(np.array(Image.open(files[2]))).permute(2, 0, 1) / 255
        return (actual - expected[name][0]).abs().mean()

    exact = measure_error("synthetic_to_real")
    assert (
        max(exact, measure_error("real_to_synthetic", "--reverse")) < 1 / 255
    )  # 8 bits in and out
    assert measure_error("synthetic_to_real", "--prompt", "a synthetic driving scene") > 2 * exact


@pytest.mark.slow
def test_the_authors_file_loads_with_a_wrapper_prefix_but_not_with_a_key_missing(
    reference, tmp_path
):
    checkpoint, file = read_checkpoint(reference / "model.pkl"), tmp_path / "model.pkl"
    for part in ("sd_encoder", "sd_vae_enc"):
        checkpoint[part] = {f"module.{name}": value for name, value in checkpoint[part].items()}
    torch.save(checkpoint, file)
    actual = [load_pkl(f, reference / "backbone") for f in (file, reference / "model.pkl")]
    torch.testing.assert_close(*(turbo.state_dict() for turbo in actual))
    checkpoint["sd_decoder"].popitem()
    torch.save(checkpoint, file)
    with pytest.raises(Sim2RealError, match=r"the key unet\.up_blocks\S+ is missing"):
        load_pkl(file, reference / "backbone")


def test_a_file_with_code_or_truncation_or_another_model_is_refused(tmp_path, backbone):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = tmp_path / "model.pkl"
    for content, end, cause in [
        ({"rank_unet": Code()}, None, "could run code"),
        ({"weight": torch.ones(99)}, -50, "truncated"),
        ({"weight": torch.ones(99)}, None, "not a CycleGAN-Turbo checkpoint"),
    ]:
        torch.save(content, file)
        file.write_bytes(file.read_bytes()[:end])
        with pytest.raises(Sim2RealError, match=rf"model\.pkl .*{cause}"):
            load_pkl(file, backbone)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("checkpointing", ["none", "layers", "blocks"])
def test_optimized_layers_have_the_gradients_of_diffusers_and_peft(
    backbone, monkeypatch, checkpointing
):
    if checkpointing != "none":
        monkeypatch.setattr("sim2real_lib.models.turbo.LARGE_PARAMETER_COUNT", 0)
    if checkpointing == "blocks":
        monkeypatch.setattr("sim2real_lib.models.turbo_ops.LARGE_ACTIVATION_BYTES", 0)
    torch.manual_seed(0)
    plain, x = Turbo(backbone, 2, 2), torch.rand(2, 3, 24, 40)
    for weight in plain.parameters():
        if weight.requires_grad:
            weight.data += 0.02 * torch.randn_like(weight)
    fast = copy.deepcopy(plain)
    fast.optimize_for_training()
    for turbo in (plain, fast):
        turbo(turbo(x), to=SYNTHETIC).square().mean().backward()
    for expected, actual in zip(plain.parameters(), fast.parameters(), strict=True):
        if expected.requires_grad:
            assert (actual.grad - expected.grad).norm() <= 1e-2 * expected.grad.norm() + 1e-7


def test_a_deployed_copy_is_freed_without_a_garbage_collection(backbone):
    turbo = Turbo(backbone, 2, 2)
    gc.disable()
    try:
        weights = [weakref.ref(weight) for weight in turbo.deployed().parameters()]
        assert weights and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_checkpointed_lpips_has_the_same_gradient(random_weights, monkeypatch):
    lpips, gradients = LPIPS(), []
    images, target = torch.rand(1, 3, 16, 16, requires_grad=True), torch.rand(1, 3, 16, 16)
    for pixel_count in (10**9, 0):
        monkeypatch.setattr("sim2real_lib.models.pretrained.CHECKPOINTED_PIXEL_COUNT", pixel_count)
        gradients += torch.autograd.grad(lpips([images], target).sum(), images)
    assert gradients[0].any() and torch.equal(*gradients)


def test_the_one_step_formula_stays_in_fp32_under_mixed_precision(backbone, monkeypatch):
    turbo, recorded = Turbo(backbone, 2, 2), {}
    vae = turbo.vaes[REAL]
    turbo.unet.register_forward_hook(lambda _, z, out: recorded.update(z=z[0], noise=out.sample))
    monkeypatch.setattr(vae, "decode", lambda z0, _: recorded.setdefault("z0", z0))
    with enable_autocast(torch.bfloat16, torch.device("cpu")):
        turbo.translate(torch.rand(1, 3, 16, 16))
    a = torch.linspace(0.00085**0.5, 0.012**0.5, 1000).double().square().neg().add(1).prod()
    exact = (recorded["z"].double() - (1 - a).sqrt() * recorded["noise"].double()) / a.sqrt()
    assert recorded["noise"].dtype == torch.bfloat16
    torch.testing.assert_close(recorded["z0"], exact.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pix2pix", "turbo"])
def test_bf16_follows_the_losses_of_fp32(make_experiment, backbone, method):
    def measure_losses(precision):
        schedule = "steps = 2\ncheckpoints = 1\nlearning_rate = 1e-4\ncrop = [32, 32]"
        experiment = make_experiment(
            f"precision = '{precision}'\n[paired]\n{schedule}\n[turbo]\n{schedule}\n"
            f"skip_learning_rate = 1e-4\ncritic_size = [32, 32]\nbackbone = '{backbone}'",
            out=precision,
        )
        return experiment.ensure_run(method).history[0].losses

    exact, mixed = measure_losses("fp32"), measure_losses("bf16")
    assert mixed != exact and mixed == pytest.approx(exact, rel=0.03)


def test_the_authors_schedule_has_the_same_terms_in_eight_passes_and_five_updates():
    def sum_losses(objective):
        passes = []

        def translate_images(images, to):
            passes.append(len(images))
            return images * (0.9 if to == REAL else 0.7)

        def compute_logits(x, y):
            return [x.mean((1, 2, 3)), 2 * y.mean((1, 2, 3))]

        def compute_mse(candidates, target):
            return torch.stack([(c - target).square().mean((1, 2, 3)) for c in candidates])

        torch.manual_seed(0)
        steps = list(
            objective(translate_images, compute_logits, compute_mse)(*torch.rand(2, 1, 3, 8, 8))
        )
        sums = Counter()
        for optimizer_name, terms in steps:
            sums[optimizer_name] += sum(terms.values()).item()
        return sum(passes), len(steps), sums

    actual = sum_losses(CycleGAN)
    assert actual[:2] == (6, 2) and sum_losses(AuthorsSchedule) == (8, 5, pytest.approx(actual[2]))


def test_any_size_is_preserved_clamped_and_deterministic(backbone):
    turbo, x = Turbo(backbone, 2, 2).eval(), torch.rand(2, 3, 17, 41)
    turbo.vaes[REAL].vae.decoder.conv_out.base_layer.weight.mul_(50)
    y = turbo(x)
    assert y.shape == x.shape and (y.min(), y.max()) == (0, 1)
    assert torch.equal(turbo(x), y) and torch.allclose(turbo(x[1:]), y[1:], atol=1e-2)


def test_the_cycle_objective_has_its_closed_form_on_a_known_translator():
    def translate_images(images, to):  # a round trip adds 0.1 - 0.3
        return images + (0.1 if to == REAL else -0.3)

    def predict_chance(x, y):
        return [torch.zeros(2, 1)] * 6

    def compute_mse(candidates, target):
        return torch.stack([(c - target).square().mean((1, 2, 3)) for c in candidates])

    steps = dict(
        CycleGAN(translate_images, predict_chance, compute_mse)(*torch.rand(2, 2, 3, 8, 8))
    )
    actual = {name: term.item() for terms in steps.values() for name, term in terms.items()}
    assert list(steps) == ["discriminators", "translator"]
    assert actual == pytest.approx(
        {
            "real": 0.25 * 6 * math.log(2),
            "fake": 0.25 * 6 * math.log(2),
            "cycle_l1": 2 * 0.2,
            "cycle_lpips": 10 * 2 * 0.2**2,
            "identity_l1": 0.1 + 0.3,
            "identity_lpips": 0.1**2 + 0.3**2,
            "adversarial": 0.5 * 6 * math.log(2),
        },
        rel=1e-4,
    )


@pytest.mark.slow
def test_each_discriminator_has_three_heads_and_sees_only_its_own_domain():
    x, y = (torch.rand(1, 3, 32, 48, requires_grad=True) for _ in range(2))
    logits = ClipDiscriminators()(x, y)
    assert [tuple(z.shape) for z in logits] == [(1, 1, 4, 4), (1, 1, 4, 4), (1, 1)] * 2
    sum(z.sum() for z in logits[3:]).backward()
    assert y.grad.any() and not x.grad.any()


def test_augmentation_zeroes_between_a_sixteenth_and_a_half_of_each_image():
    torch.manual_seed(0)
    zeroed = (apply_diffaugment(torch.ones(50, 3, 32, 32)) == 0).float().mean((1, 2, 3))
    assert 1 / 16 <= zeroed.min() < zeroed.max() <= 1 / 2


@pytest.mark.slow
def test_steps_on_black_frames_stay_finite_and_leave_frozen_weights_alone(
    make_experiment, backbone
):
    recipe = make_experiment(f"[turbo]\nbackbone = '{backbone}'").recipe("turbo")
    networks = recipe.collect_networks()
    before = {name: value.clone() for name, value in networks.state_dict().items()}
    for x in (torch.zeros(1, 3, 32, 48), *torch.rand(2, 1, 3, 32, 48)):
        assert all(map(math.isfinite, train_step(recipe, (x, x)).values()))
    changed = {
        name for name, value in networks.state_dict().items() if not value.equal(before[name])
    }
    assert changed <= set(get_trainable_state(networks))
    for part in (
        "unet.conv_in.base",
        "vaes.0.skips.3.base",
        "attn2.to_k.lora_B",
        "heads.0",
        "heads.5",
    ):
        assert any(part in name for name in changed), part


@given(st.lists(st.integers(1, 40), min_size=4, max_size=4))
def test_area_resizing_equals_torchs(lengths):
    images = torch.rand(2, 3, *lengths[:2], generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(images, lengths[2:], mode="area")
    torch.testing.assert_close(resize_by_area(images, lengths[2:]), expected)


def test_merging_in_place_reuses_the_weights_memory_and_leaves_the_files_unchanged(backbone):
    path = backbone / "unet/diffusion_pytorch_model.safetensors"
    content, turbo = path.read_bytes(), Turbo(backbone, 2, 2)
    torch.nn.init.ones_(turbo.unet.conv_out.lora_B["default"].weight)
    address = turbo.unet.conv_out.base_layer.weight.data_ptr()
    assert turbo.optimize_for_inference().unet.conv_out.weight.data_ptr() == address
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("defect", "cause"),
    [
        ("no directory", "does not exist"),
        ("no vae", "incomplete or corrupt: it has no vae/"),
        ("no weights", "incomplete or corrupt: its unet/ has no weights"),
        ("truncated", "incomplete or corrupt"),
        ("missing key", "incomplete or corrupt: its unet lacks the weight conv_in.bias"),
    ],
)
def test_a_wrong_backbone_directory_is_named_and_the_miniature_is_no_fallback(
    make_experiment, backbone, tmp_path, defect, cause
):
    directory = shutil.copytree(backbone, tmp_path / "backbone")
    path = directory / "unet/diffusion_pytorch_model.safetensors"
    match defect:
        case "no directory":
            shutil.rmtree(directory)
        case "no vae":
            shutil.rmtree(directory / "vae")
        case "no weights":
            path.unlink()
        case "truncated":
            path.write_bytes(path.read_bytes()[:-100])
        case "missing key":
            state = load_file(backbone / "unet" / path.name)
            save_file({k: v for k, v in state.items() if k != "conv_in.bias"}, path)
    experiment = make_experiment(f"[turbo]\nbackbone = '{directory}'")
    with pytest.raises(Sim2RealError, match=f"backbone directory .* {cause}") as error:
        experiment.recipe("turbo")
    assert "network connection" not in str(error.value)
    assert not (experiment.output_directory / "miniature").exists()


def test_fetching_a_hub_backbone_requests_every_file_that_loading_reads(backbone, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    required = sorted(path.relative_to(backbone).as_posix() for path in backbone.glob("*/*"))
    unused = ["sd_turbo.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors"]
    requested = []

    def download_snapshot(name, allow_patterns):
        requested.extend(filter_repo_objects(required + unused, allow_patterns=allow_patterns))

    monkeypatch.setattr("sim2real_lib.models.backbone.snapshot_download", download_snapshot)
    fetch_backbone("stabilityai/sd-turbo")
    assert requested == required
