import math

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from sim2real_lib.data.loaders import PairedLoader, UnpairedLoader
from sim2real_lib.losses.realtime import RealtimeObjective, compute_chamfer_distance
from sim2real_lib.metrics.cost import count_gflop
from sim2real_lib.models.pretrained import (
    FEATURE_EXTRACTOR_NAMES,
    FEATURE_STAGES,
    load_feature_extractor,
)
from sim2real_lib.models.realtime import Realtime
from sim2real_lib.settings import load_profile
from sim2real_lib.training.step import train_step


def test_it_starts_as_the_colour_curves(make_experiment):
    experiment, x = make_experiment(), torch.rand(2, 3, 33, 47)
    actual, color = (experiment.recipe(method).translator for method in ("realtime", "color"))
    torch.testing.assert_close(actual(x), color(x))


@given(st.integers(0, 100))
def test_no_weights_take_a_pixel_further_than_the_bound(seed):
    torch.manual_seed(seed)
    translator, x = Realtime(4, bound=0.1), torch.rand(1, 3, 20, 30)
    torch.nn.init.normal_(translator.head.weight, std=100)
    assert (translator(x) - x).abs().max().item() == pytest.approx(0.1, abs=1e-5)


@pytest.mark.parametrize("profile", ["long", "paper"])
def test_a_frame_costs_under_17_gflop(profile):
    translator = Realtime(load_profile(profile).realtime.width)
    assert count_gflop(translator, torch.rand(1, 3, 256, 384)) < 17


def test_the_chamfer_distance_ignores_position_and_counts_unmatched_features():
    features = torch.eye(4).view(1, 4, 2, 2)
    assert compute_chamfer_distance(features.roll(1, -1), features) == 0
    # Each generated feature has a match, but three of the four real ones have none.
    assert (
        compute_chamfer_distance(features[..., :1, :1].expand_as(features), features)
        == (0 + 3 / 4) / 2
    )


@pytest.mark.parametrize("name", FEATURE_EXTRACTOR_NAMES)
def test_fusing_batch_normalization_preserves_the_pretrained_features(name):
    fused = load_feature_extractor(name).train()
    expected = timm.create_model(
        name, pretrained=True, features_only=True, out_indices=FEATURE_STAGES
    ).eval()
    x = torch.rand(2, 3, 64, 96)
    torch.testing.assert_close(fused(x), expected(x), atol=1e-3, rtol=1e-3)


def test_flat_frames_give_finite_losses_and_weights(make_experiment):
    recipe, black = make_experiment().recipe("realtime"), torch.zeros(1, 3, 32, 48)
    assert torch.tensor([*train_step(recipe, (black, black)).values()]).isfinite().all()
    assert all(weight.isfinite().all() for weight in recipe.collect_networks().parameters())


@pytest.mark.slow
def test_it_trains_at_the_native_size_with_or_without_pairs(make_experiment):
    experiment = make_experiment("size = [32, 32]\n[realtime]\nuse_pairs = false")
    recipe = experiment.recipe("realtime")
    assert (recipe.frame_size, recipe.loader.func) == ((32, 48), UnpairedLoader)
    assert experiment.fit(recipe).translator().working_size is None
    assert make_experiment().recipe("realtime").loader.func is PairedLoader


def test_each_term_of_the_objective_has_its_closed_form():
    class TwoChannelDiscriminator:
        """Each of the eight feature maps is (red, green), and each logit is the sum of the two."""

        def extract_features(self, images):
            return [images[:, :2]] * 8

        def __call__(self, features):
            return [h.sum(1) for h in features]

    def compute_softplus(value):
        return math.log1p(math.exp(value))

    translator = Realtime(
        4, bound=0.5
    )  # identity curves, and a constant residual of (0.3, -0.1, 0)
    translator.head.bias.data = (torch.tensor([0.3, -0.1, 0]) / 0.5).atanh()
    x, y = (
        torch.tensor(c).view(1, 3, 1, 1).expand(2, 3, 16, 16)
        for c in ([0.9, 0.85, 0], [0.3, 0.4, 0])
    )
    objective = RealtimeObjective(translator, TwoChannelDiscriminator(), 2, 5, 4)
    steps = {name: {k: v.item() for k, v in terms.items()} for name, terms in objective(x, y)}

    # The output is (1.2, 0.75, 0) before clamping, so its features are (1, 0.75) = 1.25 (0.8, 0.6).
    assert list(steps) == ["discriminator", "translator"]
    assert steps["discriminator"] == pytest.approx(
        {"real": compute_softplus(-0.7), "fake": compute_softplus(1.75)}
    )
    assert steps["translator"] == pytest.approx(
        {
            "adversarial": 2 * compute_softplus(-1.75),
            "nearest": 5 * (1 - (0.8 * 0.6 + 0.6 * 0.8)),
            "anchor": 4 * (0.3 + 0.1) / 3,
            "range": 0.2 / 3,
        },
        rel=1e-4,
    )


def test_three_in_ten_batches_are_center_cropped_in_both_domains(make_experiment):
    frames = make_experiment().frames["train"]
    plain, cropping = (UnpairedLoader(frames, 2, center_crop=size) for size in (None, (16, 64)))
    steps = [step for step in range(200) if cropping[step].x.shape != plain[step].x.shape]
    assert 40 < len(steps) < 80
    for step in steps:
        assert all(
            map(torch.equal, cropping[step], (t[:, :, 8:24] for t in plain[step]), strict=True)
        )
