"""The generator of stage 3: a U-Net with a transformer bottleneck (Vaswani et al., 2017)."""

from torch import Tensor, nn

from sim2real_lib.models.unet import UNet


class Attention(nn.Module):
    """Self-attention over a feature map (B, C, h, w), with one token for each position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # A depthwise convolution is the positional encoding. Unlike a learned table of position
        # embeddings, it fits a feature map of any size.
        self.position = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.blocks = nn.Sequential(*(build_encoder_block(channels) for _ in range(2)))

    def forward(self, h: Tensor) -> Tensor:
        tokens = (h + self.position(h)).flatten(2).transpose(1, 2)  # (B, h·w, C)
        return self.blocks(tokens).transpose(1, 2).reshape(h.shape)


def build_encoder_block(channels: int) -> nn.Module:
    return nn.TransformerEncoderLayer(
        channels,
        nhead=4,
        dim_feedforward=4 * channels,
        dropout=0.1,
        activation="gelu",
        batch_first=True,
        norm_first=True,
    )


class TransformerUNet(UNet):
    """Narrower than the U-Net, so that with attention it has about as many parameters."""

    def __init__(self, width: int = 12) -> None:
        super().__init__(width)
        self.bottleneck.append(Attention(16 * width))
