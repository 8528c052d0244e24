"""The fingerprint entry of a tensor."""

import hashlib
import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

# A floating-point tensor is (shape and dtype, dot product with a fixed vector, norm).
type Entry = str | tuple[str, float, float]

CHUNK_SIZE = 2**16


def summarize_tensor(tensor: Tensor, is_exact: bool) -> Entry:
    """Hash the bytes. Unless `is_exact`, project finite floats instead, to allow a tolerance."""
    header = f"{list(tensor.shape)} {tensor.dtype}{' trainable' * tensor.requires_grad}"
    tensor = tensor.detach().cpu().to_dense()
    if tensor.is_floating_point() and not is_exact:
        dot_product, norm = project_tensor(tensor)
        if math.isfinite(norm):
            return header, dot_product, norm
    checksum = hashlib.sha256()
    for part in tensor if tensor.ndim > 3 else [tensor]:  # copies one frame at a time
        checksum.update(part.contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"{header} {checksum.hexdigest()[:16]}"


def project_tensor(tensor: Tensor) -> tuple[float, float]:
    """Return the dot product with a fixed vector whose entries are of order 1, and the norm."""
    vector, dot_product, squared_norm = build_projection_vector(), 0.0, 0.0
    for index, chunk in enumerate(tensor.flatten().split(CHUNK_SIZE)):
        chunk = chunk.double()
        dot_product += (vector[-1 - index % CHUNK_SIZE] * chunk @ vector[: len(chunk)]).item()
        squared_norm += (chunk @ chunk).item()
    return dot_product, math.sqrt(squared_norm)


@cache
def build_projection_vector() -> Tensor:
    """Pseudo-random values in ±[0.5, 1.5). NumPy keeps the stream of RandomState fixed."""
    values = torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, CHUNK_SIZE))
    return values + 0.5 * values.sign()
