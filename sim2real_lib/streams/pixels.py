"""What an image's pixels say: a camera's frame, or a map of labels, depth, normals or flow."""

from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import imagecodecs
import numpy as np
from PIL import Image

from sim2real_lib.images import ImageDecodeError, read_image

# "flat" is an untextured rendering, or a label map that JPEG or interpolation has blurred.
# "blank" has one color, and "empty" one value in a pixel format that color frames do not have.
type Content = Literal[
    "color", "gray", "flat", "labels", "depth", "other", "blank", "empty", "unreadable"
]

ROW_COUNT = 32  # at full resolution, because downsampling would blend a label map's colors
MAX_CLASS_COUNT = 64
DOMINANT_COLOR_COUNT = 12
COLORMAPS = "JET TURBO VIRIDIS MAGMA INFERNO PLASMA CIVIDIS PARULA RAINBOW HSV"


class Appearance(NamedTuple):
    content: Content
    texture: float = 0  # the typical second difference, relative to the image's contrast
    saturation: float = 0


def inspect_image(path: Path) -> Appearance:
    try:
        pixels = read_values(path)
    except ImageDecodeError:
        return Appearance("unreadable")
    if min(pixels.shape[:2]) < 8:
        return Appearance("blank")
    indices = np.unique(np.linspace(1, len(pixels) - 2, ROW_COUNT).astype(int))
    rows = np.atleast_3d(pixels)[indices + np.arange(-1, 2)[:, None]]
    # The last byte of a float32 distance, which TartanAir stores as alpha, is about 64.
    if rows.dtype.kind == "f" or (
        rows.shape[3] == 4 and np.isin(rows[..., 3], range(60, 71)).all()
    ):
        return Appearance("depth")
    rows = np.broadcast_to(rows[..., :3].astype(np.int32), (*rows.shape[:3], 3))
    content, row = classify_rows(rows), rows[1]
    if content == "blank":
        return Appearance("blank" if pixels.dtype == np.uint8 and pixels.ndim == 3 else "empty")
    texture = np.quantile(measure_curvature(rows), 0.6) / (1 + row.std((0, 1)).max())
    return Appearance(content, texture, (np.ptp(row, axis=-1) / (16 + row.max(-1))).mean())


def measure_curvature(rows: np.ndarray) -> np.ndarray:
    """Return the largest second difference at each pixel of the middle rows."""
    horizontal, vertical = np.diff(rows[1], 2, axis=1), np.diff(rows, 2, axis=0)[0, :, 1:-1]
    return np.maximum(np.abs(horizontal), np.abs(vertical)).max(-1)


def read_values(path: Path) -> np.ndarray:
    """Return (H, W) or (H, W, 3 or 4), without scaling 16-bit values: class ids are small."""
    image = read_image(path, Image.Image.copy)
    with path.open("rb") as file:
        header = file.read(26)
    if header.startswith(b"\x89PNG") and header[24] == 16 and image.mode != "I;16":
        values = imagecodecs.png_decode(path.read_bytes())  # Pillow keeps only the high byte
        return values[..., 0] if values.shape[2] == 2 else values
    return np.asarray(image.convert("RGB") if image.mode in ("P", "PA", "LA", "CMYK") else image)


