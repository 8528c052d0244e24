"""Pixel formats. Each file is built from COLORS, which is then the expected result."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from sim2real_lib.images import IMAGE_SUFFIXES, ImageDecodeError, read_image

COLORS = np.random.default_rng(0).integers(0, 256, (10, 15, 3), np.uint8)
COLORS[0, 0] = 255
GRAY = COLORS[..., 0]
ORIENTATION, MAX_SAMPLE_VALUE = 274, 281  # TIFF tags
both_modes = pytest.mark.parametrize("pixels", [GRAY, COLORS], ids=["gray", "rgb"])


@pytest.fixture
def read_bytes(tmp_path):
    def read_pixels(data, *convert):
        (path := tmp_path / "image").write_bytes(data)
        return np.asarray(read_image(path, *convert))

    return read_pixels


def assert_equal_as_rgb(actual, expected):
    np.testing.assert_array_equal(actual, Image.fromarray(expected).convert("RGB"))


def rescale(pixels, bit_count):
    return np.rint(pixels * ((2**bit_count - 1) / 255)).astype(np.uint16)


def encode_png(samples, chunk=b""):
    data = imagecodecs.png_encode(samples)
    if not chunk:
        return data
    length, crc = struct.pack(">I", len(chunk) - 4), struct.pack(">I", zlib.crc32(chunk))
    return data[:33] + length + chunk + crc + data[33:]


def encode_tiff(samples, tags=(), **options):
    """`tags` are SHORT values, which go into a copy of the directory at the end of the file."""
    options.setdefault("photometric", "rgb" if samples.ndim == 3 else "minisblack")
    data = imagecodecs.tiff_encode(np.ascontiguousarray(samples), **options)
    if not tags:
        return data
    (offset,) = struct.unpack_from("<I", data, 4)
    (count,) = struct.unpack_from("<H", data, offset)
    entries = [data[offset + 2 + 12 * index :][:12] for index in range(count)]
    entries = {struct.unpack_from("<H", entry)[0]: entry for entry in entries}
    entries |= {tag: struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items()}
    directory = struct.pack("<H", len(entries)) + b"".join(map(entries.get, sorted(entries)))
    return data[:4] + struct.pack("<I", len(data)) + data[8:] + directory + bytes(4)


@pytest.mark.parametrize(
    ("name", "pixels"), [("a.png", COLORS), ("a.tif", COLORS), ("a.png", GRAY)]
)
def test_an_alpha_of_zero_everywhere_is_ignored(tmp_path, name, pixels):
    Image.fromarray(np.dstack([pixels, 0 * GRAY])).save(tmp_path / name)
    assert_equal_as_rgb(read_image(tmp_path / name), pixels)


def test_alpha_in_16_bits_or_premultiplied(read_bytes):
    rgba = np.dstack([COLORS, 0 * GRAY])
    assert_equal_as_rgb(read_bytes(encode_png(rescale(rgba, 16))), COLORS)
    assert_equal_as_rgb(read_bytes(encode_tiff(rgba, extrasample="assocalpha")), COLORS)
    rgba[:5, :, 3] = 255
    expected = COLORS * (rgba[..., 3:] > 0)
    assert_equal_as_rgb(read_bytes(encode_png(rescale(rgba, 16))), expected)
    data = encode_tiff(rescale(rgba, 12), bitspersample=12, extrasample="unassalpha")
    assert_equal_as_rgb(read_bytes(data), expected)


@both_modes
@pytest.mark.parametrize("bit_count", [10, 12, 14, 16])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "lzw", "bigtiff": True}])
def test_a_packed_tiff_is_scaled_by_its_bit_depth(read_bytes, pixels, bit_count, options):
    data = encode_tiff(rescale(pixels, bit_count), bitspersample=bit_count, **options)
    assert_equal_as_rgb(read_bytes(data), pixels)


def test_planes_inversion_and_orientation_apply_beyond_8_bits(read_bytes):
    samples = rescale(COLORS, 16)
    planar = encode_tiff(samples.transpose(2, 0, 1), planarconfig="separate")
    assert_equal_as_rgb(read_bytes(planar), COLORS)
    assert_equal_as_rgb(read_bytes(encode_tiff(~samples[..., 0], photometric="miniswhite")), GRAY)
    rotated, exif = np.rot90(samples).copy(), Image.Exif()
    exif[ORIENTATION] = 6
    assert_equal_as_rgb(read_bytes(encode_tiff(rotated, {ORIENTATION: 6})), COLORS)
    assert_equal_as_rgb(read_bytes(encode_png(rotated, b"eXIf" + exif.tobytes()[6:])), COLORS)


@both_modes
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14])
def test_fewer_bits_in_16_bit_samples_need_a_stated_range(read_bytes, pixels, bit_count):
    samples = rescale(pixels, bit_count)
    for data in (encode_png(samples), encode_tiff(samples)):
        with pytest.raises(ImageDecodeError, match=f"only {2**bit_count - 1:,} .*state its range"):
            read_bytes(data)
    sbit = b"sBIT" + bytes([bit_count]) * (3 if pixels.ndim == 3 else 1)
    for data in (
        encode_tiff(samples, {MAX_SAMPLE_VALUE: 2**bit_count - 1}),
        encode_png(samples, sbit),
        encode_png(samples << (16 - bit_count), sbit),  # as the PNG specification requires
    ):
        assert_equal_as_rgb(read_bytes(data), pixels)


def test_a_dark_png_with_sbit_is_not_brightened(read_bytes):
    samples = rescale(GRAY // 20, 12)
    for scaled in (samples << 4, samples << 4 | samples >> 8):
        assert_equal_as_rgb(read_bytes(encode_png(scaled, b"sBIT\x0c")), GRAY // 20)


def test_the_brightest_value_as_max_sample_value_is_no_range(read_bytes):
    samples = rescale(GRAY // 2, 16)
    data = encode_tiff(samples, {MAX_SAMPLE_VALUE: int(samples.max())})
    assert_equal_as_rgb(read_bytes(data), GRAY // 2)


@both_modes
@pytest.mark.parametrize("encode", [encode_png, encode_tiff])
@pytest.mark.parametrize("factor", [256, 257])
def test_8_bits_widened_to_16_are_read_however_dark(read_bytes, pixels, encode, factor):
    for expected in (pixels, pixels // 20, 0 * pixels):
        assert_equal_as_rgb(read_bytes(encode(expected.astype(np.uint16) * factor)), expected)


def test_label_and_depth_values_are_neither_scaled_nor_checked(read_bytes):
    ids = GRAY.astype(np.uint16)
    for data in (encode_png(ids), encode_tiff(ids), encode_tiff(ids, bitspersample=10)):
        np.testing.assert_array_equal(read_bytes(data, ImageOps.exif_transpose), ids)


def test_values_beyond_16_bits_are_refused(read_bytes):
    with pytest.raises(ImageDecodeError, match="outside 0 to 65535"):
        read_bytes(encode_tiff(GRAY.astype(np.int32) << 16))


@pytest.mark.parametrize("encode", [encode_png, encode_tiff])
def test_a_truncated_16_bit_file_is_a_decode_error(read_bytes, encode, recwarn):
    data = encode(rescale(COLORS, 16))
    for length in (4, 6, 40, len(data) // 2):
        with pytest.raises(ImageDecodeError):
            read_bytes(data[:length])


@pytest.mark.parametrize(
    ("name", "cause"), [("a.tif", "10 pages"), ("a.png", "animation"), ("a.webp", "animation")]
)
def test_a_file_of_several_images_is_refused(tmp_path, name, cause):
    first, *others = (Image.fromarray(np.roll(COLORS, shift, 0)) for shift in range(10))
    first.save(tmp_path / name, save_all=True, append_images=others)
    with pytest.raises(ImageDecodeError, match=f"{name}: .*{cause}"):
        read_image(tmp_path / name)


def test_previews_and_overviews_are_no_further_images(tmp_path, read_bytes):
    image = Image.fromarray(COLORS)
    image.save(tmp_path / "plain.jpg")
    image.save(tmp_path / "camera.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    np.testing.assert_array_equal(*(read_image(tmp_path / f"{n}.jpg") for n in ("camera", "plain")))
    overviews = [image.reduce(2), image.reduce(4)]
    image.copy().save(tmp_path / "pyramid.tif", save_all=True, append_images=overviews)
    assert_equal_as_rgb(read_image(tmp_path / "pyramid.tif"), COLORS)
    thumbnail = encode_tiff(COLORS[:9, :12], subfiletype=1)
    for samples in (COLORS, rescale(COLORS, 16)):
        assert_equal_as_rgb(read_bytes(encode_tiff(samples, appendto=thumbnail)), COLORS)


def test_ppm_is_an_image_format(read_bytes):
    assert ".ppm" in IMAGE_SUFFIXES
    assert_equal_as_rgb(read_bytes(b"P6\n15 10\n255\n" + COLORS.tobytes()), COLORS)
    samples = rescale(COLORS, 12).astype(">u2")
    assert_equal_as_rgb(read_bytes(b"P6\n15 10\n4095\n" + samples.tobytes()), COLORS)
