"""The concurrent pipeline of `translate`: batches, CUDA graphs, PNG coding and bounded buffers."""

import copy
import io
import logging
import struct
import zlib

import av
import numpy as np
import pytest
import torch
from conftest import save_noise
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from sim2real_lib.images import ImageDecodeError, read_image
from sim2real_lib.inference import batching, chunks, directory, image_files, translate_image
from sim2real_lib.inference.batching import choose_batch_size, choose_concurrency, translate_stream
from sim2real_lib.inference.directory import translate_directory
from sim2real_lib.inference.model import translate_pixels
from sim2real_lib.inference.video import translate_video
from sim2real_lib.models import graphed
from sim2real_lib.models.graphed import GraphedTranslator, translate_batch
from sim2real_lib.models.realtime import Realtime
from sim2real_lib.models.translator import Identity, Translator
from sim2real_lib.models.unet import UNet

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
MIXED_SIZES = [(48, 32)] * 7 + [(17, 9), (48, 32), (33, 70), (33, 70)]


class Invert(Translator):
    """Records its batch sizes, and runs out of memory above `max_batch_size`."""

    def __init__(self, max_batch_size=100):
        super().__init__()
        self.batch_sizes, self.max_batch_size = [], max_batch_size
        self.register_buffer("white", torch.ones(()))

    def translate(self, x):
        if len(x) > self.max_batch_size:
            raise torch.OutOfMemoryError
        self.batch_sizes.append(len(x))
        return self.white - x


def create_noise(width, height, seed=0, channel_count=3):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channel_count), np.uint8)


def create_batch(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=CUDA)


def build_realtime():
    torch.manual_seed(0)
    translator = Realtime(4)
    torch.nn.init.normal_(translator.head.weight, std=0.05)  # it is initialized to zero
    return translator.deployed()


def get_max_error(actual, expected):
    return np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max()


@pytest.mark.parametrize(
    ("max_batch_size", "expected_sizes"), [(4, [4, 3, 1, 1, 2]), (3, [2, 2, 2, 1, 1, 1, 2])]
)
def test_batches_keep_the_order_and_are_halved_on_out_of_memory(
    monkeypatch, max_batch_size, expected_sizes
):
    monkeypatch.setattr(batching, "choose_batch_size", lambda *arguments: 4)
    frames = [create_noise(*size, seed) for seed, size in enumerate(MIXED_SIZES)]
    translator = Invert(max_batch_size)
    tags, outputs = zip(
        *translate_stream(translator, torch.float32, enumerate(frames)), strict=True
    )
    assert translator.batch_sizes == expected_sizes and tags == tuple(range(len(frames)))
    for output, frame in zip(outputs, frames, strict=True):
        assert np.array_equal(output, 255 - frame)


def test_out_of_memory_on_a_single_frame_is_raised():
    with pytest.raises(torch.OutOfMemoryError):
        list(translate_stream(Invert(0), torch.float32, [(0, create_noise(8, 8))]))


def test_batch_size_is_bounded_by_pixel_count_and_model_size():
    small, large = Identity(), Identity()
    large.weight = torch.nn.Parameter(torch.empty(10**9, device="meta"))
    sizes = [(32, 48), (375, 1242), (1080, 1920), (2160, 3840)]
    assert [choose_batch_size(small, CUDA, *size) for size in sizes] == [16, 4, 1, 1]
    assert choose_batch_size(small, CPU, 32, 48) == 1
    assert choose_batch_size(large, CUDA, 375, 1242) == 1
    large.working_size = 256, 384
    assert choose_batch_size(large, CUDA, 375, 1242) == 2


