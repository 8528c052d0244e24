import json
import math
import os
import weakref
from pathlib import Path

import lpips
import numpy as np
import pytest
import timm
import torch
from conftest import run_cli, save_noise
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics.image.kid import poly_mmd

from sim2real_lib.cli import main
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.evaluation.directories import score_directories
from sim2real_lib.images import read_resized_images
from sim2real_lib.metrics.batches import Translations
from sim2real_lib.metrics.kid import compute_kid, get_subset_size
from sim2real_lib.metrics.scores import METRICS, Scorer, compute_luminance_correlation
from sim2real_lib.models.legacy_weights import read_legacy_state_dict
from sim2real_lib.models.pretrained import LPIPS, VGG_REPOSITORY
from sim2real_lib.models.translator import Identity, Translator, translate_frames

CPU = torch.device("cpu")


class Gamma(Translator):
    def translate(self, x):
        return x**2


class LPIPSStub(torch.nn.Module):
    def forward(self, candidates, target):
        return torch.stack([(c - target).abs().amax((1, 2, 3)) for c in candidates])


class InceptionStub(torch.nn.Module):
    frame_count = 0

    def forward(self, pixels):
        self.frame_count += len(pixels)
        return pixels[:, :, 0, :4].flatten(1) / 255


@pytest.fixture
def stub_networks(monkeypatch):
    monkeypatch.setattr("sim2real_lib.metrics.scores.LPIPS", LPIPSStub)
    monkeypatch.setattr("sim2real_lib.metrics.scores.Inception", lambda weights: InceptionStub())


def sample_frames(frame_count, seed=0, size=(16, 24)):
    rng = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (frame_count, *size, 3), dtype=torch.uint8, generator=rng)
    return pixels.permute(0, 3, 1, 2)


@given(st.integers(1, 255))
def test_l1_and_psnr_average_the_error_over_frames(value):
    real = torch.full((2, 3, 16, 16), value, dtype=torch.uint8)
    generated = torch.stack([real[0], real[1] * 0])  # below the real value, where uint8 would wrap
    error = value / 255
    expected = {"l1": error / 2, "psnr": -10 * math.log10(error**2 / 2)}
    scores = Scorer(real, "torchvision", CPU)({"generated": generated}, [])
    assert scores["generated"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_equals_the_authors_package():
    reference = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False).eval()
    heads = read_legacy_state_dict(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth")
    assert len(heads) == 5 and not reference.load_state_dict(heads, strict=False).unexpected_keys
    vgg = timm.create_model(VGG_REPOSITORY.removeprefix("timm/"), pretrained=True).features
    for parameter, pretrained in zip(reference.net.parameters(), vgg.parameters(), strict=True):
        parameter.copy_(pretrained.detach())
    a, b = torch.rand(2, 2, 3, 40, 56, generator=torch.Generator().manual_seed(0))
    distances = LPIPS().train()([a, b], b)  # `fit` puts it in training mode
    assert torch.allclose(distances[0], reference(a, b, normalize=True).flatten(), atol=1e-5)
    assert not distances[1].any()


def test_kid_of_two_gaussians_is_the_closed_form():
    # With d = 1, KID = 3 (ΔE[x])² + 3 (ΔE[x²])² + (ΔE[x³])².
    # Here the moments differ by m, m², m³ + 3mv.
    m, v, rng = 1.0, 0.01, np.random.default_rng(0)
    a, b = (torch.from_numpy(rng.normal(mean, v**0.5, (5000, 1))) for mean in (0, m))
    expected = 3 * m**2 + 3 * m**4 + (m**3 + 3 * m * v) ** 2
    assert compute_kid(a, b)[0] == pytest.approx(expected, rel=0.03)
    assert abs(compute_kid(a[:2500], a[2500:])[0]) < 1e-3


def test_batched_kid_equals_torchmetrics_on_the_same_seeded_subsets():
    rng = torch.Generator().manual_seed(1)
    generated, real = torch.rand(21, 9, generator=rng), 1.2 * torch.rand(16, 9, generator=rng)
    rng.manual_seed(0)
    estimates = [
        poly_mmd(
            *(f[torch.randperm(len(f), generator=rng)[:12]].double() for f in (real, generated))
        )
        for _ in range(100)
    ]
    expected = np.mean(estimates), np.std(estimates)
    assert compute_kid(generated, real) == pytest.approx(expected, rel=1e-10)


def test_kid_subsets_shrink_and_two_frames_have_no_std():
    assert [get_subset_size(frame_count) for frame_count in (2, 40, 65, 339)] == [2, 30, 48, 100]
    assert compute_kid(torch.rand(2, 4), torch.rand(2, 4))[1] is None


def test_luminance_correlation_is_negative_for_an_inverted_and_zero_for_a_constant_frame():
    x = sample_frames(6)
    correlations = [compute_luminance_correlation(x, y).mean().item() for y in (x, 255 - x, 0 * x)]
    assert [round(correlation, 4) for correlation in correlations] == [1, -1, 0]
    y = x // 2 + sample_frames(6, seed=1) // 2
    luminances = zip(*(frames.double().mean(1).flatten(1) for frames in (x, y)), strict=True)
    expected = [np.corrcoef(a, b)[0, 1] for a, b in luminances]
    assert compute_luminance_correlation(x, y).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("paired", "real_count"), [(True, 10), (False, 7)])
