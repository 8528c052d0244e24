"""Data parallelism. With one process, these functions do nothing.

DistributedDataParallel expects one forward and one backward pass of one network in each step, and
our objectives make several. So we all-reduce the gradients ourselves.
"""

from collections.abc import Iterable

import torch
from accelerate.utils import broadcast, reduce
from torch import Tensor

from sim2real_lib.data.loaders import Batch
from sim2real_lib.devices import get_distributed_state


def shard_batch(batch: Batch) -> tuple[Batch, float]:
    """Return this rank's samples, and their fraction of the batch."""
    state = get_distributed_state()
    shard = slice(state.process_index, None, state.num_processes)
    fraction = len(batch[0][shard]) / len(batch[0])
    # If the batch is smaller than `num_processes`, an empty rank uses one sample with weight 0, so
    # that it still joins the all-reduce.
    return Batch(*(tensor[shard if fraction else slice(1)] for tensor in batch)), fraction


def reduce_mean(tensors: list[Tensor], fraction: float) -> None:
    """Replace each tensor by its mean over the global batch, in one all-reduce."""
    if get_distributed_state().num_processes > 1:
        total = reduce(fraction * torch.cat([tensor.flatten() for tensor in tensors]), "sum")
        for tensor, part in zip(tensors, total.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with the main process's."""
    if get_distributed_state().num_processes > 1:
        for tensor in tensors:
            tensor.copy_(broadcast(tensor.contiguous()))