def test_buffers_shrink_for_large_frames(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    assert choose_concurrency(CUDA, 1920 * 1080) == (16, 32)
    assert choose_concurrency(CUDA, 7680 * 4320) == (5, 5)
    assert choose_concurrency(CUDA, 10**9) == (1, 1)


def test_directory_is_read_only_a_bounded_distance_ahead_of_the_writes(tmp_path, monkeypatch):
    for index in range(40):
        save_noise(tmp_path / "in" / f"{index}.png", index)
    distances = []

    def read_frame(path, keep_format):
        distances.append(int(path.stem) - len(list(tmp_path.glob("out/[0-9]*.png"))))
        return image_files.read_frame(path)

    monkeypatch.setattr(directory, "read_frame", read_frame)
    monkeypatch.setattr(directory, "choose_concurrency", lambda *arguments: (2, 3))
    translate_directory(Identity(), "key", tmp_path / "in", tmp_path / "out")
    assert len(distances) == 40 and max(distances) <= 2 * 3 + 1


@pytest.mark.parametrize("working_size", [None, (16, 32)])
def test_cpu_pixels_are_identical_alone_and_in_a_directory(tmp_path, working_size):
    translator = build_realtime()
    translator.working_size = working_size
    for index, size in enumerate(MIXED_SIZES):
        save_noise(tmp_path / "in" / f"{index}.png", index, size)
    translate_directory(translator, "key", tmp_path / "in", tmp_path / "out")
    for path in (tmp_path / "in").iterdir():
        expected = translate_image(translator, path)
        assert np.array_equal(Image.open(tmp_path / "out" / path.name), expected)


def encode_chunk(chunk_type, payload):
    crc = zlib.crc32(chunk_type + payload)
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", crc)


def encode_with_pillow(pixels, mode=None, **options):
    Image.fromarray(pixels).convert(mode).save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


def test_png_fast_path_matches_the_image_reader(tmp_path):
    rgb, rgba = create_noise(7, 5), create_noise(7, 5, channel_count=4)
    plain, exif, text = encode_with_pillow(rgb), Image.Exif(), PngInfo()
    exif[0x0112] = 6
    text.add_text("Raw profile type exif", f"\nexif\n0\n{exif.tobytes().hex()}")
    plain_files = [
        plain,
        encode_with_pillow(rgb, "RGBA"),
        encode_with_pillow(rgba),
        plain[:33] + encode_chunk(b"gAMA", struct.pack(">I", 100_000)) + plain[33:],
        plain[:33] + encode_chunk(b"tEXt", b"Software\0simulator") + plain[33:],
    ]
    other_files = [
        encode_with_pillow(rgb, "L"),
        encode_with_pillow(rgb, "P"),
        encode_with_pillow(rgb, transparency=tuple(rgb[0, 0].tolist())),
        encode_with_pillow(rgb, exif=exif),
        encode_with_pillow(rgb, pnginfo=text),
        plain[:-12] + encode_chunk(b"eXIf", exif.tobytes()[6:]) + plain[-12:],
    ]
    for data in plain_files + other_files:
        assert image_files.is_plain_png(data) == (data in plain_files)
        (path := tmp_path / "a.png").write_bytes(data)
        assert np.array_equal(image_files.read_frame(path)[0], read_image(path))


def test_png_with_corrupt_pixel_data_is_a_decode_error(tmp_path):
    data = encode_with_pillow(create_noise(48, 32))
    for corrupt in (data[:41] + bytes(100) + data[141:], data[:500] + data[-12:], data[:500]):
        (tmp_path / "a.png").write_bytes(corrupt)
        with pytest.raises(ImageDecodeError, match=r"a\.png"):
            image_files.read_frame(tmp_path / "a.png")


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (1, 4), (641, 479)])
def test_written_png_is_valid_lossless_and_stores_its_source_hash(tmp_path, size):
    tag = image_files.Tag("0123456789abcdef", "fedcba9876543210")
    image_files.write_image(pixels := create_noise(*size), path := tmp_path / "a.png", tag)
    Image.open(path).verify()
    assert np.array_equal(Image.open(path), pixels)
    assert Image.open(path).info["sim2real"] == "-".join(tag) and image_files.read_tag(path) == tag


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["realtime", "unet", "transformer", "turbo"])
def test_graph_replay_matches_eager_execution(backbone, method, dtype):
    from sim2real_lib.models.transformer import TransformerUNet
    from sim2real_lib.models.turbo import Turbo

    builders = {
        "realtime": build_realtime,
        "unet": lambda: UNet(4),
        "transformer": lambda: TransformerUNet(4),
        "turbo": lambda: Turbo(backbone, 4, 4),
    }
    translator = builders[method]().deployed().to(CUDA)
    translator.working_size = None if method == "realtime" else (32, 48)
    graphed_translator = GraphedTranslator(translator, dtype)
    # The two graphs share a memory pool, and are replayed in alternating order.
    batches = [create_batch(*shape) for shape in [(2, 3, 45, 70), (1, 3, 32, 48)] * 5]
    outputs = [graphed_translator(batch) for batch in batches]
    assert len(graphed_translator.graphs) == 2
    for batch, output in zip(batches, outputs, strict=True):
        assert get_max_error(output.cpu(), translate_batch(translator, batch, dtype).cpu()) <= 1


