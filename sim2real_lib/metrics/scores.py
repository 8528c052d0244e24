"""L1, PSNR, LPIPS and KID of sets of generated frames against the real ones."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.images import to_float
from sim2real_lib.metrics.batches import (
    FrameSource,
    MetricTable,
    Translations,
    copy_to_device,
    get_batch_size,
    split_batch,
)
from sim2real_lib.metrics.kid import compute_kid, compute_subset_kid
from sim2real_lib.models.pretrained import LPIPS, Inception
from sim2real_lib.models.translator import Translator
from sim2real_lib.settings import InceptionWeights

METRICS = ("l1", "psnr", "lpips", "kid")
MAX_PSNR = 100.0  # a perfect match has infinite PSNR, which JSON cannot represent

# One row per frame of "l1", "mse", "lpips", "structure" and Inception's "features".
type PerImageMetrics = dict[str, Tensor]
type Scores = dict[str, float | None]


class Scorer:
    """Scores uint8 frames (N, 3, H, W) against one real set, whose features it computes once.

    It keeps per-image metrics and features, never frames. It calls `release_pages` after each
    batch, so that memory-mapped frames do not stay resident either.
    """

    def __init__(
        self,
        real: FrameSource,
        inception: InceptionWeights,
        device: torch.device,
        paired: bool = True,
        release_pages: Callable[[], None] | None = None,
    ) -> None:
        height, width = real.shape[2:]
        if min(height, width) < 16:
            raise Sim2RealError(
                f"LPIPS downsamples by 16, so height and width must be 16 or more, not "
                f"{height}x{width}."
            )
        self.real, self.inception_weights, self.device = real, inception, device
        self.paired, self.release_pages = paired, release_pages
        self.batch_size = get_batch_size((height, width), device)

    def __call__(
        self, generated: Mapping[str, FrameSource], metrics: Collection[str] = METRICS
    ) -> dict[str, Scores]:
        """Score each named set. Pairs always get L1 and PSNR; without pairs there is only KID."""
        per_image = self.measure_frames(generated, metrics)
        return {name: self.compute_scores(values) for name, values in per_image.items()}

    def score_translator(
        self, translator: Translator, synthetic: Tensor, metrics: Collection[str] = METRICS
    ) -> Scores:
        """Score the translations of `synthetic`. "structure" is their luminance correlation."""
        generated = {"generated": Translations(translator, synthetic, self.device)}
        (per_image,) = self.measure_frames(generated, metrics, synthetic).values()
        return self.compute_scores(per_image) | {"structure": per_image["structure"].mean().item()}

    @torch.no_grad()
    def measure_frames(
        self,
        generated: Mapping[str, FrameSource],
        metrics: Collection[str] = METRICS,
        synthetic: FrameSource | None = None,
    ) -> dict[str, PerImageMetrics]:
        """Read all sets in one pass, so that they share each real batch and its VGG features."""
        if min(frames.shape[0] for frames in [self.real, *generated.values()]) < 2:
            raise Sim2RealError("KID compares sets, so it needs at least two images on each side.")
        if not self.paired and len(generated) != 1:  # unpaired sets may differ in length
            return {
                name: self.measure_frames({name: frames}, metrics, synthetic)[name]
                for name, frames in generated.items()
            }
        tables = {name: MetricTable(frames.shape[0]) for name, frames in generated.items()}
        real, real_table = self.real if self.paired else None, MetricTable(self.real.shape[0])
        for x, y, *y_hats in self.iter_batches(synthetic, real, *generated.values()):
            rows = self.measure_batch(x, y, y_hats, metrics)
            for table, table_rows in zip(tables.values(), rows, strict=True):
                table.append_rows(table_rows)
            if "kid" in metrics and y is not None and "real_features" not in vars(self):
                real_table.append_rows({"features": self.run_inception(y)})
        if real_table.columns:
            self.real_features = real_table.columns["features"]
        return {name: table.columns for name, table in tables.items()}

    def measure_batch(
        self, x: Tensor | None, y: Tensor | None, y_hats: list[Tensor], metrics: Collection[str]
    ) -> list[PerImageMetrics]:
        """Compare each generated batch with synthetic `x` and real `y`, without a host sync."""
        rows = [{} if y is None else compute_pixel_errors(y_hat, y) for y_hat in y_hats]
        if "lpips" in metrics and y is not None:
            for row, distances in zip(rows, self.run_lpips(y_hats, y), strict=True):
                row["lpips"] = distances
        for row, y_hat in zip(rows, y_hats, strict=True):
            if "kid" in metrics:
                row["features"] = self.run_inception(y_hat)
            if x is not None:
                row["structure"] = compute_luminance_correlation(x, y_hat)
        return rows

    def iter_batches(self, *sources: FrameSource | None) -> Iterator[list[Any]]:
        """Yield a batch of each source on the device, or None for a source that is None."""
        frame_count = max(source.shape[0] for source in sources if source is not None)
        missing = [None] * math.ceil(frame_count / self.batch_size)
        iterables = (missing if s is None else s.split(self.batch_size) for s in sources)
        for batches in zip(*iterables, strict=True):
            yield [None if b is None else copy_to_device(b, self.device) for b in batches]
            if self.release_pages:
                self.release_pages()

    def compute_scores(self, per_image: PerImageMetrics) -> Scores:
        means = aggregate_metrics(per_image, np.ones((1, self.real.shape[0]), bool))
        scores: Scores = {metric: float(values[0]) for metric, values in means.items()}
        if "features" in per_image:
            scores["kid"], scores["kid_std"] = compute_kid(
                per_image["features"], self.real_features
            )
        return scores

    def score_subsets(
        self, per_image: PerImageMetrics, generated_masks: np.ndarray, real_masks: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Each metric on K subsets of the frames, given as boolean masks (K, N) and (K, M)."""
        features = per_image["features"], self.real_features
        distances = compute_subset_kid(*features, generated_masks, real_masks)
        return aggregate_metrics(per_image, generated_masks) | {"kid": distances}

    def extract_features(self, frames: FrameSource) -> Tensor:
        """Inception features, (N, 2048)."""
        table = MetricTable(frames.shape[0])
        for (batch,) in self.iter_batches(frames):
            table.append_rows({"features": self.run_inception(batch)})
        return table.columns["features"]

    @torch.no_grad()
    def run_lpips(self, y_hats: list[Tensor], y: Tensor) -> Tensor:
        chunks = zip(*(split_batch(to_float(batch)) for batch in [y, *y_hats]), strict=True)
        with enable_metric_precision(self.device):
            distances = [self.lpips(candidates, target) for target, *candidates in chunks]
        return torch.cat(distances, dim=1)

    @torch.no_grad()
    def run_inception(self, batch: Tensor) -> Tensor:
        with enable_metric_precision(self.device):
            features = self.inception(batch).float()
        return features.cpu() if features.is_mps else features  # KID needs float64, which MPS lacks

    @cached_property
    def real_features(self) -> Tensor:
        return self.extract_features(self.real)

    @cached_property
    def lpips(self) -> nn.Module:
        return LPIPS().to(self.device)

    @cached_property
    def inception(self) -> nn.Module:
        return Inception(self.inception_weights).to(self.device)


