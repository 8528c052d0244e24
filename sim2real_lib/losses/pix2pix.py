"""The objective of stage 2."""

from dataclasses import dataclass

from torch import Tensor

from sim2real_lib.losses.adversarial import compute_adversarial_loss
from sim2real_lib.losses.objective import LossSteps
from sim2real_lib.losses.pixel import compute_l1_loss
from sim2real_lib.models.discriminators import PatchGAN
from sim2real_lib.models.translator import Translator


@dataclass
class Pix2Pix:
    """min_G max_D  E log D(x, y) + E log(1 - D(x, G(x))) + λ E|G(x) - y|  (Isola et al., 2017)."""

    translator: Translator
    discriminator: PatchGAN
    l1_weight: float = 100.0  # λ

    def __call__(self, x: Tensor, y: Tensor) -> LossSteps:
        G, D = self.translator, self.discriminator
        y_hat = G(x)
        real_loss = compute_adversarial_loss(D(x, y))
        fake_loss = compute_adversarial_loss(-D(x, y_hat.detach()))
        yield "discriminator", {"real": real_loss / 2, "fake": fake_loss / 2}  # as in the paper

        # D was updated, so its logits are recomputed. Non-saturating generator loss: the gradient
        # of log(1 - D) vanishes as D(x, G(x)) approaches 0.
        adversarial_loss = compute_adversarial_loss(D(x, y_hat))
        l1_loss = compute_l1_loss(y_hat, y)
        yield "translator", {"adversarial": adversarial_loss, "l1": self.l1_weight * l1_loss}
