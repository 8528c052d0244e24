"""The studies' metrics, on cases with a known answer."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.classification import multiclass_jaccard_index
from torchvision.transforms.v2.functional import gaussian_blur

from sim2real_lib.data.labels import CITYSCAPES_IDS, CLASSES, IGNORED
from sim2real_lib.data.pairing import Frame, find_consecutive_indices
from sim2real_lib.data.streets.dataset import render_sequence
from sim2real_lib.metrics.cost import count_gflop, measure_inference_cost
from sim2real_lib.metrics.flicker import compute_warping_error
from sim2real_lib.metrics.scores import compute_total_variation
from sim2real_lib.metrics.segmentation import (
    compute_confusion_matrices,
    compute_miou,
    predict_labels,
)
from sim2real_lib.models.transformer import Attention
from sim2real_lib.models.translator import Identity
from sim2real_lib.models.unet import UNet
from sim2real_lib.training.segmenter import train_segmenter

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def streets():
    frames = [frame for seed in range(6) for frame in render_sequence(seed, 2, (64, 96), 0)]
    pixels, ids = (
        torch.from_numpy(np.stack([frame[key] for frame in frames]))
        for key in ("synthetic", "labels")
    )
    labels = torch.full_like(ids, IGNORED)
    for index, name in enumerate(CLASSES):
        labels[ids == CITYSCAPES_IDS[name]] = index
    return pixels.permute(0, 3, 1, 2), labels


@given(st.integers(0, 1000))
def test_miou_is_torchmetrics_jaccard_index(seed):
    rng = torch.Generator().manual_seed(seed)
    predictions, labels = torch.randint(6, (2, 3, 9, 9), generator=rng)
    labels[:, 0] = IGNORED
    expected = multiclass_jaccard_index(predictions, labels, 6, ignore_index=IGNORED)
    miou = compute_miou(compute_confusion_matrices(predictions, labels).sum(0))
    assert miou.item() == pytest.approx(100 * expected.item())


@pytest.mark.slow
def test_a_shift_lowers_label_consistency_and_a_tint_hardly_does(streets):
    frames, labels = streets
    segmenter = train_segmenter(frames, labels, 100, 0, CPU, augment_style=True)
    original, tinted, shifted = (
        compute_miou(compute_confusion_matrices(predict_labels(segmenter, variant), labels).sum(0))
        for variant in (frames, (0.8 * frames + 20).byte(), frames.roll(8, -1))
    )
    assert original > 50 and abs(original - tinted) < 4 and shifted < original - 10


@pytest.mark.slow
def test_a_seed_determines_a_segmenter_and_unlabelled_frames_keep_it_finite(streets):
    frames, labels = streets[0][:2], torch.full_like(streets[1][:2], IGNORED)
    first, second = (train_segmenter(frames, labels, 2, 5, CPU) for _ in range(2))
    # NaN equals nothing, so equal weights are also finite.
    assert all(map(torch.equal, first.parameters(), second.parameters(), strict=True))


def test_the_warping_error_excludes_motion_and_measures_noise():
    torch.manual_seed(0)
    texture = gaussian_blur(torch.randint(60, 190, (3, 64, 128)).byte(), 5)
    pan = torch.stack([texture[..., 3 * t :][..., :96] for t in range(5)])
    noisy = (pan + 10 * torch.randn(pan.shape)).round().byte()
    alternating = pan + torch.tensor([0, 20, 0, 20, 0]).byte().view(5, 1, 1, 1)
    pan_error, brighter_error, noisy_error, alternating_error = compute_warping_error(
        pan, [pan, pan + 30, noisy, alternating], range(4)
    )
    assert pan_error < 0.05 * (pan[1:].float() - pan[:-1]).abs().mean()
    assert brighter_error == pytest.approx(pan_error, abs=1e-3)
    assert alternating_error == pytest.approx(20, abs=0.1)
    assert noisy_error == pytest.approx(10 * 2 / np.pi**0.5, rel=0.05)  # E|a - b| of two normals


def test_only_the_next_number_of_one_scene_is_consecutive():
    names = [("a", "1"), ("a", "2"), ("a", "4"), ("b", "5"), ("b", "6"), ("b", "x")]
    assert find_consecutive_indices([Frame(None, "", *name) for name in names]) == [0, 3]


def test_total_variation_is_the_mean_difference_and_blur_lowers_it(streets):
    stripes, frames = torch.tensor([0, 255]).byte().repeat(2, 3, 4, 5), streets[0]
    assert compute_total_variation(stripes) == pytest.approx(9 / 10)
    assert compute_total_variation(gaussian_blur(frames, 5)) < 0.8 * compute_total_variation(frames)


def test_gflop_is_the_experiments_figure_and_counts_attention():
    assert count_gflop(UNet(), torch.rand(1, 3, 256, 384)) == pytest.approx(9.1, abs=0.05)
    token_count, width = 100, 16
    block_flop = 2 * token_count * (12 * width**2 + 2 * token_count * width)
    gflop = count_gflop(Attention(width).eval().requires_grad_(False), torch.rand(1, width, 10, 10))
    assert gflop * 1e9 == pytest.approx(2 * block_flop + 2 * 9 * token_count * width)


def test_the_frame_rate_is_measured_with_the_thread_count_of_the_process():
    class ThreadRecorder(Identity):
        def translate(self, x):
            observed_counts.add(torch.get_num_threads())
            return x

    observed_counts, thread_count = set(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        cost = measure_inference_cost(ThreadRecorder(), torch.zeros(1, 3, 8, 8).byte(), CPU)
    finally:
        torch.set_num_threads(thread_count)
    assert observed_counts == {2}
    assert (cost["parameters"], cost["gflop"]) == (0, 0) and cost["fps"] > 0
