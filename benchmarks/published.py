"""The baseline: this library's modules, driven as the published code drives its own.

It has every optimization that the published code has: TF32, `cudnn.benchmark`, persistent loader
workers with pinned memory, and a host synchronization only when losses are logged. It runs eagerly
in fp32 and the default memory format, with unmerged adapters and PyTorch's default optimizers. It
decodes images in every epoch, and computes each method's metrics separately.
"""

import math
import os
import random
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.functional.image import peak_signal_noise_ratio
from torchmetrics.image.kid import KernelInceptionDistance
from torchvision.transforms.v2.functional import center_crop

from sim2real_lib.data.loaders import CENTER_CROP_PROBABILITY, Batch
from sim2real_lib.data.manifest import Split
from sim2real_lib.images import to_float, to_image, to_uint8
from sim2real_lib.inference.chunks import CODECS
from sim2real_lib.losses.adversarial import compute_adversarial_loss
from sim2real_lib.losses.cycle import CycleGAN
from sim2real_lib.losses.objective import LossSteps
from sim2real_lib.losses.pixel import compute_l1_loss
from sim2real_lib.metrics.kid import get_subset_size
from sim2real_lib.models.pretrained import LPIPS, Inception
from sim2real_lib.models.translator import Translator
from sim2real_lib.models.turbo import REAL, SYNTHETIC
from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.step import train_step

LOG_INTERVAL = 100  # steps between reads of the losses
type Size = tuple[int, int]


class AuthorsSchedule(CycleGAN):
    """The same terms in eight generator passes: three generator and two discriminator updates."""

    def __call__(self, x: Tensor, y: Tensor) -> LossSteps:
        G, F = partial(self.translator, to=REAL), partial(self.translator, to=SYNTHETIC)

        def compute_distance(output: Tensor, target: Tensor, l1: float, lpips: float) -> Tensor:
            perceptual = self.lpips([output], target).mean()
            return l1 * compute_l1_loss(output, target) + lpips * perceptual

        def compute_gan_loss(x: Tensor, y: Tensor, sign: int) -> Tensor:
            losses = [compute_adversarial_loss(sign * z) for z in self.discriminators(x, y)]
            return self.adversarial * torch.stack(losses).sum()

        cycle = partial(compute_distance, l1=self.cycle_l1, lpips=self.cycle_lpips)
        identity = partial(compute_distance, l1=self.identity_l1, lpips=self.identity_lpips)
        yield "translator", {"cycle": cycle(F(G(x)), x) + cycle(G(F(y)), y)}
        x_hat, y_hat = F(y), G(x)
        yield "translator", {"adversarial": compute_gan_loss(x_hat, y_hat, 1)}
        yield "translator", {"identity": identity(G(y), y) + identity(F(x), x)}
        yield "discriminators", {"fake": compute_gan_loss(x_hat.detach(), y_hat.detach(), -1) / 2}
        yield "discriminators", {"real": compute_gan_loss(x, y, 1) / 2}


def use_authors_schedule(recipe: Recipe) -> Recipe:
    assert isinstance(recipe.objective, CycleGAN)
    arguments = {field.name: getattr(recipe.objective, field.name) for field in fields(CycleGAN)}
    return replace(recipe, objective=AuthorsSchedule(**arguments))


def configure_backends() -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True


def move_network[Network: nn.Module](network: Network, device: torch.device) -> Network:
    return network.to(device).to(memory_format=torch.contiguous_format)


def prepare_recipe(recipe: Recipe, device: torch.device) -> Recipe:
    move_network(recipe.collect_networks(), device).train()
    for optimizer in recipe.optimizers.values():
        for group in optimizer.param_groups:
            group |= {"lr": float(group["lr"]), "fused": None, "capturable": False}
    return use_authors_schedule(recipe) if isinstance(recipe.objective, CycleGAN) else recipe


