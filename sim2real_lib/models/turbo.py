"""Stage 4: one step of a text-to-image diffusion model, as a translator (Parmar et al., 2024)."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Self, cast

import torch
from diffusers import AutoencoderKL
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import CLIPTextModel, CLIPTokenizer

from sim2real_lib.models.backbone import load_backbone
from sim2real_lib.models.translator import Translator, get_trainable_state
from sim2real_lib.models.turbo_ops import merge_adapters, replace_forward_methods, run_checkpointed

PROMPTS = ("a synthetic driving scene", "a real photograph of a driving scene")
SYNTHETIC, REAL = 0, 1
LAST_TIMESTEP = 999
LARGE_PARAMETER_COUNT = 10**8  # from which activation checkpointing is worth its recomputation

CONVOLUTIONS = ["conv", "conv1", "conv2", "conv_in", "conv_out", "conv_shortcut"]
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
UNET_TARGETS = [*CONVOLUTIONS, *ATTENTION, "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"]
VAE_TARGETS = [*CONVOLUTIONS, *ATTENTION, "skips.0", "skips.1", "skips.2", "skips.3"]
VAE_ALPHA = 8  # independent of the rank, as in the authors' code


class SkipVAE(nn.Module):
    """A VAE with skip connections from its encoder to its decoder, at four scales."""

    def __init__(self, vae: AutoencoderKL) -> None:
        super().__init__()
        self.vae = vae
        c0, c1, c2, c3 = vae.config.block_out_channels
        shapes = [(c2, c3), (c1, c3), (c0, c2), (c0, c1)]
        self.skips = nn.ModuleList(nn.Conv2d(a, b, 1, bias=False) for a, b in shapes)
        for weight in self.skips.parameters():
            nn.init.constant_(weight, 1e-5)  # near zero, so training starts from the backbone

    def encode(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the scaled latent z, and the input of each down block."""
        encoder, features = self.vae.encoder, []
        h = encoder.conv_in(2 * x - 1)
        for block in encoder.down_blocks:
            features.append(h)
            h = block(h)
        h = encoder.conv_out(encoder.conv_act(encoder.conv_norm_out(encoder.mid_block(h))))
        # The authors sample from the posterior. Its mean makes the output deterministic.
        mean, _ = self.vae.quant_conv(h).chunk(2, dim=1)
        return mean * self.vae.config.scaling_factor, features

    def decode(self, z: Tensor, features: list[Tensor]) -> Tensor:
        decoder = self.vae.decoder
        h = self.vae.post_quant_conv(z / self.vae.config.scaling_factor)
        h = decoder.mid_block(decoder.conv_in(h))
        for block, skip, feature in zip(decoder.up_blocks, self.skips, features[::-1], strict=True):
            h = block(h + skip(feature))
        return (self.project_to_rgb(h).clamp(-1, 1) + 1) / 2

    def project_to_rgb(self, h: Tensor) -> Tensor:
        decoder = self.vae.decoder
        return decoder.conv_out(decoder.conv_act(decoder.conv_norm_out(h)))


class CheckpointedSkipVAE(SkipVAE):
    def project_to_rgb(self, h: Tensor) -> Tensor:
        return run_checkpointed(super().project_to_rgb, h)


class Turbo(Translator):
    """One UNet for both directions, and one VAE and one prompt for each target domain."""

    size_multiple = 8
    prompts: Tensor
    timestep: Tensor

    def __init__(
        self,
        backbone: str | Path,
        unet_rank: int = 128,
        vae_rank: int = 4,
        prompts: Sequence[str] = PROMPTS,
    ) -> None:
        super().__init__(backbone=backbone, unet_rank=unet_rank, vae_rank=vae_rank, prompts=prompts)
        components = load_backbone(backbone)
        self.unet = components["unet"]
        self.alpha_bar = float(components["scheduler"].alphas_cumprod[LAST_TIMESTEP])
        embeddings = encode_prompts(prompts, components["tokenizer"], components["text_encoder"])
        self.register_buffer("prompts", embeddings, persistent=False)
        self.register_buffer("timestep", torch.tensor([LAST_TIMESTEP]), persistent=False)
        vae = components["vae"]
        self.vaes = nn.ModuleList([SkipVAE(copy.deepcopy(vae)), SkipVAE(vae)])

        add_lora(self.unet, UNET_TARGETS, unet_rank, alpha=unet_rank)
        for module in self.vaes:
            add_lora(module, VAE_TARGETS, vae_rank, alpha=VAE_ALPHA)
        # Adding LoRA froze all other weights. The first layer now receives an image's latent, not
        # noise, and the skip connections are new, so these are trained at full rank.
        self.unet.conv_in.requires_grad_(True)
        for weight in self.get_skip_weights():
            weight.requires_grad_(True)

    def translate(self, x: Tensor, to: int = REAL) -> Tensor:
        """Treat the latent of x as a sample at the last diffusion timestep, and denoise it once."""
        vae = cast(SkipVAE, self.vaes[to])
        z, features = vae.encode(x)
        noise = self.unet(z, self.timestep, self.prompts[to].expand(z.shape[0], -1, -1)).sample
        # This multiplies any error in `noise` by √((1 - ᾱ) / ᾱ) = 14.6, so it must stay in fp32.
        z0 = (z.float() - (1 - self.alpha_bar) ** 0.5 * noise.float()) / self.alpha_bar**0.5
        return vae.decode(z0, features)

    def optimize_for_training(self) -> None:
        is_large = sum(weight.numel() for weight in self.parameters()) > LARGE_PARAMETER_COUNT
        replace_forward_methods(self, use_checkpointing=is_large)
        for vae in self.vaes if is_large else []:
            vae.__class__ = CheckpointedSkipVAE

    def optimize_for_inference(self, owns_weights: bool = True) -> Self:
        merge_adapters(self, in_place=owns_weights)
        replace_forward_methods(self)
        return super().optimize_for_inference()

    def swap_domains(self) -> None:
        """Exchange the two domains, so that a call without `to` goes from real to synthetic."""
        self.vaes, self.prompts = self.vaes[::-1], self.prompts.flip(0)

    def get_skip_weights(self) -> list[nn.Parameter]:
        parameters = self.vaes.named_parameters()
        return [weight for name, weight in parameters if ".skips." in name and "base" in name]

    def get_checkpoint_state(self) -> dict[str, Tensor]:
        return get_trainable_state(self)  # the frozen weights are the backbone's


@torch.no_grad()
def encode_prompts(
    prompts: Sequence[str], tokenizer: CLIPTokenizer, text_encoder: CLIPTextModel
) -> Tensor:
    """Return (2, 77, width). Stable Diffusion attends to padding, so there is no mask."""
    tokens = tokenizer(
        list(prompts), padding="max_length", max_length=77, truncation=True, return_tensors="pt"
    )
    return text_encoder(tokens.input_ids).last_hidden_state


def add_lora(module: nn.Module, targets: list[str], rank: int, alpha: int) -> None:
    """Make each target layer compute W x + (alpha / rank) B A x, and train only A and B."""
    config = LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=targets, init_lora_weights="gaussian"
    )
    inject_adapter_in_model(config, module)
