from dataclasses import dataclass, replace

import pytest
import torch
from conftest import train_method
from torch import nn

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.losses import pixel
from sim2real_lib.models.translator import Translator, translate_frames
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.step import train_step


def test_the_saved_weights_are_the_checkpoint_that_scored_best(make_experiment):
    experiment = make_experiment("[paired]\nsteps = 4\ncheckpoints = 4\nlearning_rate = 1e-4")
    recipe = experiment.recipe("unet")
    recipe.optimizers["translator"].param_groups[0]["maximize"] = True  # so the last is the worst
    run = experiment.fit(recipe)
    scores = [entry.val["l1"] for entry in run.history]
    generated = translate_frames(
        run.translator(), experiment.frames["val"].synthetic, experiment.device
    )
    assert experiment.scorer("val")({"": generated}, ["l1"])[""]["l1"] == min(scores) < scores[-1]


def test_a_replaced_layer_without_an_optimizer_is_refused(make_experiment):
    experiment = make_experiment()
    recipe = experiment.recipe("unet")
    recipe.translator.head = nn.Conv2d(16, 3, 1)
    with pytest.raises(Sim2RealError, match=r"No optimizer holds translator\.head"):
        experiment.fit(recipe)


@dataclass
class OversizedLoss(pixel.PixelLoss):
    def __call__(self, x, y):
        yield "translator", {"l1": torch.empty(2**46).sum()}


def test_running_out_of_memory_names_the_sizes_and_the_options(make_experiment):
    experiment = make_experiment()
    recipe = experiment.recipe("unet")
    recipe.objective = OversizedLoss(recipe.translator)
    with pytest.raises(Sim2RealError, match=r"memory on batches of 4 .*32x48.*Lower `batch`"):
        experiment.fit(recipe)


def test_an_output_that_inverts_brightness_gets_a_warning(make_experiment, capfd):
    experiment = make_experiment()
    recipe = experiment.recipe("color")
    recipe.translator.curves.copy_(torch.linspace(1, 0, 256))
    assert experiment.fit(recipe).history[0].val["structure"] == pytest.approx(-1)
    assert "inverts brightness" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pix2pix", "transformer"])
def test_fewer_frames_than_a_batch_still_give_a_step_an_epoch(make_experiment, method):
    assert (
        train_method(make_experiment("[paired]\nepochs = 2\nbatch = 64"), method).record.steps == 2
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "term"),
    [
        ("unet", "translator.l1"),
        ("pix2pix", "translator.l1"),
        ("transformer", "translator.l1"),
        ("turbo", "translator.identity_l1"),
        ("realtime", "translator.nearest"),
    ],
)
def test_the_loss_falls_on_a_learnable_pair(make_experiment, backbone, method, term):
    # A generator's adversarial loss need not fall, and `anchor` opposes any change.
    toml = f"[realtime]\nadversarial = 0\nanchor = 0\n[turbo]\nbackbone = '{backbone}'"
    recipe = make_experiment(f"{toml}\ncritic_size = [32, 32]").recipe(method)
    x = torch.linspace(0.2, 1, 32).view(1, 1, 32, 1).expand(1, 3, 32, 32)
    y = x * torch.tensor([0.9, 0.4, 0.2]).view(3, 1, 1)  # an orange tint
    recipe.collect_networks().train()
    losses = [train_step(recipe, (x, y))[term].item() for _ in range(20)]
    assert min(losses[-5:]) < 0.7 * losses[0]


class Offset(Translator):
    """Adds one parameter to the image, so that a loss of `offset` has the gradient 1."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(()))

    def translate(self, x):
        return x + self.offset


@dataclass
class LinearLoss:
    translator: Offset
    slope: float = 1.0

    def __call__(self, x, y):
        yield "translator", {"offset": self.slope * self.translator.offset}


def build_linear_recipe(experiment, slope=1.0):
    translator = Offset()
    optimizers = {"translator": torch.optim.SGD(translator.parameters(), 0.01)}
    schedule = experiment.settings.paired
    return Recipe("linear", translator, LinearLoss(translator, slope), optimizers, schedule)


@pytest.mark.parametrize(
    ("decay", "factors"), [("true", [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]), ("false", [1] * 8)]
)
def test_the_learning_rate_decays_linearly_over_the_second_half(make_experiment, decay, factors):
    experiment = make_experiment(f"[paired]\nsteps = 8\ncheckpoints = 8\ndecay = {decay}")
    recipe = build_linear_recipe(experiment)
    run = experiment.fit(recipe)
    offsets = [entry.losses["translator.offset"] for entry in run.history]  # before each update
    offsets.append(run.translator(like=recipe.translator).offset.item())
    assert (-torch.tensor(offsets).diff() / 0.01).tolist() == pytest.approx(factors, rel=1e-4)


@pytest.mark.parametrize(("max_norm", "expected_norm"), [(None, 30), (100, 30), (2, 2)])
def test_a_gradient_is_clipped_to_max_grad_norm(make_experiment, max_norm, expected_norm):
    recipe = replace(build_linear_recipe(make_experiment(), slope=30), max_grad_norm=max_norm)
    train_step(recipe, (torch.zeros(1), torch.zeros(1)))
    assert recipe.translator.offset.item() == pytest.approx(-0.01 * expected_norm)


def test_an_objective_that_trains_a_network_outside_the_recipe_is_refused(make_experiment):
    experiment = make_experiment()
    recipe = build_linear_recipe(experiment)
    translator = recipe.translator  # `fit` trains a copy, which this closure does not see

    def compute_losses(x, y):
        yield "translator", {"offset": translator.offset}

    with pytest.raises(Sim2RealError, match="depends on none of its parameters"):
        experiment.fit(replace(recipe, objective=compute_losses))


@pytest.mark.parametrize("method", ["color", "unet", "transformer"])
def test_building_a_recipe_trains_nothing(make_experiment, method):
    experiment = make_experiment()
    experiment.recipe(method)
    assert [path.name for path in experiment.output_directory.iterdir()] == ["cache"]
