"""The interface between a method's losses and the training loop."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

type LossSteps = Iterator[tuple[str, dict[str, Tensor]]]


class Objective[*Inputs](Protocol):
    """Yield `(optimizer_name, loss_terms)` for each optimizer update on one batch, in update order.

    The inputs are synthetic x and real y, (B, 3, H, W) in [0, 1]. After each yield, `train_step`
    steps that optimizer on the sum of the terms. The networks are the objective's attributes.

    To run as a CUDA graph, an objective reads no tensor's value on the host (`.item()`, `if`,
    `print`), draws random numbers on the device, and keeps its state in buffers.
    """

    def __call__(self, *batch: *Inputs) -> LossSteps: ...
