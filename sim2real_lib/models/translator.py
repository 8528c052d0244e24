"""The interface that every method's generator implements."""

import copy
import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn.functional import interpolate, pad

from sim2real_lib.devices import enable_autocast
from sim2real_lib.images import to_float, to_uint8


class Translator(nn.Module):
    """Maps images (B, 3, H, W) in [0, 1] to images of the same size in [0, 1]."""

    size_multiple = 1  # `translate` receives only heights and widths that are multiples of this
    is_pointwise = False  # whether each output pixel depends on the same input pixel alone
    working_size: tuple[int, int] | None = None  # a loaded run's is its training resolution
    uses_native_resolution = False  # whether it has no working size, and runs at each frame's own
    max_pixel_count = 2560 * 1600  # without a working size; attention is quadratic in it

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self._config = config

    def translate(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        size = self.working_size
        # An exported graph serves every input size, so it cannot branch on the size.
        if not size or self.is_pointwise or (not is_exporting() and x.shape[-2:] == size):
            return self.translate_with_padding(x, **options)
        # A network recognizes objects only at the scale of its training. So it runs at that scale,
        # and we upsample its residual, which preserves the frame's high-frequency detail.
        resized = resize_images(x, size).clamp(0, 1)
        residual = self.translate_with_padding(resized, **options) - resized
        return (x + resize_images(residual, x.shape[-2:])).clamp(0, 1)

    def translate_with_padding(self, x: Tensor, **options: Any) -> Tensor:
        height, width = x.shape[-2:]
        # Padding at the bottom and right preserves every pixel's coordinates.
        bottom, right = -height % self.size_multiple, -width % self.size_multiple
        if bottom or right:
            x = pad(x, (0, right, 0, bottom), mode="replicate")
        return self.translate(x, **options)[..., :height, :width].to(x.dtype)

    @property
    def device(self) -> torch.device:
        tensors = chain(self.parameters(), self.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def optimize_for_training(self) -> None:
        """Switch to faster or smaller ways to compute the same function and gradient, if any."""

    def optimize_for_inference(self, owns_weights: bool = True) -> Self:
        """Freeze this translator in its fastest form. Only weights that it owns are overwritten."""
        return self.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    def deployed(self) -> Self:
        """Return a frozen copy in its fastest form, which is what we score and export."""
        return copy_sharing_frozen_weights(self, self).optimize_for_inference(owns_weights=False)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments, which a run records to rebuild this translator."""
        return self._config

    def get_checkpoint_state(self) -> dict[str, Tensor]:
        """Return the tensors that a run saves."""
        return self.state_dict()


class Identity(Translator):
    """The baseline that returns its input."""

    is_pointwise = True

    def translate(self, x: Tensor) -> Tensor:
        return x


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Antialiased bicubic resampling, as Pillow applied it to the training frames."""
    return interpolate(images, tuple(size), mode="bicubic", antialias=True)


def copy_sharing_frozen_weights[T](value: T, networks: nn.Module) -> T:
    """Deep-copy `value`, except that the frozen weights of `networks` share their storage."""
    frozen = (weight for weight in networks.parameters() if not weight.requires_grad)
    memo: dict[int, Any] = {id(weight): nn.Parameter(weight.data, False) for weight in frozen}
    memo |= {id(module): module for module in [*sys.modules.values()]}  # these cannot be copied
    return copy.deepcopy(value, memo)


def get_trainable_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without frozen parameters."""
    parameters = module.named_parameters(remove_duplicate=False)
    frozen = {name for name, parameter in parameters if not parameter.requires_grad}
    return {name: value for name, value in module.state_dict().items() if name not in frozen}


def load_partial_state(
    module: nn.Module, state: Mapping[str, Tensor], expected_keys: Collection[str]
) -> None:
    """Load a part of a state dict. Raise RuntimeError unless it has exactly `expected_keys`."""
    if missing_keys := set(expected_keys) - set(state):
        raise RuntimeError(f"the key {min(missing_keys)} is missing")
    if unexpected_keys := set(state) - set(expected_keys):
        raise RuntimeError(f"the key {min(unexpected_keys)} is unexpected")
    module.load_state_dict(state, strict=False)


@torch.no_grad()
def translate_frames(
    translator: Translator, pixels: Tensor, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Translate uint8 frames to uint8 frames, so that we score what a saved file would hold."""
    translator.eval().to(device)
    outputs = torch.empty_like(pixels, device="cpu")
    with enable_autocast(dtype, device):
        for batch, output in zip(pixels.split(4), outputs.split(4), strict=True):
            output.copy_(to_uint8(translator(to_float(batch.to(device)))))
    return outputs
