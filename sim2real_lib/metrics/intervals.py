"""95% confidence intervals over seeds and over blocks of frames.

Blocks are resampled with the jackknife: the split is scored again without each block in turn.
Unlike the bootstrap it repeats no frame, which would bias KID, and it keeps its coverage with few
blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit  # the quantile function of Student's t

from sim2real_lib.data.splits import MIN_BLOCK_COUNT


@dataclass(frozen=True)
class Estimate:
    """Scores (seeds, 1 + blocks): on all frames, and then without each block in turn."""

    scores: np.ndarray

    def __sub__(self, other: Estimate) -> Estimate:
        """The paired difference: both omit the same block, so a scene's difficulty cancels."""
        return Estimate(self.scores - other.scores)

    @property
    def mean(self) -> float:
        return float(self.scores[:, 0].mean())

    @property
    def block_count(self) -> int:
        return self.scores.shape[1] - 1

    @property
    def margin(self) -> float | None:
        """Half the interval's width, or None if a score is undefined without some block."""
        by_seed, by_block = self.scores[:, 0], self.scores[:, 1:].mean(0)
        seed_count, block_count = len(by_seed), len(by_block)
        if block_count < 2 or not np.isfinite(self.scores).all():
            return None
        # Each component is a variance and its degrees of freedom.
        components = [((block_count - 1) * by_block.var(), block_count - 1)]
        if seed_count > 1:
            components.append((by_seed.var(ddof=1) / seed_count, seed_count - 1))
        # A separate Student's t quantile for each component is conservative, as few seeds require.
        squares = (stdtrit(df, 0.975) ** 2 * variance for variance, df in components)
        return float(np.sqrt(sum(squares)))


def compute_pairwise_margins(
    estimates: Mapping[str, Estimate],
) -> dict[str, dict[str, float | None]]:
    """The margin of each difference a - b. With too few blocks there is none to be significant."""
    return {
        a: {b: (estimate - other).margin for b, other in estimates.items() if b != a}
        for a, estimate in estimates.items()
        if estimate.block_count >= MIN_BLOCK_COUNT
    }


def to_confidence_interval(value: float, margin: float | None) -> tuple[float, float] | None:
    return None if margin is None else (value - margin, value + margin)