def test_scoring_a_translator_equals_scoring_its_translations(stub_networks, paired, real_count):
    synthetic, real = sample_frames(10), sample_frames(real_count, seed=1)
    generated = translate_frames(Gamma(), synthetic, CPU)
    expected = Scorer(real, "torchvision", CPU, paired)({"gamma": generated})["gamma"]
    assert set(expected) == ({*METRICS, "kid_std"} if paired else {"kid", "kid_std"})
    expected["structure"] = compute_luminance_correlation(synthetic, generated).mean().item()
    assert Scorer(real, "torchvision", CPU, paired).score_translator(Gamma(), synthetic) == expected


@pytest.mark.parametrize("paired", [True, False])
def test_scores_do_not_depend_on_the_batch_size_or_the_other_sets(stub_networks, paired):
    real = sample_frames(10)
    generated = {"a": sample_frames(10, seed=1), "b": sample_frames(10 if paired else 5, seed=2)}
    scores = Scorer(real, "torchvision", CPU, paired)(generated)
    for name, frames in generated.items():
        scorer = Scorer(real, "torchvision", CPU, paired)
        scorer.batch_size = 3
        assert scorer({name: frames})[name] == scores[name]


def test_a_cpu_forward_pass_is_bounded_by_pixel_count(stub_networks):
    synthetic, real = (sample_frames(5, seed, size=(192, 256)) for seed in range(2))
    scorer, translator, batch_sizes = Scorer(real, "torchvision", CPU), Gamma(), set()
    for network in (translator, scorer.lpips):
        network.register_forward_pre_hook(lambda _, inputs: batch_sizes.add(len(inputs[-1])))
    scores = scorer.score_translator(translator, synthetic, ["lpips"])
    assert batch_sizes == {2, 1}
    generated = translate_frames(Gamma(), synthetic, CPU)
    expected = LPIPSStub()([generated / 255], real / 255).mean().item()
    assert scores["lpips"] == pytest.approx(expected)


def test_real_features_are_computed_once_for_all_sets_and_calls(stub_networks):
    scorer = Scorer(sample_frames(10), "torchvision", CPU)
    for _ in range(2):
        scorer({"a": sample_frames(10, seed=1), "b": sample_frames(10, seed=2)})
    assert scorer.inception.frame_count == 10 + 2 * 2 * 10


def test_scoring_releases_each_batch_and_its_pages(stub_networks):
    class TrackedTranslations(Translations):
        def split(self, batch_size):
            for batch in super().split(batch_size):
                references.append(weakref.ref(batch))
                yield batch

    def count_live_batches():
        live_counts.append(sum(reference() is not None for reference in references))

    references, live_counts = [], []
    scorer = Scorer(sample_frames(40), "torchvision", CPU, release_pages=count_live_batches)
    scorer({"gamma": TrackedTranslations(Gamma(), sample_frames(40, seed=1), CPU)})
    assert len(live_counts) == 10 and max(live_counts) <= 2


@pytest.mark.slow
def test_measuring_frames_never_reads_a_value_on_the_host(random_weights):
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operator_names.add(operator.__name__.partition(".")[0])
            return operator(*args, **kwargs or {})

    operator_names, synthetic = set(), sample_frames(2)
    scorer = Scorer(sample_frames(2, seed=1), "torchvision", CPU)
    _ = scorer.lpips, scorer.inception
    with OperatorRecorder():
        scorer.measure_frames({"gamma": Translations(Gamma(), synthetic, CPU)}, METRICS, synthetic)
    assert "convolution" in operator_names
    assert not operator_names & {"_local_scalar_dense", "item", "nonzero", "equal", "is_nonzero"}


