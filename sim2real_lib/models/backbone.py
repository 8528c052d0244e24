"""Loading stage 4's backbone, in the diffusers layout, from a directory or the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from huggingface_hub import snapshot_download
from transformers import CLIPTextModel, CLIPTokenizer
from transformers.utils.logging import disable_progress_bar

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.models.pretrained import handle_download_errors

NETWORKS = {"text_encoder": CLIPTextModel, "vae": AutoencoderKL, "unet": UNet2DConditionModel}
COMPONENTS = ("scheduler", "tokenizer", *NETWORKS)
# SD-Turbo's repository also holds fp16 copies and a single-file checkpoint, which we do not need.
HUB_FILES = ["*/*.json", "*/*.txt", "*/*model.safetensors", "*/*model-*-of-*.safetensors"]


def load_backbone(backbone: str | Path) -> dict[str, Any]:
    """Return the five `COMPONENTS` by name."""
    disable_progress_bar()  # otherwise each load leaves one in the notebook
    with handle_backbone_errors(backbone):
        components = {
            "scheduler": DDPMScheduler.from_pretrained(backbone, subfolder="scheduler"),
            "tokenizer": CLIPTokenizer.from_pretrained(backbone, subfolder="tokenizer"),
        }
        for name, network in NETWORKS.items():
            components[name], info = network.from_pretrained(
                backbone, subfolder=name, dtype=torch.float32, output_loading_info=True
            )
            if info["missing_keys"]:  # which would be initialized at random
                raise ValueError(f"its {name} lacks the weight {min(info['missing_keys'])}")
    return components


def fetch_backbone(backbone: str | Path) -> None:
    """Download all the files of a backbone on the hub, or check that a directory is complete."""
    with handle_backbone_errors(backbone):
        if is_hub_name(backbone):
            snapshot_download(str(backbone), allow_patterns=HUB_FILES)


def is_hub_name(backbone: str | Path) -> bool:
    is_well_formed = isinstance(backbone, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", backbone)
    return bool(is_well_formed) and not Path(backbone).is_dir()


@contextmanager
def handle_backbone_errors(backbone: str | Path) -> Iterator[None]:
    """Attribute a failure to the download, or to the directory, whichever `backbone` names."""
    if is_hub_name(backbone):
        name = f"{backbone} (there is no such directory, so it is taken for a name on the hub)"
        with handle_download_errors(name, "stage 4's backbone"):
            yield
        return
    directory = Path(backbone)
    if not directory.is_dir():
        raise Sim2RealError(
            f"The backbone directory {directory} does not exist. Restore it, or give its current "
            "path with --backbone or in the profile's `turbo.backbone`."
        )
    try:
        for name in COMPONENTS:
            if not any((directory / name).glob("*config.json")):
                raise ValueError(f"it has no {name}/ with a configuration file")
            suffixes = {path.suffix for path in (directory / name).iterdir()}
            if name in NETWORKS and not suffixes & {".safetensors", ".bin"}:
                raise ValueError(f"its {name}/ has no weights file")
        yield
    except Exception as error:  # the libraries' parsers have no common base class
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Sim2RealError(
            f"The backbone directory {directory} is incomplete or corrupt: {cause}. It must hold "
            f"{'/, '.join(COMPONENTS)}/, as SD-Turbo's does."
        ) from error
