"""Decoding and resizing image files, and converting between uint8 and float.

Every file is decoded to upright 8-bit RGB. This module does not import torch at run time.
"""

import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import imagecodecs
import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from sim2real_lib.errors import Sim2RealError

if TYPE_CHECKING:
    from torch import Tensor

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm"})
MAX_PIXELS = 64_000_000  # an 8K frame has 33 million
MAX_DECODER_THREADS = 16
MAX_SENSOR_BITS = 14  # cameras store 10 to 14 bits, unscaled, in 16-bit samples
# The values of three TIFF tags: NewSubfileType, PhotometricInterpretation and ExtraSamples.
REDUCED_OR_MASK = 0b101
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2
PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA = (1,), (2,)

type ImageConverter = Callable[[Image.Image], Image.Image]
type TiffPage = TiffImagePlugin.ImageFileDirectory_v2


class ImageDecodeError(Sim2RealError):
    """One unreadable image. The message has the form `path: cause`."""


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, scale 16-bit values to 8, and composite alpha onto black."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grayscale, which convert() would clip
        image = scale_samples(np.asarray(image))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox():  # Unreal Engine records an alpha of 0 everywhere
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return image.convert("RGB")


def read_image(path: Path, convert: ImageConverter = convert_to_rgb) -> Image.Image:
    """Decode the whole file, so that a truncated one raises ImageDecodeError here.

    Any other `convert` is for label and depth maps: it receives grayscale values unscaled.
    """
    is_color = convert is convert_to_rgb
    try:
        with path.open("rb") as file:
            is_tiff = file.read(4) in TiffImagePlugin.PREFIXES
            page_index, page = select_tiff_page(file) if is_tiff else (0, None)
            if page is not None and requires_libtiff(page, is_color):
                return convert(decode_tiff(path.read_bytes(), page_index, page, is_color))
        with Image.open(path) as image:
            check_pixel_count(*image.size)
            if is_tiff:
                image.seek(page_index)
            # The further images of an MPO, which is a camera's JPEG, are previews.
            elif image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it is an animation; save each frame as a file of its own")
            if is_color and image.format == "PNG" and ";16" in str(image.tile):
                return convert(decode_16_bit_png(path.read_bytes(), image))
            return convert(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageDecodeError(f"{path}: it exceeds the limit of {MAX_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, RuntimeError) as error:
        raise ImageDecodeError(f"{path}: {error}") from error  # imagecodecs raises RuntimeErrors


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def scale_samples(samples: np.ndarray, max_value: int | None = None) -> Image.Image:
    """Scale integer (H, W) or (H, W, C) `samples` to 8 bits. A last even channel is alpha.

    `max_value` is white, if the file states it. Otherwise it is 65535, unless that is ambiguous.
    """
    samples = np.atleast_3d(samples)
    colors, alpha = np.split(samples, [3 if samples.shape[2] > 2 else 1], axis=2)
    if samples.min() < 0 or samples.max() >= 2**16:
        raise ValueError("its values are outside 0 to 65535; save it with 8 or 16 unsigned bits")
    if max_value is None:
        max_value, peak = 2**16 - 1, int(colors.max())
        # 8-bit values are widened to 16 bits by a factor of 257 or 256.
        if peak < 2**MAX_SENSOR_BITS and (colors % 257).any() and (colors % 256).any():
            raise ValueError(
                f"its 16-bit samples reach only {peak:,} of 65,535 and it does not state its "
                "range, so it may hold 10-bit, 12-bit or 14-bit data, or be very dark; scale it "
                "to the full 16-bit range, or save it with 8 bits"
            )
    max_alpha = max_value if alpha.max(initial=0) <= max_value else 2**16 - 1
    channels = [
        (values.astype(np.uint32) << 8) // (limit + 1)
        for values, limit in [(colors, max_value), (alpha, max_alpha)]
    ]
    pixels = np.dstack(channels).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def decode_16_bit_png(data: bytes, source: Image.Image) -> Image.Image:
    """Pillow would keep only the high byte of 16-bit RGB, and it does not read sBIT."""
    orientation = source.getexif().get(Tag.Orientation, 1)
    samples, max_value = np.atleast_3d(imagecodecs.png_decode(data)), None
    if bit_count := read_significant_bits(data):
        # The specification requires samples scaled to 16 bits, but some cameras only add sBIT.
        colors = samples[..., : 3 if samples.shape[2] > 2 else 1]
        original, low_bits = np.divmod(colors, 2 ** (16 - bit_count))
        is_scaled = (
            colors.max() >= 2**bit_count
            or not low_bits.any()
            or np.abs(original * (65535 / (2**bit_count - 1)) - colors).max() <= 1
        )
        max_value = 2 ** (16 if is_scaled else bit_count) - 1
    image = scale_samples(samples, max_value)
    image.getexif()[Tag.Orientation] = orientation
    return image


def read_significant_bits(png: bytes) -> int:
    """Return the first channel's value in the sBIT chunk, or 0 if there is no valid one."""
    offset = 8  # the signature
    while True:
        length, chunk_type, value = struct.unpack_from(">I4sB", png, offset)
        if chunk_type in (b"sBIT", b"IDAT"):
            return value if chunk_type == b"sBIT" and value <= 16 else 0
        offset += length + 12  # length, type, payload, CRC


def select_tiff_page(file: BinaryIO) -> tuple[int, TiffPage]:
    """Return the index and the tags of the only page that is no thumbnail, overview or mask."""
    file.seek(0)
    header = file.read(16)
    header = header if 43 in header[2:4] else header[:8]  # 43 is BigTIFF's version number
    pages: dict[int, TiffPage] = {}
    offset = TiffImagePlugin.ImageFileDirectory_v2(header).next
    while offset and offset not in pages:
        page = pages[offset] = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(offset)
        page.load(file)
        offset = page.next
    sizes = {
        index: (page.get(Tag.ImageWidth, 0), page.get(Tag.ImageLength, 0))
        for index, page in enumerate(pages.values())
        if not page.get(Tag.NewSubfileType, 0) & REDUCED_OR_MASK or len(pages) == 1
    }
    if not sizes or (0, 0) in sizes.values():
        raise ValueError("its TIFF directory is corrupt or truncated")
    index = max(sizes, key=sizes.__getitem__)
    width, height = sizes[index]
    # Not every writer flags its overviews, whose sides are at most half as long, rounded up.
    if sum(2 * w > width + 1 or 2 * h > height + 1 for w, h in sizes.values()) > 1:
        raise ValueError(f"it has {len(sizes)} pages; save each page as a file of its own")
    check_pixel_count(width, height)
    return index, list(pages.values())[index]


def requires_libtiff(page: TiffPage, is_color: bool) -> bool:
    """Whether Pillow would refuse `page`, drop its low bytes, or divide by an alpha of 0."""
    bit_count = page.get(Tag.BitsPerSample, (1,))[0]
    is_premultiplied = page.get(Tag.ExtraSamples) == PREMULTIPLIED_ALPHA
    return (
        page.get(Tag.PhotometricInterpretation) in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB)
        and page.get(Tag.SampleFormat, (1,))[0] == 1  # unsigned integers
        and (8 < bit_count < 16 or (is_color and (bit_count == 16 or is_premultiplied)))
    )


def decode_tiff(data: bytes, page_index: int, page: TiffPage, is_color: bool) -> Image.Image:
    samples = imagecodecs.tiff_decode(data, index=page_index)
    if samples.ndim == 2 and not is_color:
        return Image.fromarray(samples)
    if samples.ndim == 3 and page.get(Tag.PlanarConfiguration) == 2:
        samples = np.moveaxis(samples, 0, -1)
    photometric, bit_count = page[Tag.PhotometricInterpretation], page[Tag.BitsPerSample][0]
    # Premultiplied colours are already composited onto black.
    has_alpha = page.get(Tag.ExtraSamples) == STRAIGHT_ALPHA
    samples = np.atleast_3d(samples)[..., : (3 if photometric == RGB else 1) + has_alpha]
    max_value = 2**bit_count - 1 if bit_count < 16 else None
    # MaxSampleValue may also be the brightest pixel's value, which is no range.
    stated_value = max(page.get(Tag.MaxSampleValue, (0,)))
    colors = samples[..., : 3 if photometric == RGB else 1]
    if stated_value >= max(255, colors.max()) and (stated_value + 1).bit_count() == 1:
        max_value = min(stated_value, 2**bit_count - 1)
    image = scale_samples(samples, max_value)
    if photometric == WHITE_IS_ZERO:
        image = ImageOps.invert(image.convert("L"))
    image.getexif()[Tag.Orientation] = page.get(Tag.Orientation, 1)
    return image


def resize_image(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Return uint8 (H, W, 3) for `size` = (H, W), using Pillow's antialiased bicubic filter."""
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))