@pytest.mark.gpu
def test_cuda_scores_equal_cpu_scores(random_weights):
    synthetic, real = (sample_frames(11, seed, size=(48, 64)) for seed in range(2))
    masks = np.arange(11) % 3 != np.arange(-1, 3)[:, None]
    outputs = []
    for device in (CPU, torch.device("cuda")):
        scorer = Scorer(real, "torchvision", device)
        scorer.batch_size = min(scorer.batch_size, 8)  # so that the last batch is shorter
        (per_image,) = scorer.measure_frames({"blend": synthetic // 2 + real // 4}).values()
        scores = scorer.score_translator(Identity(), synthetic)
        outputs.append((per_image, scores, scorer.score_subsets(per_image, masks, masks)))
    (cpu_per_image, cpu_scores, cpu_subsets), (per_image, scores, subsets) = outputs
    for name, expected in cpu_per_image.items():
        assert per_image[name].is_cuda
        error = (per_image[name].cpu() - expected).norm() / expected.norm()
        assert error < (1e-12 if name in ("l1", "mse") else 5e-3), name  # fp16 has 10 bits
    assert scores == pytest.approx(cpu_scores, rel=1e-2, abs=1e-5)
    for metric, expected in cpu_subsets.items():
        assert subsets[metric] == pytest.approx(expected, rel=1e-2, abs=1e-5)


@pytest.mark.gpu
def test_measuring_frames_on_cuda_never_synchronizes(random_weights):
    device, synthetic = torch.device("cuda"), sample_frames(300)
    scorer = Scorer(sample_frames(300, seed=1), "torchvision", device)
    _ = scorer.lpips, scorer.inception
    torch.cuda.set_sync_debug_mode("error")
    try:
        generated = {"gamma": Translations(Gamma(), synthetic, device)}
        scorer.measure_frames(generated, METRICS, synthetic)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_scoring_directories_equals_scoring_their_decoded_frames(stub_networks, data):
    directories, size = (data / "synthetic", data / "real"), (16, 24)
    generated, real = (
        torch.from_numpy(read_resized_images(sorted(directory.iterdir()), size)).permute(0, 3, 1, 2)
        for directory in directories
    )
    expected = Scorer(real, "torchvision", CPU)({"generated": generated})["generated"]
    assert score_directories(*directories, size, "torchvision", CPU) == expected | {
        "pairs": 11,
        "frames": [11, 11],
        "kid_subset": 8,
        "inception": "torchvision",
        "size": [16, 24],
        "unmatched": [],
    }
    save_noise(data / "real" / "d_0.png")
    scores = score_directories(*directories, size, "torchvision", CPU, paired=False)
    assert (scores["pairs"], scores["frames"], "l1" in scores) == (0, [11, 12], False)


def test_scoring_directories_lists_every_corrupt_image(stub_networks, data):
    corrupt_paths = data / "synthetic" / "a_1.png", data / "real" / "c_2.png"
    for path in corrupt_paths:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(Sim2RealError) as error:
        score_directories(data / "synthetic", data / "real", (16, 24), "torchvision", CPU)
    assert all(str(path) in str(error.value) for path in corrupt_paths)


@pytest.mark.slow
def test_a_perfect_match_gives_valid_json(data, capsys):
    main(["evaluate", str(data / "real"), str(data / "real"), "--size", "32x48", "--json"])
    scores = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (scores["pairs"], scores["l1"], scores["psnr"], scores["lpips"]) == (11, 0, 100, 0)


@pytest.mark.slow
def test_unavailable_weights_stop_the_command(data, tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    process = run_cli("evaluate", data / "synthetic", data / "real", env=environment)
    assert process.returncode == 1 and not process.stdout
    assert f"{VGG_REPOSITORY}, needed for LPIPS" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_evaluate_reproduces_an_independent_scripts_scores_on_kitti(samples, tmp_path, capsys):
    directory = samples / "data" / "kitti-pairs"
    for path in (directory / "synthetic").glob("0001b_*"):
        (tmp_path / path.name).symlink_to(path.resolve())
    main(["evaluate", str(tmp_path), str(directory / "real"), "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["pairs"] == 40
    assert scores["l1"] == pytest.approx(0.2404, abs=0.001)
    assert scores["psnr"] == pytest.approx(9.945, abs=0.03)
    assert scores["lpips"] == pytest.approx(0.6335, abs=0.005)
    assert scores["kid"] == pytest.approx(0.1012, rel=0.05)