def classify_rows(rows: np.ndarray) -> Content:
    """`rows` is (3, N, W, 3): N rows of an image, between the rows above and below them."""
    codes = rows[1:] @ np.array([2**32, 2**16, 1])
    is_constant = codes[0, :, 1:] == codes[0, :, :-1]
    is_interior = is_constant & (codes[0] == codes[1])[:, 1:]
    color_count, constant_fraction = len(np.unique(codes[0])), is_constant.mean()
    if color_count == 1:
        return "blank"
    if (peak := rows.max()) > 255:
        rows = rows * (255 / peak)
    _, row, below = rows
    steps = np.abs(np.diff(row, axis=1))
    edge_steps = steps.max(-1)[~is_constant]
    small_step_fraction = (edge_steps <= 8).mean() if edge_steps.size else 1
    chroma = np.ptp(row, axis=-1)

    if chroma.max() <= 2:
        smooth_fraction = (measure_curvature(rows) <= 2).mean()
        if constant_fraction >= 0.75 and color_count <= MAX_CLASS_COUNT:
            return "labels" if is_interior.mean() >= 0.5 else "depth"
        is_smooth = smooth_fraction >= (0.75 if small_step_fraction >= 0.6 else 0.9)
        return "depth" if is_smooth and (steps < 1).mean() >= 0.7 else "gray"

    if constant_fraction >= 0.75:
        # Anti-aliasing gives a rendering's edges colors that no region has.
        edge_codes, region_codes = codes[0, :, 1:][~is_constant], codes[0, :, 1:][is_interior]
        is_aliased = np.isin(edge_codes, region_codes).sum() >= 0.75 * edge_codes.size
        is_piecewise_constant = constant_fraction >= 0.95 or small_step_fraction < 0.02
        if color_count <= MAX_CLASS_COUNT or (is_aliased and is_piecewise_constant):
            return "labels"
    # One number in three bytes, as CARLA stores depth: the low byte is noise, the high one smooth.
    variation = steps.mean((0, 1)) + np.abs(below - row).mean((0, 1))
    if variation.max() >= 10 * max(1, variation.min()):
        return "depth"
    colors = row.reshape(-1, 3)[:: 1 + chroma.size // 509].astype(np.float32)
    if np.quantile(chroma, 0.75) >= 40:
        if is_colormapped(colors):
            return "depth"
        if is_vector_field(colors):
            return "other"
    is_flat = constant_fraction >= 0.3 and edge_steps.max(initial=0) >= 64
    return "flat" if is_flat and measure_dominant_fraction(colors) >= 0.87 else "color"


def is_colormapped(colors: np.ndarray) -> bool:
    """Whether the (N, 3) `colors` lie along one of the usual colormaps, in RGB or BGR order."""
    for table in load_colormaps():
        # A few colors suffice to reject a table.
        if measure_distances(colors[::32], table).min(1).mean() <= 16:
            distances = measure_distances(colors, table)
            if np.quantile(distances.min(1), 0.85) <= 12 and distances.argmin(1).std() >= 12:
                return True
    return False


@cache
def load_colormaps() -> list[np.ndarray]:
    import cv2

    ramp = np.arange(256, dtype=np.uint8)[None]
    tables = [cv2.applyColorMap(ramp, getattr(cv2, f"COLORMAP_{n}")) for n in COLORMAPS.split()]
    return [table[0, :, ::step].astype(np.float32) for table in tables for step in (1, -1)]


def is_vector_field(colors: np.ndarray) -> bool:
    """Whether `colors` are unit normals, or optical flow on Middlebury's full-brightness wheel."""
    lengths = np.linalg.norm(colors / 127.5 - 1, axis=1)
    is_unit = np.abs(lengths - 1) < 0.02
    is_background = (lengths < 0.02) | (colors.max(1) == 0)
    is_normals = is_unit.mean() >= 0.4 and (is_unit | is_background).mean() >= 0.9
    return bool(is_normals or (colors.max(1) == 255).mean() >= 0.98)


def measure_dominant_fraction(colors: np.ndarray) -> float:
    """Return the fraction of `colors` near the DOMINANT_COLOR_COUNT most frequent ones."""
    is_near, count = measure_distances(colors, colors) <= 6, 0
    for _ in range(DOMINANT_COLOR_COUNT):
        members = is_near[is_near.sum(1).argmax()].copy()
        count += members.sum()
        is_near[:, members] = False
    return count / len(colors)


def measure_distances(colors: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the (N, M) largest channel differences."""
    return np.abs(colors.T[:, :, None] - references.T[:, None]).max(0)
