"""The generator of the real-time translator."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import interpolate

from sim2real_lib.models.color import ColorCurves
from sim2real_lib.models.translator import Translator

CHROMA_GAIN, MAX_CHROMA = 8, 0.3  # of the soft clipping at the network's input


def build_conv_layer(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1)
    nn.init.kaiming_normal_(layer.weight, 0.2)
    return nn.Sequential(layer, nn.LeakyReLU(0.2, inplace=True))


class Realtime(Translator):
    """Colour curves, plus a bounded residual from a small U-Net."""

    size_multiple = 16
    max_pixel_count = 7680 * 4320
    uses_native_resolution = True

    def __init__(self, width: int = 16, bound: float = 0.35) -> None:
        super().__init__(width=width, bound=bound)
        self.curves, self.bound = ColorCurves(), bound
        widths = [width, 2 * width, 4 * width, 4 * width, 4 * width]
        self.stem = build_conv_layer(3, width)
        self.down = nn.ModuleList(
            nn.Sequential(build_conv_layer(a, b, stride=2), build_conv_layer(b, b))
            for a, b in pairwise(widths)
        )
        self.projections = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairwise(widths[::-1]))
        self.up = nn.ModuleList(build_conv_layer(w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 3, 3, padding=1)
        for layer in self.projections:
            nn.init.kaiming_normal_(layer.get_parameter("weight"), nonlinearity="linear")
        for weight in self.head.parameters():
            nn.init.zeros_(weight)  # a zero residual, so training starts from the curves

    def predict_residual(self, x: Tensor) -> Tensor:
        """Return (B, 3, H, W) within ±bound. Bilinear upsampling avoids checkerboard artifacts."""
        # The input's chroma is soft-clipped. Otherwise a green more saturated than any in training
        # would get an equally extreme correction, which turns trees orange.
        intensity = x.mean(1, keepdim=True)
        chroma = MAX_CHROMA * (CHROMA_GAIN * (x - intensity)).tanh()
        skips = [self.stem(2 * intensity - 1 + chroma)]
        for block in self.down:
            skips.append(block(skips[-1]))
        h = skips.pop()
        for projection, block in zip(self.projections, self.up, strict=True):
            skip = skips.pop()
            upsampled = interpolate(projection(h), skip.shape[2:], mode="bilinear")
            h = block(0.7 * (skip + upsampled))  # about 1/√2, which preserves the variance
        return self.bound * self.head(h).float().tanh()

    def translate(self, x: Tensor) -> Tensor:
        return (self.curves(x) + self.predict_residual(x)).clamp(0, 1)