@pytest.mark.gpu
def test_graph_cache_is_bounded_and_skips_shapes_that_occur_once():
    graphed_translator = GraphedTranslator(Invert().to(CUDA))
    graphed_translator(create_batch(1, 3, 5, 5))
    assert not graphed_translator.graphs
    for width in [*range(8, 16), 8, 15]:
        for _ in range(4):
            batch = create_batch(1, 3, 8, width)
            assert torch.equal(graphed_translator(batch), 255 - batch)
    assert len(graphed_translator.graphs) == graphed.MAX_GRAPH_COUNT


@pytest.mark.gpu
def test_translator_that_synchronizes_runs_eagerly_and_logs_why(caplog, monkeypatch):
    class SubtractFromMax(Translator):
        def translate(self, x):
            return x.max().item() - x

    monkeypatch.setattr(graphed.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(graphed.logger, "propagate", False)
    caplog.set_level(logging.INFO, graphed.logger.name)
    graphed_translator = GraphedTranslator(SubtractFromMax())
    for divisor in range(1, 6):
        batch = create_batch(1, 3, 8, 8) // divisor
        assert torch.equal(graphed_translator(batch), batch.max() - batch)
    assert caplog.text.count("without CUDA graphs") == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
def test_cuda_directory_of_mixed_sizes_matches_the_cpu(tmp_path):
    translator = build_realtime()
    for index, size in enumerate([(1242, 375)] * 23 + MIXED_SIZES + [(64, 48)] * 70):
        save_noise(tmp_path / "in" / f"{index}.png", index, size)
    translate_directory(copy.deepcopy(translator).to(CUDA), "", tmp_path / "in", tmp_path / "out")
    for path in (tmp_path / "in").iterdir():
        expected = translate_image(translator, path)
        assert get_max_error(Image.open(tmp_path / "out" / path.name), expected) <= 1


@pytest.mark.gpu
def test_cuda_video_matches_the_cpu(tmp_path):
    translator = build_realtime()
    with av.open(tmp_path / "in.mp4", "w") as container:
        stream = container.add_stream("libx264", 25)
        stream.codec_context.width, stream.codec_context.height = 96, 64
        for seed in range(230):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_noise(96, 64, seed))))
        container.mux(stream.encode())
    cuda_translator = copy.deepcopy(translator).to(CUDA)
    translate_video(cuda_translator, "", tmp_path / "in.mp4", tmp_path / "out.mkv")
    with av.open(tmp_path / "in.mp4") as source, av.open(tmp_path / "out.mkv") as output:
        for frames in zip(source.decode(video=0), output.decode(video=0), strict=True):
            pixels, actual = (
                frame.to_ndarray(format="rgb24", interpolation=chunks.EXACT_FLAGS)
                for frame in frames
            )
            assert get_max_error(actual, translate_pixels(translator, pixels)) <= 1
