"""Reading state dicts in the file format of PyTorch before 1.6, without running their code.

Such a file is five pickles (magic number, version, platform, the state dict, its storage keys),
followed by each storage as an 8-byte element count and the raw elements.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor


class StateDictUnpickler(pickle.Unpickler):
    """Resolves only the names that a state dict needs. Its tensors are views of `storages`."""

    def __init__(self, file: BinaryIO, storages: dict[str, Tensor]) -> None:
        super().__init__(file)
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch", "FloatStorage":
                return torch.float32
            case "torch", "LongStorage":
                return torch.int64
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda data, offset, size, stride, *_: data.as_strided(size, stride, offset)
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a state dict")

    def persistent_load(self, storage_id: Any) -> Tensor:
        _, dtype, key, _, element_count, *_ = storage_id
        return self.storages.setdefault(key, torch.empty(element_count, dtype=dtype))


def read_legacy_state_dict(path: Path) -> dict[str, Tensor]:
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        *_, state, keys = [StateDictUnpickler(file, storages).load() for _ in range(5)]
        for key in keys:
            file.read(8)
            if file.readinto(storages[key].numpy().data.cast("B")) != storages[key].nbytes:
                raise EOFError(f"{path} is truncated")
    return state
