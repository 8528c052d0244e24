"""Stages 1 to 3, which learn from pairs."""

from torch import nn
from torch.optim import Adam, Optimizer

from sim2real_lib.data.frames import Frames
from sim2real_lib.losses.pix2pix import Pix2Pix
from sim2real_lib.losses.pixel import PixelLoss
from sim2real_lib.models.discriminators import PatchGAN
from sim2real_lib.models.transformer import TransformerUNet
from sim2real_lib.models.unet import UNet
from sim2real_lib.settings import Settings
from sim2real_lib.training.recipe import Recipe


def build_adam(network: nn.Module, learning_rate: float, beta2: float = 0.999) -> Optimizer:
    return Adam(network.parameters(), learning_rate, betas=(0.5, beta2), fused=True)


def build_unet_recipe(settings: Settings, train: Frames) -> Recipe:
    paired = settings.paired
    translator = UNet(paired.unet_width)
    optimizers = {"translator": build_adam(translator, paired.learning_rate)}
    return Recipe("unet", translator, PixelLoss(translator), optimizers, paired, select_by="l1")


def build_pix2pix_recipe(settings: Settings, train: Frames) -> Recipe:
    paired = settings.paired
    translator = UNet(paired.unet_width)
    discriminator = PatchGAN(paired.patchgan_width, paired.synthetic_gain)
    objective = Pix2Pix(translator, discriminator, paired.l1_weight)
    optimizers = {
        "translator": build_adam(translator, paired.learning_rate),
        "discriminator": build_adam(discriminator, paired.critic_learning_rate),
    }
    return Recipe("pix2pix", translator, objective, optimizers, paired, select_by="lpips")


def build_transformer_recipe(settings: Settings, train: Frames) -> Recipe:
    paired = settings.paired
    translator = TransformerUNet(paired.transformer_width)
    optimizers = {"translator": build_adam(translator, paired.learning_rate)}
    objective = PixelLoss(translator)
    return Recipe("transformer", translator, objective, optimizers, paired, select_by="l1")
