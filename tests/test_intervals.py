import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter
from torchmetrics.image.kid import poly_mmd

from sim2real_lib.data.pairing import Frame
from sim2real_lib.data.splits import build_jackknife_masks
from sim2real_lib.metrics import kid
from sim2real_lib.metrics.intervals import Estimate, compute_pairwise_margins
from sim2real_lib.metrics.kid import compute_subset_kid


@pytest.fixture(autouse=True)
def limit_threads():
    """On arrays this small, torch's and NumPy's thread pools only contend."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def sample_sequence(rng, frame_count, correlation):
    """A standard normal AR(1) process, (frame_count, 1)."""
    noise = rng.normal(size=(frame_count + 100, 1))
    return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], noise, axis=0)[100:]


def build_masks(*scene_lists):
    frame_lists = ([Frame(None, scene, "", "") for scene in scenes] for scenes in scene_lists)
    return build_jackknife_masks(*frame_lists)


def estimate_mean(values, scenes):
    (masks,) = build_masks(scenes)
    return Estimate(np.atleast_2d(values) @ masks.T / masks.sum(1))


@given(st.lists(st.integers(2, 40), min_size=1, max_size=30))
def test_blocks_are_contiguous_and_each_frame_is_omitted_once(lengths):
    scenes = [str(scene) for scene, length in enumerate(lengths) for _ in range(length)]
    (masks,) = build_masks(scenes)
    assert masks[0].all() and ((~masks).sum(0) == 1).all() and (~masks[1:]).any(1).all()
    block = masks.argmin(0)
    assert (np.diff(block) >= 0).all()
    if len(lengths) >= 5:
        assert len(set(zip(scenes, block, strict=True))) == len(lengths)  # no scene is split


def test_a_location_is_omitted_in_all_its_weather_variants():
    weathers = [f"town_{weather}" for weather in ("fog", "rain", "night", "snow", "day")]
    (masks,) = build_masks([scene for scene in weathers for _ in range(10)])
    assert masks.argmin(0).tolist() == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5] * 5


def test_under_five_frames_no_difference_gets_a_margin():
    for frame_count in (4, 5):
        estimate = estimate_mean(np.arange(frame_count), "a" * frame_count)
        margins = compute_pairwise_margins({"first": estimate, "second": estimate})
        assert bool(margins) == (frame_count == 5)


@pytest.mark.slow
def test_kids_interval_covers_a_paired_difference():
    # Both methods copy each real feature, with an offset. So their closed forms are as below.
    rng, covered, offsets = np.random.default_rng(0), [], (0.5, 1.0)
    low, high = (3 * m**2 + 3 * m**4 + (m**3 + 3 * m) ** 2 for m in offsets)
    masks = build_masks(["sequence"] * 339, ["sequence"] * 339)
    for _ in range(300):
        real = torch.from_numpy(sample_sequence(rng, 339, 0.5))
        a, b = (Estimate(compute_subset_kid(real + m, real, *masks)[None]) for m in offsets)
        covered.append(abs((b - a).mean - (high - low)) < (b - a).margin)
    assert 0.9 < np.mean(covered) < 0.99


def test_equal_length_scenes_give_students_interval_of_their_means():
    values = np.random.default_rng(0).normal(size=(6, 4))
    estimate = estimate_mean(values.flatten(), [scene for scene in "abcdef" for _ in range(4)])
    low, high = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    assert estimate.margin == pytest.approx((high - low) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frame_count", "correlation", "seed_count", "seed_std"),
    [(65, 0.5, 1, 0), (65, 0.8, 1, 0), (339, 0.9, 1, 0), (65, 0.8, 3, 0.3), (65, 0.8, 3, 2)],
)
def test_the_interval_covers_the_mean_of_a_sequence(frame_count, correlation, seed_count, seed_std):
    rng, covered, naive = np.random.default_rng(0), [], []
    for _ in range(1000):
        values = sample_sequence(rng, frame_count, correlation).T
        values = values + seed_std * rng.normal(size=(seed_count, 1))
        estimate = estimate_mean(values, ["sequence"] * frame_count)
        covered.append(abs(estimate.mean) < estimate.margin)
        naive.append(abs(estimate.mean) < 2 * values.std() / frame_count**0.5)
    assert 0.9 < np.mean(covered) < 0.98
    assert np.mean(naive) < 0.8


@pytest.mark.slow
def test_kids_interval_covers_its_closed_form():
    # Of N(0, 1) and N(m, 1), the first three moments differ by m, m² and m³ + 3m.
    m, rng, covered = 1.0, np.random.default_rng(0), []
    expected = 3 * m**2 + 3 * m**4 + (m**3 + 3 * m) ** 2
    masks = build_masks(["sequence"] * 339, ["sequence"] * 339)
    for _ in range(300):
        generated, real = (
            torch.from_numpy(sample_sequence(rng, 339, 0.5) + shift) for shift in (0, m)
        )
        estimate = Estimate(compute_subset_kid(generated, real, *masks)[None])
        covered.append(abs(estimate.mean - expected) < estimate.margin)
    assert 0.9 < np.mean(covered) < 0.99


@pytest.mark.parametrize("tile_size", [5, 1024])
def test_subset_kid_equals_torchmetrics_on_those_frames(monkeypatch, tile_size):
    monkeypatch.setattr(kid, "TILE_SIZE", tile_size)
    generated, real = torch.rand(2, 12, 7, generator=torch.Generator().manual_seed(0)).double()
    (masks,) = build_masks(["a"] * 12)
    expected = [poly_mmd(real[mask], generated[mask]).item() for mask in masks]
    assert compute_subset_kid(generated, real, masks, masks) == pytest.approx(expected)


def test_shared_variance_cancels_in_a_paired_difference():
    scores = np.random.default_rng(0).normal(size=30)
    first, second = (estimate_mean(scores + offset, ["a"] * 30) for offset in (0, 0.01))
    assert first.margin > 0.1 and (second - first).margin == pytest.approx(0, abs=1e-12)


def test_two_frames_give_kid_no_interval():
    masks = build_masks("aa", "aa")
    assert (
        Estimate(compute_subset_kid(torch.rand(2, 4), torch.rand(2, 4), *masks)[None]).margin
        is None
    )
