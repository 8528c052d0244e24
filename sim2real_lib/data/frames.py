"""The frame cache: every split decoded once, at the profile's size, into a memory-mapped file.

The file contains uint8 (N, H, W, 3) pixels in the order of `Manifest.paths`, followed by the
SHA-256 of each split. The hashes are verified whenever the file is opened.
"""

import hashlib
import logging
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from sim2real_lib.data.manifest import Manifest, Split
from sim2real_lib.data.pairing import verify_pairing
from sim2real_lib.files import acquire_lock, hash_files, remove_temporary_files, write_atomically
from sim2real_lib.fingerprint import compute_cache_key
from sim2real_lib.images import convert_to_rgb, decode_images, read_image, resize_image

logger = logging.getLogger(__name__)

MAX_RESIDENT_BYTES = 2**30  # the pages of a larger cache are released after each batch
MAX_DEVICE_FRACTION = 1 / 20  # of a GPU's memory
HASH_BYTES = 32
HASH_THREAD_COUNT = 8

type FrameCounts = list[tuple[int, int]]  # (synthetic, real) of each split


@dataclass(frozen=True)
class Frames:
    """One split. `synthetic` and `real` are uint8 (N, 3, H, W), with the same N if `paired`."""

    files: Split
    synthetic: Tensor
    real: Tensor
    content_hash: str  # of the decoded pixels and their shapes
    paired: bool = True
    native_size: tuple[int, int] = (0, 0)  # (H, W) of the first synthetic file before resizing
    mapping: mmap.mmap | None = None

    def __len__(self) -> int:
        return len(self.synthetic)

    def select_example_indices(self, count: int = 3) -> list[int]:
        """Return `count` evenly spaced indices, so that no result influences the examples."""
        frame_count = min(len(self.synthetic), len(self.real))
        return [frame_count * (2 * index + 1) // (2 * count) for index in range(count)]

    def release_pages(self) -> None:
        """Drop a large cache's pages from this process. The OS page cache may keep them."""
        if self.mapping and len(self.mapping) > MAX_RESIDENT_BYTES:
            self.mapping.madvise(mmap.MADV_DONTNEED)

    def cache_on_device(self, device: torch.device) -> Self:
        """Copy the pixels to a CUDA `device` if they fit MAX_DEVICE_FRACTION; else return self."""
        if device.type != "cuda":
            return self
        _, total_bytes = torch.cuda.mem_get_info(device)
        if self.synthetic.nbytes + self.real.nbytes > MAX_DEVICE_FRACTION * total_bytes:
            return self
        return replace(self, synthetic=self.synthetic.to(device), real=self.real.to(device))


def load_frames(
    manifest: Manifest, size: tuple[int, int], cache_directory: Path
) -> dict[str, Frames]:
    """Decode every split now, so that a corrupt image is reported before training starts."""
    counts = [(len(split.synthetic), len(split.real)) for split in manifest.splits.values()]
    key = compute_cache_key(
        (write_cache, convert_to_rgb),
        (hash_files(manifest.paths), counts, size),
        (manifest.paired, manifest.is_pairing_declared),  # verify_pairing runs only on a rebuild
    )
    path = cache_directory / f"frames-{key}.rgb"
    # The mapping stays valid if another process removes the file after the lock is released.
    with acquire_lock(cache_directory, f"preparing the frame cache in {cache_directory}"):
        remove_temporary_files(cache_directory, "frames-*")
        if not (hashes := read_verified_hashes(path, counts, size)):
            for stale_path in cache_directory.glob("frames-*"):
                stale_path.unlink()
            with write_atomically(path) as temporary_path:
                hashes = write_cache(temporary_path, manifest.paths, counts, size)
                verify_pairing(manifest)
        with path.open("rb") as file:
            byte_count = count_pixel_bytes(counts, size)
            mapping = mmap.mmap(file.fileno(), byte_count, access=mmap.ACCESS_COPY)
    pixels = torch.frombuffer(mapping, dtype=torch.uint8).view(-1, *size, 3).permute(0, 3, 1, 2)
    domains = iter(pixels.split([count for split_counts in counts for count in split_counts]))
    return {
        name: Frames(
            files=split,
            synthetic=next(domains),
            real=next(domains),
            content_hash=content_hash.hex()[:16],
            paired=manifest.paired,
            native_size=read_image(split.synthetic[0].path).size[::-1],
            mapping=mapping,
        )
        for (name, split), content_hash in zip(manifest.splits.items(), hashes, strict=True)
    }


def count_pixel_bytes(counts: FrameCounts, size: tuple[int, int]) -> int:
    return sum(map(sum, counts)) * size[0] * size[1] * 3


def write_cache(
    path: Path, image_paths: list[Path], counts: FrameCounts, size: tuple[int, int]
) -> list[bytes]:
    """Decode `image_paths` into `path`, and return the hash of each split."""
    lock = threading.Lock()
    # Plain writes: on a full disk, a write through a memory mapping raises SIGBUS.
    with path.open("wb") as file:

        def write_frame(index: int, image: Image.Image) -> None:
            pixels = resize_image(image, size)
            with lock:
                file.seek(index * pixels.nbytes)
                file.write(pixels.data)

        decode_images(image_paths, write_frame)
    hashes = hash_splits(path, counts, size)
    with path.open("ab") as file:
        file.writelines(hashes)
    return hashes


def read_verified_hashes(path: Path, counts: FrameCounts, size: tuple[int, int]) -> list[bytes]:
    """Return the hash of each split, or [] if the cache is missing or corrupt (then removed)."""
    if not path.exists():
        return []
    pixel_bytes = count_pixel_bytes(counts, size)
    expected_bytes, actual_bytes = pixel_bytes + HASH_BYTES * len(counts), path.stat().st_size
    if actual_bytes != expected_bytes:
        cause = f"it has {actual_bytes:,} bytes, expected {expected_bytes:,}"
    else:
        hashes = hash_splits(path, counts, size)
        with path.open("rb") as file:
            file.seek(pixel_bytes)
            if file.read() == b"".join(hashes):
                return hashes
        cause = "its pixels do not match the stored checksums"
    logger.warning("The frame cache %s is corrupt (%s), so it is rebuilt.", path, cause)
    path.unlink(missing_ok=True)
    return []


def hash_splits(path: Path, counts: FrameCounts, size: tuple[int, int]) -> list[bytes]:
    """Hash each split's shapes and pixels, with at most HASH_THREAD_COUNT frames in memory."""
    height, width = size
    frame_bytes = height * width * 3
    offsets = range(0, count_pixel_bytes(counts, size), frame_bytes)
    with path.open("rb") as file, ThreadPoolExecutor(HASH_THREAD_COUNT) as executor:

        def hash_frame(offset: int) -> bytes:
            return hashlib.sha256(os.pread(file.fileno(), frame_bytes, offset)).digest()

        frame_hashes = executor.map(hash_frame, offsets, buffersize=4 * HASH_THREAD_COUNT)
        return [
            hashlib.sha256(
                f"{synthetic_count} {real_count} {height} {width}".encode()
                + b"".join(islice(frame_hashes, synthetic_count + real_count))
            ).digest()
            for synthetic_count, real_count in counts
        ]
