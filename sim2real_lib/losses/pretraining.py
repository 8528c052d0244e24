"""The miniature's pretraining objective, which is Stable Diffusion's: a VAE, and a denoiser."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from sim2real_lib.losses.objective import LossSteps
from sim2real_lib.losses.pixel import compute_l1_loss
from sim2real_lib.models.miniature import Miniature

TIMESTEP_COUNT = 4  # 249, 499, 749 and 999: a few-step model needs only a few noise levels


@dataclass
class Pretraining:
    """The VAE reconstructs frames of both domains, and the UNet denoises their latents."""

    translator: Miniature
    kl_weight: float = 1e-2
    tint_std: float = 0.3

    def __call__(self, x: Tensor, y: Tensor) -> LossSteps:
        model, frames = self.translator, 2 * torch.cat([x, y]) - 1
        # Streets are mostly grey. Without random tints, the VAE never learns to preserve colour.
        tints = torch.randn_like(frames[:, :, ::16, ::16])
        tints = interpolate(tints, frames.shape[2:], mode="bilinear")
        frames = (frames + self.tint_std * tints).clamp(-1, 1)
        posterior = model.vae.encode(frames).latent_dist
        reconstruction = compute_l1_loss(model.vae.decode(posterior.sample()).sample, frames)
        kl = posterior.kl().sum() / posterior.mean.numel()
        yield "vae", {"reconstruction": reconstruction, "kl": self.kl_weight * kl}

        z = posterior.mean.detach()
        stride = len(model.alpha_bars) // TIMESTEP_COUNT
        t = stride * (1 + torch.randint(TIMESTEP_COUNT, (len(z),), device=z.device)) - 1
        noise, alpha_bar = torch.randn_like(z), model.alpha_bars[t].view(-1, 1, 1, 1)
        z_t = alpha_bar.sqrt() * z + (1 - alpha_bar).sqrt() * noise
        predicted = model.unet(z_t, t, model.prompts.repeat_interleave(len(x), dim=0)).sample
        # Dividing by ᾱ weights an error by its effect on the clean latent, not on the noise alone.
        yield "unet", {"denoising": ((predicted - noise).square() / alpha_bar).mean()}
