"""One training step, and the preparation of a recipe for a device."""

import torch
from torch import Tensor, nn

from sim2real_lib.data.loaders import Batch
from sim2real_lib.devices import enable_autocast
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.losses.objective import LossSteps
from sim2real_lib.models.translator import copy_sharing_frozen_weights
from sim2real_lib.training.distributed import reduce_mean, shard_batch
from sim2real_lib.training.recipe import Recipe, get_parameters


def train_step(
    recipe: Recipe, batch: Batch, dtype: torch.dtype = torch.float32, fraction: float = 1
) -> dict[str, Tensor]:
    """Make the objective's updates on one batch. Return the losses, keyed "optimizer.term".

    With several processes, this one holds a `fraction` of the global batch.
    """
    assert recipe.objective is not None
    losses: dict[str, Tensor] = {}
    for name, terms in iterate_with_autocast(recipe.objective(*batch), dtype, batch[0].device):
        optimizer = recipe.optimizers[name]
        optimizer.zero_grad()
        # Naming the inputs skips the gradients of the other optimizers' weights.
        weights = [weight for weight in get_parameters(optimizer) if weight.requires_grad]
        torch.stack(list(terms.values())).sum().backward(inputs=weights)
        reduce_mean(get_gradients(weights, name), fraction)
        if recipe.max_grad_norm:
            nn.utils.clip_grad_norm_(weights, recipe.max_grad_norm)
        optimizer.step()
        losses |= {f"{name}.{key}": term.detach().float() for key, term in terms.items()}
    reduce_mean(list(losses.values()), fraction)
    return losses


class EagerStep:
    """Maps a global batch to this process's update, and returns the losses."""

    def __init__(self, recipe: Recipe, dtype: torch.dtype) -> None:
        self.recipe, self.dtype = recipe, dtype

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        shard, fraction = shard_batch(batch)
        return train_step(self.recipe, shard, self.dtype, fraction)

    def release_memory(self) -> None:
        """Free the gradients before validation."""
        for optimizer in self.recipe.optimizers.values():
            optimizer.zero_grad()


def get_gradients(weights: list[nn.Parameter], optimizer_name: str) -> list[Tensor]:
    if gradients := [weight.grad for weight in weights if weight.grad is not None]:
        return gradients
    raise Sim2RealError(
        f"The loss for the optimizer {optimizer_name!r} depends on none of its parameters. "
        "The objective must hold its networks as attributes, not in globals or closures."
    )


def iterate_with_autocast(steps: LossSteps, dtype: torch.dtype, device: torch.device) -> LossSteps:
    """Run the objective's own code in `dtype`, but not the updates between its yields."""
    while True:
        with enable_autocast(dtype, device):
            step = next(steps, None)
        if step is None:
            return
        yield step


def prepare_recipe(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Recipe:
    """Return a copy of `recipe` on `device`, in the fastest form in which it can be trained."""
    recipe = copy_sharing_frozen_weights(recipe, recipe.collect_networks())
    recipe.translator.optimize_for_training()
    networks = recipe.collect_networks().train()
    for layer in networks.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            for weight in layer.parameters(recurse=False):
                if not weight.requires_grad:  # otherwise each pass would save a cast copy of it
                    weight.data = weight.data.to(device).to(dtype)
    networks.to(device).to(memory_format=torch.channels_last)
    for optimizer in recipe.optimizers.values():
        for group in optimizer.param_groups:
            # A CUDA graph would keep a Python float, or a step count on the host, as a constant.
            group["lr"] = torch.tensor(float(group["lr"]), device=device)
            if "capturable" in group:
                group["capturable"] = device.type == "cuda"
        optimizer.load_state_dict(optimizer.state_dict())  # moves any state to the device
    torch.backends.cudnn.benchmark = True  # batches have few shapes, so the search pays off
    return recipe