def read_tensor(path: Path, size: Size | None = None) -> Tensor:
    image = Image.open(path).convert("RGB")
    if size and image.size != size[::-1]:
        image = image.resize(size[::-1], Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@dataclass
class PairDataset(Dataset):
    """Decodes and resizes a pair. With a `crop`, it also crops and flips it at random."""

    split: Split
    size: Size
    crop: Size | None = None

    def __len__(self) -> int:
        return len(self.split.real)

    def __getitem__(self, index: int) -> list[Tensor]:
        pair = [read_tensor(frames[index].path, self.size) for frames in self.split]
        if self.crop:
            height, width = map(min, self.crop, self.size, strict=True)
            top, left = (
                random.randint(0, a - b) for a, b in zip(self.size, (height, width), strict=True)
            )
            pair = [pixels[:, top : top + height, left : left + width] for pixels in pair]
            if random.random() < 0.5:
                pair = [pixels.flip(-1) for pixels in pair]
        return [to_float(pixels).contiguous() for pixels in pair]


@dataclass
class ImageDataset(Dataset):
    paths: list[Path]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return to_float(read_tensor(self.paths[index])).contiguous()


def create_loader(dataset: Dataset, device: torch.device, **options: Any) -> DataLoader:
    """Workers get every core that the model does not need: none on a CPU, else all but one."""
    if device.type != "cpu" and (worker_count := (os.process_cpu_count() or 1) - 1):
        options |= {
            "num_workers": worker_count,
            "persistent_workers": True,
            "pin_memory": device.type == "cuda",
            # A forked worker does not spend seconds importing torch again.
            "multiprocessing_context": "fork" if sys.platform == "linux" else None,
        }
    return DataLoader(dataset, **options)


def move_batches(batches: Iterable[list[Tensor]], device: torch.device) -> Iterator[Batch]:
    for batch in batches:
        yield Batch(*(images.to(device, non_blocking=True) for images in batch))


def fit(
    recipe: Recipe, train: Split, val: Split, size: Size, device: torch.device, directory: Path
) -> list[tuple[int, float]]:
    """Train, validate and save. Return each checkpoint's step, and its seconds of training."""
    recipe, schedule = prepare_recipe(recipe, device), recipe.schedule
    assert schedule is not None
    train_size = recipe.frame_size or size
    crop = train_size if schedule.crop == "none" else schedule.crop
    load = partial(create_loader, device=device, batch_size=schedule.batch)
    train_loader = load(PairDataset(train, train_size, crop), shuffle=True)
    val_loader = load(PairDataset(val, size))
    center_size = getattr(recipe.loader, "keywords", {}).get("center_crop")
    compute_score: Any = compute_l1_loss
    if recipe.select_by == "lpips":
        compute_score = partial(move_network(LPIPS().model, device).eval(), normalize=True)

    step_count = schedule.count_steps(len(train.real))
    batches = move_batches(chain.from_iterable(repeat(train_loader)), device)
    step, best_score, history = 0, math.inf, []
    for index in range(1, schedule.checkpoints + 1):
        start_time = time.perf_counter()
        recipe.translator.train()
        stop = math.ceil(step_count * index / schedule.checkpoints)
        for batch in islice(batches, stop - step):
            if center_size and random.random() < CENTER_CROP_PROBABILITY:
                cropped_size = list(map(min, center_size, batch.x.shape[2:], strict=True))
                batch = Batch(*(center_crop(images, cropped_size) for images in batch))
            losses = train_step(recipe, batch)
            step += 1
            if step % LOG_INTERVAL == 0 or step == stop:
                torch.stack(list(losses.values())).tolist()
        history.append((step, time.perf_counter() - start_time))

        recipe.translator.eval()
        with torch.no_grad():
            pairs = move_batches(val_loader, device)
            scores = [compute_score(recipe.translator(x), y).mean() for x, y in pairs]
        if (score := torch.stack(scores).mean().item()) < best_score:
            best_score = score
            torch.save(recipe.translator.state_dict(), directory / "best.pt")
        optimizers = [optimizer.state_dict() for optimizer in recipe.optimizers.values()]
        torch.save([recipe.collect_networks().state_dict(), optimizers], directory / "last.pt")
    return history


@torch.no_grad()
def translate_pixels(translator: Translator, pixels: Tensor) -> Tensor:
    """Map uint8 (B, 3, H, W) on the host to the same."""
    return to_uint8(translator(to_float(pixels.to(translator.device)).contiguous())).cpu()


@torch.no_grad()
def translate_directory(translator: Translator, source: Path, target: Path) -> None:
    """The loader decodes ahead; the loop translates a frame and saves it with Pillow's defaults."""
    target.mkdir()
    paths, device = sorted(source.iterdir()), translator.device
    for path, x in zip(paths, create_loader(ImageDataset(paths), device), strict=True):
        (y,) = translator(x.to(device, non_blocking=True))
        to_image(to_uint8(y).cpu()).save(target / path.name)


def translate_video(translator: Translator, source: Path, target: Path) -> None:
    """Decode, translate and encode each frame in turn, with the library's codec settings."""
    codec, pixel_format, options = CODECS[target.suffix]
    with av.open(source) as reader, av.open(target, "w") as writer:
        input_stream = reader.streams.video[0]
        stream: Any = writer.add_stream(codec, input_stream.guessed_rate, dict(options))
        decoder, encoder = input_stream.codec_context, stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = decoder.width, decoder.height, pixel_format
        decoder.thread_type = encoder.thread_type = "AUTO"
        for frame in reader.decode(input_stream):
            pixels = torch.from_numpy(frame.to_ndarray(format="rgb24")).to(translator.device)
            with torch.no_grad():
                (y,) = translator(to_float(pixels.permute(2, 0, 1)[None]).contiguous())
            pixels = to_uint8(y).permute(1, 2, 0).contiguous().cpu()
            writer.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.numpy())))
        writer.mux(stream.encode())


class Metrics:
    """One pass of lpips and one torchmetrics KID for each method."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.batch_size = device, 4 if device.type == "cpu" else 32
        self.lpips = move_network(LPIPS().model, device).eval()
        self.inception = move_network(Inception("torchvision"), device)

    @torch.no_grad()
    def __call__(self, generated: Tensor, real: Tensor) -> dict[str, float]:
        generated, real = (pixels.to(self.device).contiguous() for pixels in (generated, real))
        with warnings.catch_warnings(action="ignore"):  # that KID keeps all features in memory
            kid = KernelInceptionDistance(self.inception, subset_size=get_subset_size(len(real)))
        distances = []
        for y_hat, y in zip(
            generated.split(self.batch_size), real.split(self.batch_size), strict=True
        ):
            distances.append(self.lpips(to_float(y_hat), to_float(y), normalize=True))
            kid.update(y_hat, real=False)
            kid.update(y, real=True)
        generated, real = to_float(generated), to_float(real)
        return {
            "l1": compute_l1_loss(generated, real).item(),
            "psnr": peak_signal_noise_ratio(generated, real, data_range=1.0).item(),
            "lpips": torch.cat(distances).mean().item(),
            "kid": kid.compute()[0].item(),
        }
