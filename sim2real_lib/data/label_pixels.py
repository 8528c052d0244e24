"""Decoding label images to ids and colors, before it is known which of them denote the classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageOps

from sim2real_lib.data.classes import LabelValue
from sim2real_lib.images import decode_images


@dataclass(frozen=True)
class LabelImage:
    """The views (H, W) of one image. A view is absent if the pixels cannot be read that way.

    "id" is the gray level, the red channel or the palette index. "gray" differs from it only for a
    palette image, whose indices a PNG optimizer reorders. "color" is 0xRRGGBB.
    """

    views: dict[str, np.ndarray]
    encoding: str  # as in LabelScheme


def convert_label_image(image: Any) -> Image.Image:
    """Apply the EXIF orientation, and keep the mode. Of 16-bit RGB, keep the first channel."""
    if image.format in ("JPEG", "MPO"):
        raise ValueError("JPEG compression alters class ids; save labels as PNG")
    if image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B"):
        # Pillow keeps only the high byte. SYNTHIA has the class in R, and the instance in G.
        ids = imagecodecs.png_decode(Path(image.filename).read_bytes())[..., 0]
        image = Image.fromarray(ids.astype(np.int32))
        image.info["encoding"] = "16-bit RGB"
        return image
    return ImageOps.exif_transpose(image)


def extract_views(image: Image.Image) -> LabelImage:
    if image.mode.startswith(("I", "F", "1")):
        ids = np.asarray(image).astype(int)
        return LabelImage({"id": ids, "gray": ids}, image.info.get("encoding", "gray"))
    red, green, blue, _ = np.moveaxis(np.asarray(image.convert("RGBA")).astype(int), -1, 0)
    views, encoding = {"color": red << 16 | green << 8 | blue}, "color"
    is_gray = np.array_equal(red, green) and np.array_equal(red, blue)
    if is_gray or not (green.any() or blue.any()):
        views, encoding = views | {"id": red, "gray": red}, "gray" if is_gray else "red"
    if image.mode == "P":
        views["id"] = np.asarray(image).astype(int)
    return LabelImage(views, encoding)


def decode_label_images(
    paths: Sequence[Path], size: tuple[int, int], callback: Callable[[int, LabelImage], object]
) -> None:
    """Call `callback(index, image)` with each image, resized to `size` = (H, W)."""

    def resize_label(index: int, image: Image.Image) -> None:
        callback(index, extract_views(image.resize(size[::-1], Image.Resampling.NEAREST)))

    decode_images(paths, resize_label, convert=convert_label_image)


def find_distinct_values(pixels: np.ndarray, view: str) -> tuple[list[LabelValue], np.ndarray]:
    """Return the distinct values of `pixels`, and each pixel's index into them."""
    numbers = np.unique(pixels)
    values = [f"#{number:06x}" if view == "color" else number for number in numbers.tolist()]
    return values, np.searchsorted(numbers, pixels)
