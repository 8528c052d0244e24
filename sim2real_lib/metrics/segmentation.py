"""Semantic segmentation metrics: confusion matrices and mIoU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_confusion_matrix

from sim2real_lib.data.classes import CLASSES, IGNORED
from sim2real_lib.images import to_float
from sim2real_lib.metrics.intervals import Estimate


@torch.no_grad()
def predict_labels(segmenter: nn.Module, frames: Tensor) -> Tensor:
    """Each pixel's most likely class (N, H, W), for uint8 frames (N, 3, H, W)."""
    device = next(segmenter.parameters()).device
    batches = (segmenter(to_float(batch.to(device))) for batch in frames.split(4))
    return torch.cat([logits.max(1).indices.byte().cpu() for logits in batches])


def compute_confusion_matrices(
    predictions: Tensor, labels: Tensor, class_count: int = len(CLASSES)
) -> Tensor:
    """Each frame's pixel counts (N, C, C), by true class (rows) and predicted class (columns)."""
    return torch.stack(
        [
            multiclass_confusion_matrix(prediction.long(), label.long(), class_count, None, IGNORED)
            for prediction, label in zip(predictions, labels, strict=True)
        ]
    )


def compute_miou(confusion: Tensor) -> Tensor:
    """Intersection over union in percent, averaged over the classes that occur in the labels."""
    intersection, label_counts = confusion.diagonal(0, -2, -1).double(), confusion.sum(-1)
    union = label_counts + confusion.sum(-2) - intersection
    return 100 * (intersection / union).where(label_counts > 0, torch.nan).nanmean(-1)


def estimate_miou(matrices_by_seed: Sequence[Tensor], masks: np.ndarray) -> Estimate:
    """Sum each seed's confusion matrices over the frames of each jackknife mask, then take mIoU."""
    weights, matrices = torch.from_numpy(masks).double(), torch.stack([*matrices_by_seed]).double()
    return Estimate(compute_miou(torch.einsum("kn,snab->skab", weights, matrices)).numpy())
