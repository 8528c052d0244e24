"""Stage 4, and the pretraining of its miniature backbone."""

from pathlib import Path

from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from sim2real_lib.data.frames import Frames
from sim2real_lib.data.loaders import UnpairedLoader
from sim2real_lib.losses.cycle import CycleGAN
from sim2real_lib.losses.pretraining import Pretraining
from sim2real_lib.models.discriminators import ClipDiscriminators
from sim2real_lib.models.miniature import Miniature
from sim2real_lib.models.pretrained import LPIPS
from sim2real_lib.models.turbo import Turbo
from sim2real_lib.settings import MINIATURE, Settings
from sim2real_lib.training.recipe import Recipe

LOSS_WEIGHTS = {"cycle_l1", "cycle_lpips", "identity_l1", "identity_lpips", "adversarial"}


def build_turbo_recipe(settings: Settings, train: Frames) -> Recipe:
    turbo = settings.turbo
    backbone = Path(turbo.backbone) if Path(turbo.backbone).is_dir() else turbo.backbone
    translator = Turbo(backbone, turbo.unet_rank, turbo.vae_rank)
    discriminators = ClipDiscriminators(turbo.critic_size)
    weights = turbo.model_dump(include=LOSS_WEIGHTS)
    skip_group = {"params": translator.get_skip_weights(), "lr": turbo.skip_learning_rate}
    optimizers = {
        "translator": build_adamw(translator, turbo.learning_rate, skip_group),
        "discriminators": build_adamw(discriminators, turbo.critic_learning_rate),
    }
    return Recipe(
        "turbo",
        translator,
        CycleGAN(translator, discriminators, LPIPS(), **weights),
        optimizers,
        turbo,
        select_by="kid",
        loader=UnpairedLoader,
        max_grad_norm=10,
    )


def build_adamw(network: nn.Module, learning_rate: float, *groups: dict) -> Optimizer:
    """Optimize all trainable weights. Those in the parameter `groups` have their own options."""
    grouped = {weight for group in groups for weight in group["params"]}
    others = [w for w in network.parameters() if w.requires_grad and w not in grouped]
    return AdamW([{"params": others}, *groups], learning_rate, weight_decay=0.01, fused=True)


def build_miniature_recipe(settings: Settings, train: Frames) -> Recipe:
    miniature = settings.miniature
    model = Miniature(miniature.vae_widths, miniature.unet_widths)
    optimizers: dict[str, Optimizer] = {
        "vae": Adam(model.vae.parameters(), miniature.learning_rate, fused=True),
        "unet": Adam(model.unet.parameters(), miniature.learning_rate, fused=True),
    }
    objective = Pretraining(model)
    return Recipe(
        MINIATURE, model, objective, optimizers, miniature, loader=UnpairedLoader, max_grad_norm=1
    )
