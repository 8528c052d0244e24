"""The real architectures with random weights, so that benchmarks and tests need no download."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import timm
import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from sim2real_lib.models.miniature import Miniature

TEXT_WIDTH = 1024


def build_sd_turbo(device: torch.device | str = "cpu") -> Miniature:
    """Build SD-Turbo's VAE and UNet at full size, with random weights on `device`.

    The text encoder has SD-Turbo's width but only two layers, since it runs once per prompt.
    """
    # Importing diffusers takes seconds, and `use_random_weights` does not need it.
    from diffusers import AutoencoderKL, UNet2DConditionModel

    from sim2real_lib.models.miniature import Miniature, build_text_encoder

    model = Miniature((4, 4, 4, 4), (4, 4))
    shape = {"layers_per_block": 2, "norm_num_groups": 32}
    with torch.device(device):
        model.vae = AutoencoderKL.from_config(
            model.vae.config,
            block_out_channels=(128, 256, 512, 512),
            scaling_factor=0.18215,
            **shape,
        )
        model.unet = UNet2DConditionModel.from_config(
            model.unet.config,
            down_block_types=["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
            up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
            block_out_channels=(320, 640, 1280, 1280),
            attention_head_dim=(5, 10, 20, 20),
            cross_attention_dim=TEXT_WIDTH,
            **shape,
        )
    model.tokenizer, model.text_encoder = build_text_encoder(TEXT_WIDTH)
    return model


def create_random_model(name: str, **options: Any) -> nn.Module:
    """Replace `timm.create_model`: the same architecture with seeded random weights."""
    options["pretrained"] = False
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # torch.manual_seed would also reseed CUDA
        model = timm.models.create_model(name, **options)
        if name.startswith("inception"):  # under its own initialization, activations reach 1e11
            for layer in model.modules():
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight)
    return model


def sample_vgg_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replace `read_vgg_weights`: He initialization, which keeps activations near unit scale."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(tensor.shape, generator=generator) * (2 / tensor[0].numel()) ** 0.5 / 1.1
        for name, tensor in state.items()
    }


@contextmanager
def use_random_weights() -> Iterator[None]:
    """Build VGG and every timm network (Inception, CLIP, ResNet) without pretrained weights."""
    with (
        patch("timm.create_model", create_random_model),
        patch("sim2real_lib.models.pretrained.read_vgg_weights", sample_vgg_weights),
    ):
        yield
