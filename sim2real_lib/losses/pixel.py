"""The objective of stages 1 and 3."""

from dataclasses import dataclass

from torch import Tensor

from sim2real_lib.losses.objective import LossSteps
from sim2real_lib.models.translator import Translator


def compute_l1_loss(y_hat: Tensor, y: Tensor) -> Tensor:
    return (y_hat - y).abs().mean()


@dataclass
class PixelLoss:
    """min_G  E |G(x) - y|"""

    translator: Translator

    def __call__(self, x: Tensor, y: Tensor) -> LossSteps:
        yield "translator", {"l1": compute_l1_loss(self.translator(x), y)}
