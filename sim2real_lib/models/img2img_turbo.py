"""Reading the .pkl checkpoints of img2img-turbo, the authors' code for CycleGAN-Turbo."""

import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.models.translator import load_partial_state
from sim2real_lib.models.turbo import PROMPTS, REAL, SYNTHETIC, Turbo

UNET_ADAPTERS = ("sd_encoder", "sd_decoder", "sd_other")  # on disjoint sets of layers
REQUIRED_KEYS = ("rank_unet", "rank_vae", *UNET_ADAPTERS, "sd_vae_enc")


def load_pkl(path: Path, backbone: str | Path, prompts: Sequence[str] = PROMPTS) -> Turbo:
    """The file holds both complete VAEs and the UNet's adapters. The rest is the backbone's."""
    checkpoint = read_checkpoint(path)
    turbo = Turbo(backbone, checkpoint["rank_unet"], checkpoint["rank_vae"], prompts)
    expected_keys = [key for key in turbo.state_dict() if "lora_" in key or key.startswith("vaes.")]
    try:
        load_partial_state(turbo, convert_state_dict(checkpoint), expected_keys)
    except RuntimeError as error:
        cause = str(error).splitlines()[:2][-1].strip()
        raise Sim2RealError(
            f"{path} does not fit the backbone {backbone}: {cause}\n"
            "Give the backbone that it was trained on with --backbone."
        ) from error
    return turbo


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Sim2RealError(
            f"{path} is corrupt, or holds objects other than tensors and plain values. "
            "Loading those could run code from the file, so it is refused."
        ) from error
    except Exception as error:  # the parser's exceptions have no common base class
        raise Sim2RealError(f"{path} is truncated, or is not a PyTorch checkpoint.") from error
    for key in REQUIRED_KEYS:
        expected_type = int if key.startswith("rank") else dict
        if not (isinstance(checkpoint, dict) and isinstance(checkpoint.get(key), expected_type)):
            raise Sim2RealError(f"{path} is not a CycleGAN-Turbo checkpoint: it has no {key}.")
    return checkpoint


def convert_state_dict(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Rename the authors' keys to Turbo's. Multi-GPU training prefixes them with "module."."""
    state = {}
    for adapter in UNET_ADAPTERS:
        for name, value in checkpoint[adapter].items():
            name = name.removeprefix("module.").removesuffix(".weight")
            state[f"unet.{name}.default.weight"] = value
    for name, value in checkpoint["sd_vae_enc"].items():
        vae, _, name = name.removeprefix("module.").partition(".")
        name = f"vae.{name}".replace(".vae_skip.", ".default.")
        name = re.sub(r"vae\.decoder\.skip_conv_(\d)", lambda m: f"skips.{int(m[1]) - 1}", name)
        state[f"vaes.{REAL if vae == 'vae' else SYNTHETIC}.{name}"] = value
    return state
