"""The non-learned baseline: a colour filter."""

import numpy as np
import torch
from torch import Tensor

from sim2real_lib.models.translator import Translator


class ColorCurves(Translator):
    """One tone curve for each channel: a lookup table of 256 entries, linearly interpolated."""

    is_pointwise = True
    curves: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("curves", torch.linspace(0, 1, 256).repeat(3, 1))

    def match(self, synthetic: Tensor, real: Tensor) -> None:
        """Histogram matching on uint8 frames: map each value to the real value of its quantile."""
        values = np.linspace(0, 1, 256)
        for channel in range(3):
            source, target = (compute_histogram(frames[:, channel]) for frames in (synthetic, real))
            source_cdf, target_cdf = (h.cumsum() - h / 2 for h in (source, target))
            curve = np.interp(source_cdf, target_cdf[target > 0], values[target > 0])
            self.curves[channel] = torch.from_numpy(curve)

    def translate(self, x: Tensor) -> Tensor:
        position = x * 255
        lower = position.floor().clamp(0, 254)
        index = lower.long() + 256 * torch.arange(3, device=x.device).view(3, 1, 1)
        table = self.curves.flatten()
        return torch.lerp(table[index], table[index + 1], position - lower)


def compute_histogram(frames: Tensor) -> np.ndarray:
    """Return the fraction of pixels at each of the 256 values."""
    counts = torch.stack([frame.flatten().bincount(minlength=256) for frame in frames]).sum(0)
    return counts.numpy() / frames.numel()
