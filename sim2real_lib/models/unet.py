"""The generator of stages 1 and 2: the U-Net (Ronneberger, Fischer and Brox, 2015)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from sim2real_lib.models.translator import Translator


def build_conv_block(in_channels: int, out_channels: int) -> nn.Sequential:
    first = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    second = nn.Conv2d(out_channels, out_channels, 3, padding=1)
    for layer in (first, second):
        # Without normalization layers, only He initialization preserves the activations' variance.
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))


def build_upsampling_layer(in_channels: int, out_channels: int) -> nn.Module:
    layer = nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2)
    # Four equal taps start as nearest-neighbour upsampling; random ones give a checkerboard.
    with torch.no_grad():
        layer.weight.copy_(torch.randn(in_channels, out_channels, 1, 1) / (2 * in_channels) ** 0.5)
    return layer


class UNet(Translator):
    """An encoder and a decoder of four levels, with a skip connection at each level."""

    size_multiple = 16

    def __init__(self, width: int = 16) -> None:
        super().__init__(width=width)
        widths = [width * 2**level for level in range(5)]
        self.down = nn.ModuleList(build_conv_block(a, b) for a, b in pairwise([3, *widths[:-1]]))
        self.bottleneck = build_conv_block(widths[-2], widths[-1])
        self.upsample = nn.ModuleList(build_upsampling_layer(2 * w, w) for w in widths[-2::-1])
        self.up = nn.ModuleList(build_conv_block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 3, 1)

    def translate(self, x: Tensor) -> Tensor:
        h, skips = 2 * x - 1, []
        for block in self.down:
            skips.append(block(h))
            h = max_pool2d(skips[-1], 2)
        h = self.bottleneck(h)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            h = block(torch.cat([skips.pop(), upsample(h)], dim=1))
        return self.head(h).sigmoid()