def decode_images(
    paths: Sequence[Path],
    callback: Callable[[int, Image.Image], object],
    convert: ImageConverter = convert_to_rgb,
) -> None:
    """Call `callback(index, image)` in worker threads. One error lists every unreadable file."""

    def decode_image(index: int) -> ImageDecodeError | None:
        try:
            callback(index, read_image(paths[index], convert))
        except ImageDecodeError as error:
            return error
        return None

    thread_count = min(MAX_DECODER_THREADS, 2 * (os.process_cpu_count() or 1))
    with ThreadPoolExecutor(thread_count) as executor:
        results = executor.map(decode_image, range(len(paths)), buffersize=2 * thread_count)
        raise_decode_errors([error for error in results if error])


def raise_decode_errors(errors: Sequence[ImageDecodeError], *remarks: str) -> None:
    """Raise one Sim2RealError that lists `errors`, followed by `remarks`, if there are any."""
    if errors:
        heading = "These images are corrupt or unreadable. Replace or remove them:"
        raise Sim2RealError("\n".join([heading, *(f"  {error}" for error in errors), *remarks]))


def read_resized_images(paths: Sequence[Path], size: tuple[int, int]) -> np.ndarray:
    """Return uint8 (N, H, W, 3)."""
    pixels = np.empty((len(paths), *size, 3), np.uint8)
    decode_images(paths, lambda index, image: np.copyto(pixels[index], resize_image(image, size)))
    return pixels


def to_float(pixels: Tensor) -> Tensor:
    """Convert uint8 in [0, 255] to float32 in [0, 1]."""
    return pixels.float() / 255


def to_uint8(images: Tensor) -> Tensor:
    """Convert floats in [0, 1] to uint8, clamping values outside that range."""
    return (images.clamp(0, 1) * 255).round().byte()


def to_image(pixels: Tensor) -> Image.Image:
    """Convert a uint8 (3, H, W) CPU tensor to a Pillow image."""
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())
