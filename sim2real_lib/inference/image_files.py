"""Reading and writing the image files of `translate`.

PNG coding limits the frame rate on a GPU. imagecodecs (libpng with zlib-ng) decodes twice and
encodes four times as fast as Pillow, and releases the GIL for a whole image.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import Image, ImageOps

from sim2real_lib.files import write_atomically
from sim2real_lib.images import IMAGE_SUFFIXES, MAX_PIXELS, ImageDecodeError, read_image

TAG_KEY = "sim2real"
TAG_PATTERN = re.compile(rb"sim2real[\0 ]([0-9a-f-]{16,33})")
TAG_RANGE = 512  # a tag lies within this many bytes of a file's start or end
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{}"/>'
ALPHA_SUFFIXES = ".png", ".tif", ".tiff", ".webp"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PREFIX = PNG_SIGNATURE + b"\0\0\0\x0dIHDR"
PNG_HEADER_SIZE = 33  # the signature and the IHDR chunk
PNG_TRAILER = b"IEND\xaeB`\x82"
TRAILERS = {".png": PNG_TRAILER, ".jpg": b"\xff\xd9", ".jpeg": b"\xff\xd9"}
PNG_RGB, PNG_RGBA = 2, 6  # colour types
# Chunks that cannot specify an orientation, a transparent colour or an animation.
PLAIN_CHUNK_TYPES = b"IHDR IDAT IEND bKGD cHRM gAMA pHYs sRGB tIME".split()
ORIENTATION_KEYWORDS = b"exif", b"Raw profile", b"XML:"  # of text chunks that Pillow reads


class Tag(NamedTuple):
    """What every output records in its metadata: hashes of the input's bytes and of the model."""

    source_hash: str
    model_hash: str


class PixelFormat(NamedTuple):
    """What a copy of a dataset retains of each frame, apart from its colors."""

    alpha: np.ndarray | None = None  # uint8 (H, W)
    is_16_bit_png: bool = False


def read_tag(path: Path) -> Tag | None:
    """Return None unless `path` is a translation."""
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return None
    with path.open("rb") as file:
        data = file.read(TAG_RANGE)
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAG_RANGE))
        match = TAG_PATTERN.search(data + file.read())
    if not match:
        return None
    source_hash, _, model_hash = match[1].decode().partition("-")
    return Tag(source_hash, model_hash)


def is_complete(path: Path) -> bool:
    """Whether the translation at `path` is not truncated."""
    if trailer := TRAILERS.get(path.suffix.lower()):
        with path.open("rb") as file:
            file.seek(-len(trailer), os.SEEK_END)
            return file.read() == trailer
    with suppress(ImageDecodeError):
        return bool(read_image(path))
    return False


def count_pixels(path: Path) -> int:
    """Read the header alone. Return 0 for a file that cannot be opened."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return image.width * image.height
    return 0


def read_frame(path: Path, keep_format: bool = False) -> tuple[np.ndarray, PixelFormat]:
    """Return the pixels of `read_image(path)`, as uint8 (H, W, 3)."""
    if path.suffix.lower() == ".png":
        # After any error, `read_image` decides whether the file is corrupt, and reports it.
        with suppress(OSError, ValueError, struct.error, imagecodecs.PngError):
            if is_plain_png(data := path.read_bytes()):
                pixels = imagecodecs.png_decode(data)
                alpha = pixels[..., 3].copy() if pixels.shape[2] == 4 else None
                if alpha is None or alpha.min() == 255 or not alpha.any():
                    pixel_format = PixelFormat(alpha if keep_format else None)
                    return np.ascontiguousarray(pixels[..., :3]), pixel_format
    pixels = np.array(read_image(path))
    return pixels, read_pixel_format(path) if keep_format else PixelFormat()


def read_pixel_format(path: Path) -> PixelFormat:
    with suppress(OSError), Image.open(path) as image:  # Pillow cannot open every readable TIFF
        is_16_bit_png = image.format == "PNG" and ";16" in str(image.tile)
        if image.mode != "RGBA" or path.suffix.lower() not in ALPHA_SUFFIXES:
            return PixelFormat(None, is_16_bit_png)
        return PixelFormat(np.asarray(ImageOps.exif_transpose(image))[..., 3], is_16_bit_png)
    return PixelFormat()


def is_plain_png(data: bytes) -> bool:
    """Whether `data` is a complete 8-bit RGB or RGBA PNG whose metadata does not affect pixels."""
    if not (data.startswith(PNG_PREFIX) and data.endswith(PNG_TRAILER)):
        return False
    width, height, depth, color_type, interlace = struct.unpack_from(">IIBBxxB", data, 16)
    if width * height > MAX_PIXELS or depth != 8 or color_type not in (PNG_RGB, PNG_RGBA):
        return False
    return not interlace and all(
        chunk_type in PLAIN_CHUNK_TYPES
        or (chunk_type == b"tEXt" and not data.startswith(ORIENTATION_KEYWORDS, offset))
        for chunk_type, offset in iter_png_chunks(data)
    )


def iter_png_chunks(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's type and the offset of its payload."""
    offset = len(PNG_SIGNATURE)
    while offset < len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        yield chunk_type, offset + 8
        offset += length + 12  # length, type, payload, CRC


def write_image(
    pixels: np.ndarray, path: Path, tag: Tag, pixel_format: PixelFormat | None = None
) -> None:
    """Write the format that the suffix of `path` names. Only JPEG is lossy."""
    alpha, is_16_bit_png = pixel_format or PixelFormat()
    pixels = pixels if alpha is None else np.dstack([pixels, alpha])
    text = f"{TAG_KEY} {'-'.join(tag)}"
    with write_atomically(path) as temporary_path:
        match path.suffix.lower():
            case ".png":
                pixels = pixels * np.uint16(257) if is_16_bit_png else pixels
                temporary_path.write_bytes(encode_png(pixels, "-".join(tag)))
            case ".jpg" | ".jpeg":
                Image.fromarray(pixels).save(
                    temporary_path, quality=95, subsampling=0, comment=text
                )
            case ".webp":
                options = {"lossless": True, "exact": True, "xmp": XMP.format(text).encode()}
                Image.fromarray(pixels).save(temporary_path, None, **options)
            case ".tif" | ".tiff":
                Image.fromarray(pixels).save(temporary_path, software=text)
            case ".ppm":
                header = f"P6\n# {text}\n{pixels.shape[1]} {pixels.shape[0]}\n255\n"
                temporary_path.write_bytes(header.encode() + pixels.tobytes())
            case _:  # BMP has no metadata, but its header states where the pixels end
                with temporary_path.open("wb") as file:
                    Image.fromarray(pixels).save(file, "BMP")
                    file.write(text.encode())


def encode_png(pixels: np.ndarray, text: str) -> bytes:
    # Photographs have few long matches, so run-length encoding with one fixed filter costs little
    # space compared with a search for matches and for each row's best filter.
    pixels, png = np.ascontiguousarray(pixels), imagecodecs.PNG
    data = imagecodecs.png_encode(pixels, 1, strategy=png.STRATEGY.RLE, filter=png.FILTER.PAETH)
    chunk = f"tEXt{TAG_KEY}\0{text}".encode("latin-1")
    length, crc = struct.pack(">I", len(chunk) - 4), struct.pack(">I", zlib.crc32(chunk))
    return b"".join(
        [data[:PNG_HEADER_SIZE], length, chunk, crc, memoryview(data)[PNG_HEADER_SIZE:]]
    )
