"""The Kernel Inception Distance (Bińkowski et al., 2018), computed in float64."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

SUBSET_COUNT = 100
SUBSETS_PER_BATCH = 20  # 33 MB of features from each set
TILE_SIZE = 1024  # rows and columns of the kernel matrix that are held at once


def get_subset_size(frame_count: int) -> int:
    """Three quarters of the set, so that subsets differ; the estimator needs at least two."""
    return max(2, min(100, 3 * frame_count // 4))


def compute_kernel(a: Tensor, b: Tensor) -> Tensor:
    """k(a, b) = (a·b / d + 1)³ between features (..., N, d) and (..., M, d), as (..., N, M)."""
    return (a @ b.mT / a.shape[-1] + 1) ** 3


def compute_mmd(generated: Tensor, real: Tensor) -> Tensor:
    """The unbiased estimate of MMD² for each of K pairs of subsets (K, m, d)."""
    m = real.shape[1]
    within = compute_kernel(generated, generated) + compute_kernel(real, real)
    within.diagonal(dim1=1, dim2=2).zero_()  # a frame is not compared with itself
    return within.sum((1, 2)) / (m * (m - 1)) - 2 * compute_kernel(generated, real).mean((1, 2))


def compute_kid(generated: Tensor, real: Tensor) -> tuple[float, float | None]:
    """The mean and std of MMD² over 100 seeded subsets of features (N, d) and (M, d).

    Two frames have only one subset, so their std is None.
    """
    size = get_subset_size(min(len(generated), len(real)))
    rng = torch.Generator().manual_seed(0)
    indices = torch.empty(SUBSET_COUNT, 2, size, dtype=torch.long)
    for subset, (domain, features) in product(indices, enumerate([real, generated])):
        subset[domain] = torch.randperm(len(features), generator=rng)[:size]
    estimates = torch.cat(
        [
            compute_mmd(generated[batch[:, 1]].double(), real[batch[:, 0]].double())
            for batch in indices.to(real.device).split(SUBSETS_PER_BATCH)
        ]
    )
    has_variance = size < max(len(generated), len(real))
    return estimates.mean().item(), estimates.std(correction=0).item() if has_variance else None


def compute_subset_kid(
    generated: Tensor, real: Tensor, generated_masks: np.ndarray, real_masks: np.ndarray
) -> np.ndarray:
    """MMD² on all frames of K subsets, given as masks (K, N) and (K, M). NaN for a single frame."""
    g, r = (torch.tensor(m, device=real.device).double() for m in (generated_masks, real_masks))
    within_generated = compute_mean_kernel(generated, g, generated, g, exclude_diagonal=True)
    within_real = compute_mean_kernel(real, r, real, r, exclude_diagonal=True)
    between = compute_mean_kernel(generated, g, real, r)
    return (within_generated + within_real - 2 * between).cpu().numpy()


def compute_mean_kernel(
    a: Tensor, a_masks: Tensor, b: Tensor, b_masks: Tensor, exclude_diagonal: bool = False
) -> Tensor:
    """The mean of k(a_i, b_j) over each subset, (K,), summed tile by tile in constant memory."""
    totals = a_masks.new_zeros(len(a_masks))
    for i, j in product(range(0, len(a), TILE_SIZE), range(0, len(b), TILE_SIZE)):
        rows, columns = slice(i, i + TILE_SIZE), slice(j, j + TILE_SIZE)
        kernel = compute_kernel(a[rows].double(), b[columns].double())
        if exclude_diagonal and i == j:
            kernel.fill_diagonal_(0)
        totals += (a_masks[:, rows] @ kernel * b_masks[:, columns]).sum(1)
    return totals / (a_masks.sum(1) * (b_masks.sum(1) - int(exclude_diagonal)))
