"""Everything that `fit` needs in order to train one method."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sim2real_lib.data.loaders import PairedLoader
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.losses.objective import Objective
from sim2real_lib.models.translator import Translator
from sim2real_lib.settings import Schedule


@dataclass
class Recipe:
    method: str
    translator: Translator
    objective: Objective[Tensor, Tensor] | None = None  # a baseline has none, and takes no step
    optimizers: dict[str, Optimizer] = field(default_factory=dict)  # by the names that it yields
    schedule: Schedule | None = None
    select_by: str | None = None  # the val metric to minimize; None keeps the last checkpoint
    loader: Callable[..., PairedLoader] = PairedLoader
    max_grad_norm: float | None = None  # for each optimizer
    frame_size: tuple[int, int] | None = None  # of the training frames, if not the profile's

    def collect_networks(self) -> nn.ModuleDict:
        """Return the translator, and every other network or parameter that the objective holds."""
        networks = nn.ModuleDict({"translator": self.translator})
        for name, network in find_networks("", self.objective, {id(self.translator)}):
            name = name.replace(".", "_") or "objective"
            while hasattr(networks, name):  # such as "keys", or a name that is taken
                name += "_"
            networks[name] = network
        return networks

    def validate_optimizers(self) -> None:
        """Refuse a recipe in which a network was replaced in one field but not in another."""
        if getattr(self.objective, "translator", self.translator) is not self.translator:
            raise Sim2RealError(
                "The objective trains another translator than the recipe's. "
                "Set both recipe.translator and recipe.objective.translator."
            )
        optimized = {p for optimizer in self.optimizers.values() for p in get_parameters(optimizer)}
        for name, parameter in self.collect_networks().named_parameters():
            if parameter.requires_grad and parameter not in optimized:
                raise Sim2RealError(
                    f"No optimizer holds {name}, so it would never be updated. After replacing a "
                    "network or a layer, put a new optimizer for it in recipe.optimizers."
                )


def find_networks(name: str, value: Any, visited: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Search containers and attributes. The objective itself has the empty `name`."""
    if id(value) in visited or isinstance(value, type | Optimizer):
        return
    visited.add(id(value))
    members: Mapping[Any, Any] = {}
    if isinstance(value, nn.Parameter):
        yield name, nn.ParameterList([value])
    elif isinstance(value, nn.Module):
        if name or value._parameters or value._buffers:
            yield name, value
        if not name:
            members = value._modules | {k: v for k, v in vars(value).items() if k != "_parameters"}
    elif isinstance(value, Mapping):
        members = value
    elif isinstance(value, list | tuple):
        members = dict(enumerate(value))
    elif is_dataclass(value) or callable(value):  # such as an objective within the objective
        names = [f.name for f in fields(value)] if is_dataclass(value) else []
        members = {n: getattr(value, n) for n in names} | dict(getattr(value, "__dict__", {}))
    for key, member in members.items():
        yield from find_networks(f"{name}_{key}" if name else str(key), member, visited)


def get_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
