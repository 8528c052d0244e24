"""How much does stage 4 gain from its pretrained backbone?"""

from typing import TYPE_CHECKING, cast

import torch

from sim2real_lib.evaluation.results import Scores, Studies
from sim2real_lib.metrics.batches import Translations
from sim2real_lib.models.translator import Translator
from sim2real_lib.training.experiment import Experiment

if TYPE_CHECKING:  # importing the diffusion libraries takes seconds
    from sim2real_lib.models.turbo import Turbo


def run_pretraining_study(
    studies: Studies, experiment: Experiment, pretrained: Translator
) -> dict[str, Translator]:
    """Train stage 4 from a random backbone, and score it and `pretrained` on test. Return both."""
    recipe = experiment.recipe("turbo")
    reset_backbone(cast("Turbo", recipe.translator), experiment.seed)
    run = experiment.fit(recipe, experiment.get_trial_run("turbo-from-random"))
    translators = {"pretrained": pretrained, "random": run.translator(like=recipe.translator)}
    scorer, synthetic = experiment.scorer("test"), experiment.frames["test"].synthetic
    scores: dict[str, Scores] = {}
    for name, translator in translators.items():
        scores |= scorer({name: Translations(translator, synthetic, experiment.device)})
        translator.cpu()  # a GPU may not hold both backbones
    studies.pretraining = scores
    return translators


def reset_backbone(turbo: Turbo, seed: int) -> None:
    """Reinitialize the pretrained layers. The LoRA branches and the skips keep their weights."""
    for network in (turbo.unet, *turbo.vaes):
        torch.manual_seed(seed)  # so that the two VAEs still start out equal
        for name, layer in network.named_modules():
            if hasattr(layer, "reset_parameters") and "lora_" not in name and "skips" not in name:
                layer.reset_parameters()
