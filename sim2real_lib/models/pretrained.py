"""Frozen pretrained networks. Their weights load or raise an error: random ones are never used."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lpips
import timm
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils.checkpoint import checkpoint

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import compute_checksum
from sim2real_lib.images import to_float
from sim2real_lib.models.legacy_weights import read_legacy_state_dict
from sim2real_lib.settings import InceptionWeights

VGG_REPOSITORY = "timm/vgg16.tv_in1k"  # torchvision's ImageNet weights, as LPIPS was calibrated on
CHECKPOINTED_PIXEL_COUNT = 256 * 384  # from which LPIPS as a loss recomputes its activations
INCEPTION_2015_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
# The real-time discriminator avoids Inception, VGG and DINO, with which translations are scored.
FEATURE_EXTRACTOR_NAMES = ("resnet18.a1_in1k", "mobilenetv3_large_100.ra_in1k")
FEATURE_STAGES = (1, 2, 3, 4)  # of strides 4, 8, 16 and 32


@contextmanager
def handle_download_errors(weights: str, purpose: str) -> Iterator[None]:
    # Behind a caching proxy, HF_HUB_ETAG_TIMEOUT is often set to years. The hub's HTTP client
    # passes it to poll(2), which overflows at 2**31 milliseconds.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    try:
        yield
    except Sim2RealError:
        raise
    except Exception as error:  # the hub clients' exceptions have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise Sim2RealError(
            f"The pretrained weights {weights}, needed for {purpose}, could not be loaded: "
            f"{cause}\nRun once with a network connection, or copy the directories ~/.cache/"
            "huggingface and ~/.cache/torch from a machine that has done so."
        ) from error


class ChannelNormalization(nn.Module):
    """(h - mean) / std for each channel of (B, C, H, W), with fixed statistics."""

    mean: Tensor
    inverse_std: Tensor

    def __init__(self, mean: Tensor | Sequence[float], std: Tensor | Sequence[float]) -> None:
        super().__init__()
        is_estimated = isinstance(mean, Tensor)  # constants need not be saved
        self.register_buffer("mean", torch.as_tensor(mean).view(-1, 1, 1), is_estimated)
        self.register_buffer("inverse_std", 1 / torch.as_tensor(std).view(-1, 1, 1), is_estimated)

    def forward(self, h: Tensor) -> Tensor:
        return (h - self.mean.to(h.dtype)) * self.inverse_std.to(h.dtype)


class LPIPS(nn.Module):
    """LPIPS 0.1 (Zhang et al., 2018): a weighted distance between unit-length VGG-16 features."""

    def __init__(self) -> None:
        super().__init__()
        # On the meta device, lpips skips seconds of random initialization that we would overwrite.
        with torch.device("meta"), warnings.catch_warnings(action="ignore", category=UserWarning):
            self.model = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
        self.model.net.load_state_dict(read_vgg_weights(self.model.net.state_dict()), assign=True)
        heads = read_legacy_state_dict(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth")
        for index, head in enumerate(self.model.lins):
            head.model[0] = nn.Identity()  # dropout, which only the calibration used
            head.model[1].weight = nn.Parameter(heads[f"lin{index}.model.1.weight"])
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        layers = self.model.net(self.model.scaling_layer(2 * images - 1))
        norms = [torch.linalg.vector_norm(h, dim=1, keepdim=True).clamp_min(1e-4) for h in layers]
        # A multiplication has a much cheaper backward pass than a division.
        return [h * (1 / norm).to(h.dtype) for h, norm in zip(layers, norms, strict=True)]

    def compute_distance(self, images: Tensor, target_features: list[Tensor]) -> Tensor:
        layers = zip(self.model.lins, self.extract_features(images), target_features, strict=True)
        # CUDA's autocast would compute `square()` in fp32, at three times the memory traffic.
        per_layer = [head((d := a - b) * d).float().mean((1, 2, 3)) for head, a, b in layers]
        return torch.stack(per_layer).sum(0)

    def forward(self, candidates: Sequence[Tensor], target: Tensor) -> Tensor:
        """Return the distances (K, B) of K batches from `target`, all (B, 3, H, W) in [0, 1]."""
        target_features, compute = self.extract_features(target), self.compute_distance
        if torch.is_grad_enabled() and target[0, 0].numel() >= CHECKPOINTED_PIXEL_COUNT:
            compute = partial(checkpoint, compute, use_reentrant=False, preserve_rng_state=False)
        return torch.stack([compute(images, target_features) for images in candidates])


def read_vgg_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the pretrained value for each key. lpips calls VGG's features.12 slice3.12."""
    with (
        handle_download_errors(VGG_REPOSITORY, "LPIPS"),
        safe_open(hf_hub_download(VGG_REPOSITORY, "model.safetensors"), "pt") as file,
    ):
        return {name: file.get_tensor(f"features.{name.partition('.')[2]}") for name in state}


class Inception(nn.Module):
    """Maps uint8 frames (B, 3, H, W) to 2,048 Inception-v3 features each."""

    def __init__(self, weights: InceptionWeights) -> None:
        super().__init__()
        self.weights = weights
        self.network: nn.Module
        if weights == "fid":
            with handle_download_errors("inception-2015-12-05 (inception = 'fid')", "KID"):
                self.network = load_inception_2015()
        else:
            with handle_download_errors("timm/inception_v3.tv_in1k", "KID"):
                self.network = timm.create_model(
                    "inception_v3.tv_in1k", pretrained=True, num_classes=0
                )
        self.eval().to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.weights == "fid":  # this network resizes and scales as TensorFlow did in 2015
            return self.network(pixels)[0]
        images = interpolate(to_float(pixels), (299, 299), mode="bilinear", antialias=True)
        return self.network(2 * images - 1)


def load_inception_2015() -> nn.Module:
    from torch_fidelity import feature_extractor_inceptionv3 as inception

    url = inception.URL_INCEPTION_V3
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), hash_prefix=INCEPTION_2015_SHA256)
    if compute_checksum(path).hex() != INCEPTION_2015_SHA256:
        raise Sim2RealError(
            f"{path} is corrupt: its SHA-256 is not {INCEPTION_2015_SHA256}. "
            "Remove it, and it will be downloaded again."
        )
    # The constructor takes no state dict, and would itself load the file as an unrestricted pickle.
    state = read_legacy_state_dict(path)
    with patch.object(inception, "load_state_dict_from_url", return_value=state):
        return inception.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])


def load_clip(size: tuple[int, int]) -> Any:
    """Load OpenAI's CLIP ViT-B/32 image encoder, frozen, for images of `size`."""
    with handle_download_errors(
        "timm/vit_base_patch32_clip_224.openai", "stage 4's discriminators"
    ):
        clip = timm.create_model(
            "vit_base_patch32_clip_quickgelu_224.openai",  # OpenAI's activation is QuickGELU
            pretrained=True,
            pretrained_cfg_overlay={"hf_hub_filename": "open_clip_model.safetensors"},
            img_size=size,
        )
    return clip.requires_grad_(False)


def load_feature_extractor(name: str) -> nn.Module:
    """Load a timm network, frozen, with each batch normalization fused into its convolution."""
    with handle_download_errors(f"timm/{name}", "the real-time translator's discriminator"):
        network = timm.create_model(
            name, pretrained=True, features_only=True, out_indices=FEATURE_STAGES
        ).eval()
    for (conv_name, conv), (norm_name, norm) in pairwise(list(network.named_modules())):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            network.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
            network.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    return network.requires_grad_(False)
