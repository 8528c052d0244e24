"""The GAN loss (Goodfellow et al., 2014)."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def compute_adversarial_loss(logits: Tensor) -> Tensor:
    """Return -E log D, the binary cross-entropy with the target "real", where D = sigmoid(logits).

    For the target "fake", negate the logits: 1 - sigmoid(z) = sigmoid(-z).
    """
    return -logsigmoid(logits).mean()
