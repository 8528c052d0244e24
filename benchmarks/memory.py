"""The memory of a training step, counted at full size on fake tensors, without computing it."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from sim2real_lib.training.recipe import Recipe
from sim2real_lib.training.step import iterate_with_autocast, prepare_recipe


def count_gigabytes(tensors: Iterable[Tensor]) -> float:
    """Views of one storage count once."""
    storages = {tensor.untyped_storage()._cdata: tensor.untyped_storage() for tensor in tensors}
    return sum(storage.nbytes() for storage in storages.values()) / 1e9


def count_step_memory(
    recipe: Recipe, size: tuple[int, int], dtype: torch.dtype
) -> dict[str, float]:
    """Return gigabytes by kind. No saved tensor is freed, so those of all updates are summed."""
    cpu = torch.device("cpu")
    recipe = prepare_recipe(recipe, cpu, dtype)
    networks = recipe.collect_networks()
    weights = [*networks.parameters(), *networks.buffers()]
    saved: list[Tensor] = []
    assert recipe.objective is not None and recipe.schedule is not None
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        x, y = torch.empty(2, recipe.schedule.batch, 3, *size)
        with saved_tensors_hooks(saved.append, lambda _: x):
            list(iterate_with_autocast(recipe.objective(x, y), dtype, cpu))
    # A saved view of a weight shares the storage of the weight's fake tensor.
    aliases = [*weights, *map(mode.from_tensor, weights)]
    trainable = count_gigabytes(weight for weight in weights if weight.requires_grad)
    parts = {
        "weights": count_gigabytes(weights),
        "gradients": trainable,
        "optimizer": 2 * trainable,  # AdamW's two moments
        "saved_tensors": count_gigabytes([*saved, *aliases]) - count_gigabytes(aliases),
    }
    saved.clear()  # the autograd graph holds this list, in a cycle that the collector cannot see
    return parts | {"total": sum(parts.values())}
