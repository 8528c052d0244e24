"""The objective of stage 4."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sim2real_lib.losses.adversarial import compute_adversarial_loss
from sim2real_lib.losses.objective import LossSteps
from sim2real_lib.losses.pixel import compute_l1_loss
from sim2real_lib.models.discriminators import ClipDiscriminators
from sim2real_lib.models.pretrained import LPIPS
from sim2real_lib.models.turbo import REAL, SYNTHETIC, Turbo


@dataclass
class CycleGAN:
    """Cycle-consistency + identity + adversarial loss, in both directions (Parmar et al., 2024).

    x and y are unpaired. G translates to the real domain, and F to the synthetic one. The authors
    update after each term, in eight generator passes; one update on the sum needs six.
    """

    translator: Turbo
    discriminators: ClipDiscriminators
    lpips: LPIPS
    cycle_l1: float = 1.0  # this and the following are the weights of the terms of the same name
    cycle_lpips: float = 10.0
    identity_l1: float = 1.0
    identity_lpips: float = 1.0
    adversarial: float = 0.5

    def __call__(self, x: Tensor, y: Tensor) -> LossSteps:
        G, F = partial(self.translator, to=REAL), partial(self.translator, to=SYNTHETIC)
        D = self.discriminators
        y_hat, y_identity = G(torch.cat([x, y])).chunk(2)
        x_hat, x_identity, x_cycle = F(torch.cat([y, x, y_hat])).chunk(3)
        y_cycle = G(x_hat)

        real_loss = sum_head_losses(D(x, y))
        fake_loss = sum_head_losses([-logits for logits in D(x_hat.detach(), y_hat.detach())])
        half_weight = self.adversarial / 2
        yield "discriminators", {"real": half_weight * real_loss, "fake": half_weight * fake_loss}

        adversarial_loss = sum_head_losses(D(x_hat, y_hat))
        cycle_l1_loss = compute_l1_loss(x_cycle, x) + compute_l1_loss(y_cycle, y)
        identity_l1_loss = compute_l1_loss(x_identity, x) + compute_l1_loss(y_identity, y)
        distances = self.lpips([x_cycle, x_identity], x) + self.lpips([y_cycle, y_identity], y)
        cycle_lpips_loss, identity_lpips_loss = distances.mean(1)
        terms = {
            "cycle_l1": self.cycle_l1 * cycle_l1_loss,
            "cycle_lpips": self.cycle_lpips * cycle_lpips_loss,
            "identity_l1": self.identity_l1 * identity_l1_loss,
            "identity_lpips": self.identity_lpips * identity_lpips_loss,
            "adversarial": self.adversarial * adversarial_loss,
        }
        yield "translator", terms


def sum_head_losses(head_logits: list[Tensor]) -> Tensor:
    return torch.stack([compute_adversarial_loss(logits) for logits in head_logits]).sum()
