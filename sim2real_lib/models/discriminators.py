"""The discriminators of stage 2, of stage 4, and of the real-time translator."""

from itertools import pairwise

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from torch.nn.utils.parametrizations import spectral_norm

from sim2real_lib.models.pretrained import (
    FEATURE_EXTRACTOR_NAMES,
    FEATURE_STAGES,
    ChannelNormalization,
    load_clip,
    load_feature_extractor,
)
from sim2real_lib.models.translator import resize_images


class PatchGAN(nn.Module):
    """One logit for each 70x70 patch: is y the real counterpart of x? (Isola et al., 2017)"""

    def __init__(self, width: int = 64, synthetic_gain: float = 1.0) -> None:
        super().__init__()
        # Real pairs are misaligned and generated ones are not. A discriminator that learns this cue
        # first teaches G to shift edges. With x attenuated, it learns real texture first.
        self.synthetic_gain = synthetic_gain
        widths = [width, 2 * width, 4 * width, 8 * width]
        self.layers = nn.Sequential(nn.Conv2d(6, width, 4, 2, 1), nn.LeakyReLU(0.2))
        for (in_channels, out_channels), stride in zip(pairwise(widths), (2, 2, 1), strict=True):
            self.layers.append(nn.Conv2d(in_channels, out_channels, 4, stride, 1, bias=False))
            self.layers.extend([nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.2)])
        self.layers.append(nn.Conv2d(widths[-1], 1, 4, 1, 1))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Map two (B, 3, H, W) in [0, 1] to logits (B, 1, H/8 - 2, W/8 - 2)."""
        return self.layers(torch.cat([self.synthetic_gain * (2 * x - 1), 2 * y - 1], dim=1))


class ClipDiscriminators(nn.Module):
    """One discriminator for each domain: three heads on a frozen CLIP (Kumari et al., 2022)."""

    def __init__(self, size: tuple[int, int] = (224, 224)) -> None:
        super().__init__()
        self.size = size
        self.normalization = ChannelNormalization(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
        self.clip = load_clip(size)
        self.heads = nn.ModuleList(
            head
            for _ in ("synthetic", "real")
            for head in (build_spatial_head(), build_spatial_head(), build_embedding_head())
        )

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return CLIP's token maps after blocks 4 and 8, and its final embedding."""
        images = resize_by_area((apply_diffaugment(2 * images - 1) + 1) / 2, self.size)
        tokens, maps = self.clip.forward_intermediates(self.normalization(images), indices=[3, 7])
        return [*maps, self.clip.forward_head(tokens)]

    def forward(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Return six sets of logits: three for "x is synthetic", and three for "y is real"."""
        features = self.extract_features(torch.cat([x, y]))
        x_features, y_features = zip(*(h.chunk(2) for h in features), strict=True)
        return [head(h) for head, h in zip(self.heads, x_features + y_features, strict=True)]


def apply_diffaugment(images: Tensor) -> Tensor:
    """DiffAugment (Zhao et al., 2020) on [-1, 1]: random colour, translation and cutout."""
    count, _, height, width = images.shape
    device = images.device
    brightness, saturation, contrast = torch.rand(3, count, 1, 1, 1, device=device).to(images.dtype)
    images = images + brightness - 0.5
    images = torch.lerp(images.mean(1, keepdim=True), images, 2 * saturation)
    images = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast + 0.5)

    in_cutout = torch.ones((), dtype=torch.bool, device=device)
    for dim, length, shape in [(2, height, (height, 1)), (3, width, (1, width))]:
        max_shift, positions = length // 8, torch.arange(length, device=device).view(shape)
        source = positions + torch.randint(
            -max_shift, max_shift + 1, (count, 1, 1, 1), device=device
        )
        clamped = source.clamp(0, length - 1)
        images = images.gather(dim, clamped.expand_as(images)) * (source == clamped)
        offset = positions - torch.randint(length, (count, 1, 1, 1), device=device)
        in_cutout = in_cutout & (offset >= -2 * max_shift) & (offset < 2 * max_shift)
    return images * ~in_cutout


def resize_by_area(images: Tensor, size: tuple[int, int]) -> Tensor:
    """`interpolate(mode="area")` as matrix products. On MPS, the original needs divisible sizes."""

    def build_pooling_matrix(in_length: int, out_length: int) -> Tensor:
        i = torch.arange(out_length, device=images.device)[:, None]
        j = torch.arange(in_length, device=images.device)
        overlaps = ((j + 1) * out_length > i * in_length) & (j * out_length < (i + 1) * in_length)
        return (overlaps / overlaps.sum(1, keepdim=True)).to(images.dtype)

    rows, columns = map(build_pooling_matrix, images.shape[2:], size, strict=True)
    return (rows @ images @ columns.T).to(images.dtype)


class Blur(nn.Module):
    """A fixed 4x4 binomial filter, against aliasing in the strided convolution that follows."""

    kernel: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        taps = torch.tensor([1, 3, 3, 1]) / 8
        self.register_buffer("kernel", taps.outer(taps).repeat(channels, 1, 1, 1), persistent=False)

    def forward(self, h: Tensor) -> Tensor:
        return conv2d(pad(h, (1, 2, 1, 2)), self.kernel, groups=h.shape[1])


def build_spatial_head() -> nn.Module:
    return nn.Sequential(
        spectral_norm(nn.Conv2d(768, 256, 3, padding=1)),
        nn.LeakyReLU(0.2),
        Blur(256),
        spectral_norm(nn.Conv2d(256, 1, 1, stride=2)),
    )


def build_embedding_head() -> nn.Module:
    return nn.Sequential(
        spectral_norm(nn.Linear(512, 256)), nn.LeakyReLU(0.2), spectral_norm(nn.Linear(256, 1))
    )


class FeatureDiscriminator(nn.Module):
    """A head on each of four stages of two frozen networks; two are harder to exploit than one."""

    def __init__(self, real: Tensor, size: tuple[int, int]) -> None:
        """A few `real` frames give the mean and std of each feature. Inputs are at most `size`."""
        super().__init__()
        self.size = size
        self.normalization = ChannelNormalization(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        self.extractors = nn.ModuleList(map(load_feature_extractor, FEATURE_EXTRACTOR_NAMES))
        self.feature_normalizations, self.heads = nn.ModuleList(), nn.ModuleList()
        stages = FEATURE_STAGES * len(self.extractors)
        for stage, h in zip(stages, self.extract_raw_features(real), strict=True):
            std, mean = torch.std_mean(h, (0, 2, 3))
            self.feature_normalizations.append(ChannelNormalization(mean, std + 0.1 * std.mean()))
            self.heads.append(build_feature_head(len(mean), stride=2 if stage == 1 else 1))

    def get_input_size(self, images: Tensor) -> list[int]:
        return list(map(min, self.size, images.shape[2:], strict=True))

    def extract_raw_features(self, images: Tensor) -> list[Tensor]:
        images = self.normalization(resize_images(images, self.get_input_size(images)))
        images = images.contiguous(memory_format=torch.channels_last)
        return [h for extractor in self.extractors for h in extractor(images)]

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the eight feature maps, each standardized by the real frames' statistics."""
        features = self.extract_raw_features(images)
        return [
            normalize(h) for normalize, h in zip(self.feature_normalizations, features, strict=True)
        ]

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Return a grid of logits for each feature map."""
        return [head(h).float() for head, h in zip(self.heads, features, strict=True)]


def build_feature_head(in_channels: int, stride: int, width: int = 64) -> nn.Module:
    return nn.Sequential(
        spectral_norm(nn.Conv2d(in_channels, width, 3, stride, padding=1)),
        nn.LeakyReLU(0.2),
        spectral_norm(nn.Conv2d(width, width, 1)),
        nn.LeakyReLU(0.2),
        spectral_norm(nn.Conv2d(width, 1, 1)),
    )