def enable_metric_precision(device: torch.device) -> AbstractContextManager:
    """On CUDA, convolve in fp16. It has the 10-bit mantissa of TF32, which is cuDNN's default."""
    return torch.autocast("cuda", torch.float16) if device.type == "cuda" else nullcontext()


def compute_pixel_errors(generated: Tensor, real: Tensor) -> PerImageMetrics:
    """Each frame's mean absolute and mean squared error, with uint8 values scaled to [0, 1]."""
    error = (generated.int() - real.int()).flatten(1)  # integer sums are exact on every device
    sums = torch.stack([error.abs().sum(1), error.square().sum(1)])
    absolute, squared = (sums.float() if sums.is_mps else sums.double()) / error.shape[1]
    return {"l1": absolute / 255, "mse": squared / 255**2}


def aggregate_metrics(per_image: PerImageMetrics, masks: np.ndarray) -> dict[str, np.ndarray]:
    """Average the paired metrics over each mask's frames. PSNR is that of the mean error."""
    means: dict[str, np.ndarray] = {
        name: masks @ per_image[name].cpu().double().numpy() / masks.sum(1)
        for name in ("l1", "mse", "lpips")
        if name in per_image
    }
    if "mse" in means:
        means["psnr"] = -10 * np.log10(means.pop("mse").clip(10 ** (-MAX_PSNR / 10)))
    return {metric: means[metric] for metric in METRICS if metric in means}


def compute_total_variation(frames: Tensor) -> float:
    """The mean of |Δ down| + |Δ right| over uint8 frames scaled to [0, 1]. Blur lowers it."""
    images = map(to_float, frames)
    total = sum((x.diff(dim=1).abs().sum() + x.diff(dim=2).abs().sum()).item() for x in images)
    return total / frames.numel()


def compute_luminance_correlation(synthetic: Tensor, generated: Tensor) -> Tensor:
    """Pearson's correlation of each frame's channel means, (B,). A constant frame gives 0."""
    luminances = (frames.float().mean(1).flatten(1) for frames in (synthetic, generated))
    a, b = (luminance - luminance.mean(1, keepdim=True) for luminance in luminances)
    norms = (a.square().sum(1) * b.square().sum(1)).sqrt()
    return ((a * b).sum(1) / norms).nan_to_num().clamp(-1, 1)
