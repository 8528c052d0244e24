"""The small semantic segmentation network of the studies."""

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.functional import interpolate

from sim2real_lib.models.pretrained import ChannelNormalization, handle_download_errors

ENCODER_NAME = "resnet18.a1_in1k"


class Segmenter(nn.Module):
    """Three stages of a pretrained ResNet-18, projected, upsampled to one size and summed."""

    def __init__(self, class_count: int, width: int = 48) -> None:
        super().__init__()
        self.normalization = ChannelNormalization(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        with handle_download_errors(f"timm/{ENCODER_NAME}", "the studies' segmenter"):
            self.encoder = timm.create_model(
                ENCODER_NAME, pretrained=True, features_only=True, out_indices=(1, 2, 3)
            )
        self.projections = nn.ModuleList(nn.Conv2d(c, width, 1) for c in (64, 128, 256))
        self.head = nn.Sequential(
            nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, class_count, 3, 1, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, 3, H, W) in [0, 1] to logits (B, class_count, H, W)."""
        features = self.encoder(self.normalization(x))
        finest, *coarser = (p(h) for p, h in zip(self.projections, features, strict=True))
        h = finest + sum(interpolate(h, finest.shape[2:], mode="bilinear") for h in coarser)
        return interpolate(self.head(h).float(), x.shape[2:], mode="bilinear")
