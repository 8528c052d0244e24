"""SD-Turbo's architecture at small width, for machines that cannot train the real one."""

from pathlib import Path
from string import ascii_lowercase

import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer
from transformers.utils.logging import disable_progress_bar

from sim2real_lib.models.backbone import COMPONENTS
from sim2real_lib.models.translator import Translator
from sim2real_lib.models.turbo import PROMPTS, encode_prompts

TEXT_WIDTH = 16
GROUP_COUNT = 4  # of each GroupNorm


class Miniature(Translator):
    """The five components of Stable Diffusion. As a translator, it only reconstructs its input."""

    size_multiple = 8
    prompts: Tensor
    alpha_bars: Tensor

    def __init__(self, vae_widths: tuple[int, ...], unet_widths: tuple[int, ...]) -> None:
        super().__init__(vae_widths=vae_widths, unet_widths=unet_widths)
        self.vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=vae_widths,
            layers_per_block=1,
            norm_num_groups=GROUP_COUNT,
            scaling_factor=1.0,  # pretraining keeps the latents near unit variance
        )
        self.unet = UNet2DConditionModel(
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            block_out_channels=unet_widths,
            layers_per_block=1,
            norm_num_groups=GROUP_COUNT,
            attention_head_dim=2,
            cross_attention_dim=TEXT_WIDTH,
            use_linear_projection=True,
        )
        self.scheduler = DDPMScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False
        )
        self.tokenizer, self.text_encoder = build_text_encoder(TEXT_WIDTH)
        prompts = encode_prompts(PROMPTS, self.tokenizer, self.text_encoder)
        self.register_buffer("prompts", prompts, persistent=False)
        self.register_buffer("alpha_bars", self.scheduler.alphas_cumprod.clone(), persistent=False)

    def translate(self, x: Tensor) -> Tensor:
        z = self.vae.encode(2 * x - 1).latent_dist.mean
        return (self.vae.decode(z).sample.clamp(-1, 1) + 1) / 2

    def save_pretrained(self, directory: Path) -> None:
        disable_progress_bar()  # otherwise each save leaves one in the notebook
        self.to(memory_format=torch.contiguous_format)
        for name in COMPONENTS:
            getattr(self, name).save_pretrained(directory / name)


def build_text_encoder(width: int) -> tuple[CLIPTokenizer, CLIPTextModel]:
    """Build a character-level tokenizer, and a frozen text encoder with random weights.

    It is not pretrained, but gives each prompt a distinct embedding, which suffices for two.
    """
    word_endings = [f"{letter}</w>" for letter in ascii_lowercase]
    tokens = ["!", *ascii_lowercase, *word_endings, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=77)
    config = CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return tokenizer, CLIPTextModel(config).eval().requires_grad_(False)
