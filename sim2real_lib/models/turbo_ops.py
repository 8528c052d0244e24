"""Faster or smaller ways to compute stage 4's layers, with the same outputs and gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from peft.tuners import lora
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import conv_transpose2d, silu
from torch.utils.checkpoint import checkpoint

ADAPTER = "default"  # peft's name for a model's only adapter
LARGE_ACTIVATION_BYTES = 20e6  # for one frame
# No layer here is stochastic, so recomputing one needs no RNG state.
run_checkpointed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


@torch.no_grad()
def merge_adapters(network: nn.Module, in_place: bool = False) -> None:
    """Replace each LoRA layer by a plain one with the weight W + (alpha / rank) B A.

    peft's own merge is several times slower, and always overwrites W, which copies may share.
    """
    for name in [name for name, layer in network.named_modules() if isinstance(layer, LoraLayer)]:
        layer: Any = network.get_submodule(name)
        base, a, b = layer.base_layer, layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]
        # With the input channels moved last, the merged weight is already channels_last.
        W, A = (part.weight.movedim(1, -1) for part in (base, a))
        W = W.clone(memory_format=torch.contiguous_format)
        W.flatten(1).addmm_(b.weight.flatten(1), A.flatten(1), alpha=layer.scaling[ADAPTER])
        if in_place and base.weight.is_contiguous():
            W = base.weight.view(W.shape).copy_(W)
        base.weight = nn.Parameter(W.movedim(-1, 1), requires_grad=False)
        network.set_submodule(name, base)


def replace_forward_methods(network: nn.Module, use_checkpointing: bool = False) -> None:
    """Change the class of each layer that a subclass below reimplements.

    Binding a function to the layer instead would create a reference cycle, which keeps gigabytes of
    weights allocated until the next garbage collection.
    """
    for name, module in network.named_modules():
        if type(module) is lora.Linear:
            module.__class__ = FastLoraLinear
        elif type(module) is lora.Conv2d:
            module.__class__ = FastLoraConv2d
        elif isinstance(module, ResnetBlock2D) and has_default_options(module):
            module.__class__ = CheckpointedResnet if use_checkpointing else ChannelsLastResnet
        elif isinstance(module, Upsample2D) and ".decoder." in name:  # a UNet's may not be 2x
            module.__class__ = FusedUpsample
        elif isinstance(module, BasicTransformerBlock) and use_checkpointing:
            module.__class__ = CheckpointedTransformerBlock


def has_default_options(block: Any) -> bool:
    """Whether a residual block uses none of the options that Stable Diffusion leaves off."""
    options = block.up, block.down, block.dropout.p, block.time_embedding_norm == "scale_shift"
    is_standard = block.output_scale_factor == 1 and isinstance(block.nonlinearity, nn.SiLU)
    return is_standard and not any(options)


def run_lora_layer(layer: Any, x: Tensor) -> Tensor:
    return add_lora_branch(layer, layer.lora_A[ADAPTER](x), layer.base_layer(x))


def add_lora_branch(layer: Any, low_rank_features: Tensor, y: Tensor) -> Tensor:
    """Return y + (alpha / rank) B A x, given A x. peft scales the wider tensor, and in fp32."""
    return layer.lora_B[ADAPTER](layer.scaling[ADAPTER] * low_rank_features).add_(y)


def run_norm_conv(norm: nn.Module, conv: nn.Module, x: Tensor) -> Tensor:
    return conv(silu(norm(x), inplace=not torch.is_grad_enabled()))


def run_checkpointed_norm_conv(norm: nn.Module, conv: Any, x: Tensor) -> Tensor:
    """Save only x for the backward pass, a third of the usual activations.

    Recomputation stops at the input of the last operation, so the expensive one comes last.
    """

    def run_branches(x: Tensor) -> tuple[Tensor, Tensor]:
        h = silu(norm(x))
        return conv.lora_A[ADAPTER](h), conv.base_layer(h)

    return add_lora_branch(conv, *run_checkpointed(run_branches, x))


def run_resnet(
    block: Any, x: Tensor, temb: Tensor | None, run_layer: Callable[..., Tensor] = run_norm_conv
) -> Tensor:
    """Stable Diffusion's residual block. diffusers' own leaves channels_last in training mode."""
    h = run_layer(block.norm1, block.conv1, x)
    if temb is not None:
        h = h + block.time_emb_proj(silu(temb))[:, :, None, None]
    shortcut = x if block.conv_shortcut is None else block.conv_shortcut(x)
    return run_layer(block.norm2, block.conv2, h).add_(shortcut)


def run_checkpointed_resnet(block: Any, x: Tensor, temb: Tensor | None) -> Tensor:
    """Recompute the normalizations. Where memory is scarce, recompute the first convolution too.

    That is in fp32, whose activations are twice as large: on a GPU, or for the largest ones.
    """
    is_large = block.out_channels * x[0, 0].nbytes > LARGE_ACTIVATION_BYTES
    if x.dtype == torch.float32 and (is_large or not x.is_cpu):
        return run_checkpointed(run_resnet, block, x, temb)
    return run_resnet(block, x, temb, run_checkpointed_norm_conv)


def run_fused_upsampling(upsampler: Any, x: Tensor) -> Tensor:
    """2x nearest-neighbour upsampling and a 3x3 convolution, in 4/9 of the multiplications.

    Each 3x3 window covers only 2x2 distinct pixels, so the taps that read the same pixel are summed
    beforehand. The result is a 4x4 transposed convolution of stride 2.
    """

    def run_conv(conv: Any) -> Tensor:
        taps = conv.weight.transpose(0, 1)
        for dim in (2, 3):
            a, b, c = taps.unbind(dim)
            taps = torch.stack([c, b + c, a + b, a], dim)
        return conv_transpose2d(x, taps, conv.bias, stride=2, padding=1)

    conv = upsampler.conv
    if isinstance(conv, LoraLayer):
        return add_lora_branch(conv, run_conv(conv.lora_A[ADAPTER]), run_conv(conv.base_layer))
    return run_conv(conv)


class FastLoraLinear(lora.Linear):
    forward = run_lora_layer


class FastLoraConv2d(lora.Conv2d):
    forward = run_lora_layer


class ChannelsLastResnet(ResnetBlock2D):
    forward = run_resnet


class CheckpointedResnet(ResnetBlock2D):
    forward = run_checkpointed_resnet


class FusedUpsample(Upsample2D):
    forward = run_fused_upsampling


class CheckpointedTransformerBlock(BasicTransformerBlock):
    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        return run_checkpointed(super().forward, *inputs, **options)
