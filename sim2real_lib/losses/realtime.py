"""The objective of the real-time translator."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from sim2real_lib.losses.adversarial import compute_adversarial_loss
from sim2real_lib.losses.objective import LossSteps
from sim2real_lib.losses.pixel import compute_l1_loss
from sim2real_lib.models.discriminators import FeatureDiscriminator
from sim2real_lib.models.pretrained import FEATURE_STAGES
from sim2real_lib.models.realtime import Realtime

MAX_FEATURE_POSITIONS = 500  # the nearest-neighbour search is quadratic in their number


def compute_chamfer_distance(generated: Tensor, real: Tensor) -> Tensor:
    """Symmetric Chamfer distance, in 1 - cosine, between the vectors of two maps (B, C, h, w)."""
    while generated[0, 0].numel() > MAX_FEATURE_POSITIONS:
        generated, real = (avg_pool2d(h, 2, ceil_mode=True) for h in (generated, real))
    a, b = (normalize(h.flatten(2).float(), dim=1) for h in (generated, real))
    cosines = (a.mT @ b).float()
    return 1 - (cosines.amax(2).mean() + cosines.amax(1).mean()) / 2


@dataclass
class RealtimeObjective:
    """Adversarial loss + Chamfer distance to the real features + L1 penalty on the residual.

    y may be the counterpart of x or any real frame: no term compares pixels at equal coordinates.
    The term "range" penalizes outputs outside [0, 1], which have no other gradient once clamped.
    """

    translator: Realtime
    discriminator: FeatureDiscriminator
    adversarial: float = 1.0
    nearest: float = 5.0  # the weight of the Chamfer distance
    anchor: float = 4.0  # the weight of the L1 penalty

    def __call__(self, x: Tensor, y: Tensor) -> LossSteps:
        G, D = self.translator, self.discriminator
        residual = G.predict_residual(x)
        unclamped = G.curves(x) + residual
        y_hat = unclamped.clamp(0, 1)
        generated, real = D.extract_features(y_hat), D.extract_features(y)

        logits = D([torch.cat([r, g.detach()]) for r, g in zip(real, generated, strict=True)])
        real_logits, fake_logits = zip(*(z.chunk(2) for z in logits), strict=True)
        real_loss = average_losses(compute_adversarial_loss(z) for z in real_logits)
        fake_loss = average_losses(compute_adversarial_loss(-z) for z in fake_logits)
        yield "discriminator", {"real": real_loss, "fake": fake_loss}

        adversarial_loss = average_losses(compute_adversarial_loss(z) for z in D(generated))
        # Each extractor's first stage has too many positions to search, and is left to D.
        chamfer_distance = average_losses(
            compute_chamfer_distance(*maps)
            for stage, *maps in zip(cycle(FEATURE_STAGES), generated, real, strict=False)
            if stage > 1
        )
        terms = {
            "adversarial": self.adversarial * adversarial_loss,
            "nearest": self.nearest * chamfer_distance,
            "anchor": self.anchor * residual.abs().mean(),
            "range": compute_l1_loss(unclamped, y_hat),
        }
        yield "translator", terms


def average_losses(losses: Iterable[Tensor]) -> Tensor:
    return torch.stack([*losses]).mean()
