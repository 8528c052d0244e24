import errno
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image

from sim2real_lib.cli import main
from sim2real_lib.data import videos
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.inference import batching, chunks, video
from sim2real_lib.inference.muxing import TimestampRepairer
from sim2real_lib.models.translator import Identity, Translator
from sim2real_lib.streams.video import EXACT_FLAGS, Geometry, convert_to_pixels

NTSC_RATE = Fraction(30000, 1001)


class Invert(Translator):
    """Counts its frames, and raises KeyboardInterrupt on frame number `interrupt_at`."""

    def __init__(self, interrupt_at=None):
        super().__init__()
        self.frame_count, self.interrupt_at = 0, interrupt_at

    def translate(self, x):
        self.frame_count += len(x)
        if self.frame_count == self.interrupt_at:
            raise KeyboardInterrupt
        return 1 - x


def create_frame(index, height=45):
    """Red at the top, with an orange left corner, above a gray level that encodes `index`."""
    pixels = np.full((height, 64, 3), (20 + 9 * index) % 256, np.uint8)
    pixels[:16] = 220, 20, 20
    pixels[:16, :16] = 200, 60, 20
    return pixels


def write_video(path, frame_count=23, rotation=0, hflip=False, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", NTSC_RATE, {"crf": "1"})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 64, 45, "yuv444p"
        context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(rotation, hflip)
        audio = container.add_stream("aac", 8000, layout="mono")
        for index in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_frame(index))))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 6000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux([*stream.encode(), *audio.encode(silence), *audio.encode()])


def read_video(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        assert container.streams.video[0].guessed_rate == NTSC_RATE and container.streams.audio
    assert [frame.time - frames[0].time for frame in frames] == pytest.approx(
        [index / NTSC_RATE for index in range(len(frames))], abs=1e-3
    )
    assert not frames[0].rotation
    return np.stack(
        [frame.to_ndarray(format="rgb24", interpolation=EXACT_FLAGS) for frame in frames]
    ).astype(int)


def write_noise_video(path, codec="libx264", frame_count=20, size=(64, 48), **options):
    """Noise makes every packet large, so that a byte offset falls inside a frame."""
    rng = np.random.default_rng(0)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 10, {"g": "8"})
        stream.codec_context.width, stream.codec_context.height = size
        for _ in range(frame_count):
            pixels = rng.integers(0, 256, (*size[::-1], 3), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def write_audio_video(path, codec, rate=48000, layout="stereo"):
    """One second of video, and of a 440 Hz tone."""
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 25)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        audio = container.add_stream(codec, rate, layout=layout)
        audio.codec_context.bit_rate = 64000
        tone = np.sin(2 * np.pi * 440 * np.arange(rate, dtype=np.float32) / rate)[None] / 2
        frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        for index in range(25):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_frame(index, 48))))
        container.mux([*stream.encode(), *audio.encode(frame), *audio.encode()])
    return path


def read_frames(path):
    """Return the frames' times and their pixels."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    pixels = [frame.to_ndarray(format="rgb24", interpolation=EXACT_FLAGS) for frame in frames]
    return [frame.time for frame in frames], np.stack(pixels).astype(int)


def read_extracted_frames(path):
    paths = sorted(videos.extract_frames(path).glob("*.png"))
    return {int(path.stem): np.array(Image.open(path)) for path in paths}


@pytest.fixture(autouse=True)
def short_chunks_and_many_threads(monkeypatch, tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(videos, "user_cache_path", lambda _: cache_directory)
    monkeypatch.setattr(chunks, "CHUNK_LENGTH", 5)
    monkeypatch.setattr(video, "choose_concurrency", lambda *_: batching.Concurrency(8, 3))


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "height"), [("mp4", 46), ("mov", 46), ("mkv", 45)])
def test_count_order_rate_color_and_audio_are_kept(runs, tmp_path, capfd, suffix, height):
    source, target = tmp_path / "in.mp4", tmp_path / f"out.{suffix}"
    write_video(source)
    main(["translate", str(runs["identity"]), str(source), str(target)])
    error = np.abs(read_video(target) - [create_frame(index, height) for index in range(23)])
    assert error[:, :12, 20:].max() <= 4 and error[:, 20:].max() <= 4
    assert capfd.readouterr().err.count("padded to 64x46") == (height == 46)
    assert sorted(tmp_path.iterdir()) == [source, target]


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("turn_count", range(4))
def test_display_matrix_is_applied_to_pixels_and_aspect_ratio(tmp_path, turn_count, hflip):
    # PyAV's definition: a counterclockwise rotation, and then the flip.
    write_video(source := tmp_path / "in.mp4", 1, 90 * turn_count, hflip)
    expected = np.rot90(read_frames(source)[1][0], turn_count)[:, :: -1 if hflip else 1]
    for target in tmp_path / "out.mp4", tmp_path / "out.mkv":
        video.translate_video(Identity(), "", source, target)
        with av.open(target) as container:
            ratio = container.streams.video[0].sample_aspect_ratio
        assert ratio == (Fraction(3, 4) if turn_count % 2 else Fraction(4, 3))
    assert np.array_equal(read_frames(target)[1][0], expected)
    square_size = (45, 85) if turn_count % 2 else (85, 45)
    square = Image.fromarray(expected.astype(np.uint8)).resize(square_size)
    assert np.abs(read_extracted_frames(source)[0] - np.array(square, int)).mean() < 2


def test_interrupted_video_resumes_after_the_last_complete_chunk(tmp_path):
    source, target, translator = tmp_path / "in.mp4", tmp_path / "out.mkv", Invert(interrupt_at=13)
    write_video(source)
    with pytest.raises(KeyboardInterrupt):
        video.translate_video(translator, "", source, target)
    assert not target.exists()
    video.translate_video(translator, "", source, target)
    assert translator.frame_count == 13 + 13
    assert np.array_equal(read_video(target), 255 - read_video(source))


@pytest.mark.slow
def test_corrupt_video_is_an_error_and_leaves_no_output(runs, tmp_path):
    write_video(source := tmp_path / "in.mp4")
    source.write_bytes(source.read_bytes()[:900])
    with pytest.raises(SystemExit, match=r"in\.mp4.* truncated"):
        main(["translate", str(runs["identity"]), str(source), str(tmp_path / "out.mp4")])
    assert list(tmp_path.iterdir()) == [source]


def test_avi_with_b_frames_keeps_frame_order_and_sample_aspect_ratio(tmp_path):
    write_video(tmp_path / "in.avi")
    video.translate_video(Identity(), "", tmp_path / "in.avi", tmp_path / "out.mp4")
    with av.open(tmp_path / "out.mp4") as container:
        levels = [f.to_ndarray(format="rgb24")[30, 30, 1] for f in container.decode(video=0)]
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
    assert levels == pytest.approx([20 + 9 * index for index in range(23)], abs=3)


@pytest.mark.parametrize("fraction", [0.5, 0.93])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("in.avi", "mpeg4", {}),
        ("in.mkv", "libx264", {}),
        ("in.mkv", "libx264", {"live": "1"}),
        ("in.mp4", "libx264", {"movflags": "faststart"}),
        ("in.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("in.ts", "libx264", {}),
        ("in.m2ts", "libx264", {}),
        ("in.flv", "libx264", {}),
    ],
)
def test_truncated_video_is_refused_before_any_frame(tmp_path, name, codec, options, fraction):
    source, translator = write_noise_video(tmp_path / name, codec, **options), Invert()
    assert len(read_extracted_frames(source)) == 20
    source.write_bytes(source.read_bytes()[: int(fraction * source.stat().st_size)])
    with pytest.raises(Sim2RealError, match="is truncated"):
        video.translate_video(translator, "", source, tmp_path / "out.mkv")
    with pytest.raises(Sim2RealError, match="is truncated"):
        videos.extract_frames(source)
    assert translator.frame_count == 0 and list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("name", ["in.avi", "in.mkv", "in.mp4", "in.flv", "in.ts"])
def test_truncation_at_a_packet_boundary_is_an_error(tmp_path, name):
    options = {"movflags": "faststart"} if name == "in.mp4" else {}
    source = write_noise_video(tmp_path / name, **options)
    with av.open(source) as container:
        offset = list(container.demux())[10].pos
    # MPEG-TS stores no length, so only the loss of a part of a frame is detectable.
    source.write_bytes(source.read_bytes()[: offset + 3 * 188 * (name == "in.ts")])
    with pytest.raises(Sim2RealError, match="is truncated"):
        video.translate_video(Identity(), "", source, tmp_path / "out.mkv")


@pytest.mark.parametrize("name", ["in.avi", "in.mkv", "in.mp4"])
def test_bytes_appended_by_a_camera_are_no_truncation(tmp_path, name):
    source = write_noise_video(tmp_path / name)
    source.write_bytes(source.read_bytes() + b"$GPRMC,123519,A,4807.038,N")
    assert len(read_extracted_frames(source)) == 20


def test_transport_stream_that_starts_between_keyframes_is_read_from_the_next_one(tmp_path):
    source = write_noise_video(tmp_path / "in.ts", "mpeg2video")
    expected = read_frames(source)[1]
    with av.open(source) as container:
        packets = list(container.demux())
    keyframe_index = next(index for index in range(3, 20) if packets[index].is_keyframe)
    source.write_bytes(source.read_bytes()[packets[2].pos + 188 :])
    assert np.array_equal(list(read_extracted_frames(source).values()), expected[keyframe_index:])


@pytest.mark.parametrize("missing_byte_count", [3, 60, 300])
def test_mp4_truncated_inside_a_video_packet_is_an_error(tmp_path, missing_byte_count):
    write_video(source := tmp_path / "in.mp4", frame_count=100, movflags="faststart")
    source.write_bytes(source.read_bytes()[:-missing_byte_count])
    with pytest.raises(Sim2RealError, match="is truncated"):
        video.translate_video(Identity(), "", source, tmp_path / "out.mkv")
    assert not (tmp_path / "out.mkv").exists()


def test_batches_that_span_chunks_keep_every_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "choose_batch_size", lambda *_: 4)
    write_video(source := tmp_path / "in.mp4")
    video.translate_video(Invert(), "", source, tmp_path / "out.mkv")
    assert np.array_equal(read_video(tmp_path / "out.mkv"), 255 - read_video(source))


@pytest.mark.parametrize(("chunk_index", "frame_count"), [(0, 0), (2, 1), (2, 5), (4, 3)])
def test_encoder_error_stops_all_threads_and_the_video_resumes(
    tmp_path, monkeypatch, chunk_index, frame_count
):
    source, target, encode_frames = tmp_path / "in.mp4", tmp_path / "out.mkv", chunks.encode_frames
    write_video(source)

    def encode_on_full_disk(frames, path, *arguments):
        if int(path.stem[-8:]) != chunk_index:
            return encode_frames(frames, path, *arguments)
        for _ in range(frame_count):
            next(frames)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Sim2RealError, match="No space left"):
        patch.setattr(chunks, "encode_frames", encode_on_full_disk)
        video.translate_video(Invert(), "", source, target)
    assert not target.exists()
    assert not [thread for thread in threading.enumerate() if "ThreadPool" in thread.name]
    video.translate_video(Invert(), "", source, target)
    assert np.array_equal(read_video(target), 255 - read_video(source))


@pytest.mark.parametrize("corruption", ["truncated", "zeroed", "empty"])
def test_corrupt_chunk_is_translated_again(tmp_path, corruption):
    source, target, translator = tmp_path / "in.mp4", tmp_path / "out.mkv", Invert(interrupt_at=13)
    write_video(source)
    with pytest.raises(KeyboardInterrupt):
        video.translate_video(translator, "", source, target)
    (chunk,) = tmp_path.glob(".out.mkv.parts-*/00000000.nut")
    data = chunk.read_bytes()
    variants = dict(truncated=data[:-200], zeroed=data[:-200] + bytes(200), empty=b"")
    chunk.write_bytes(variants[corruption])
    video.translate_video(translator, "", source, target)
    assert translator.frame_count == 13 + 18
    assert np.array_equal(read_video(target), 255 - read_video(source))


@pytest.mark.parametrize(
    ("name", "codec", "suffix", "expected_codec"),
    [
        ("in.avi", "pcm_s16le", "mp4", None),
        ("in.avi", "pcm_mulaw", "mp4", "aac"),
        ("in.avi", "pcm_s16le", "mkv", "pcm_s16le"),
        ("in.mkv", "libopus", "mov", "aac"),
        ("in.mkv", "flac", "mov", "aac"),
        ("in.mkv", "flac", "mp4", "flac"),
        ("in.ts", "aac", "mp4", "aac"),
        ("in.asf", "wmav2", "mp4", "aac"),
    ],
)
def test_audio_is_copied_or_transcoded(tmp_path, name, codec, suffix, expected_codec):
    source, target = write_audio_video(tmp_path / name, codec), tmp_path / f"out.{suffix}"
    video.translate_video(Identity(), "", source, target)
    with av.open(target) as container:
        assert expected_codec in (None, container.streams.audio[0].codec_context.name)
        resampler = av.AudioResampler("fltp", "mono", 48000)
        frames = [f for frame in container.decode(audio=0) for f in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    assert len(samples) / 48000 == pytest.approx(1, abs=0.1)
    assert np.abs(np.fft.rfft(samples, 48000)).argmax() == 440
    assert frames[0].time == pytest.approx(read_frames(target)[0][0], abs=0.06)


@pytest.mark.parametrize(
    ("source_times", "expected_times"),
    [
        ([0, 40, 40, 120, 160], [0, 40, 80, 120, 160]),
        ([0, 40, 40, 80, 120, 160], [0, 40, 80, 100, 120, 160]),
        ([0, 80, 40, 120, 160], [0, 80, 120, 140, 160]),
        ([0, 0, 0, 0], [0, 40, 80, 120]),
        ([None, None, 80, None], [0, 40, 80, 120]),
        ([0, 900, 0, 40, 100], [0, 900, 940, 980, 1040]),
        ([0, 3, 50, 60000], [0, 3, 50, 60000]),
    ],
)
def test_timestamps_increase_and_return_to_the_source_timeline(
    tmp_path, source_times, expected_times
):
    with av.open(tmp_path / "unused.mkv", "w") as container:
        repairer = TimestampRepairer(container, Fraction(1, 1000), Fraction(0))
    assert [repairer.repair_pts(pts, 40) for pts in source_times] == expected_times


@pytest.mark.parametrize("repeated_index", [3, 5])  # inside a chunk, and at its start
def test_repeated_timestamp_keeps_every_frame(tmp_path, repeated_index):
    with av.open(source := tmp_path / "in.mkv", "w") as container:
        stream = container.add_stream("mjpeg", 25)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 64, 48, "yuvj420p"  # full range
        for index in range(12):
            (packet,) = stream.encode(av.VideoFrame.from_ndarray(create_frame(index, 48)))
            packet.pts = packet.dts = index - (index == repeated_index)
            container.mux(packet)
    video.translate_video(Identity(), "", source, tmp_path / "out.mp4")
    times, pixels = read_frames(tmp_path / "out.mp4")
    assert times == pytest.approx([index / 25 for index in range(12)])
    assert pixels[:, 40, 30, 1] == pytest.approx([20 + 9 * index for index in range(12)], abs=3)


def test_concatenated_streams_of_two_sizes_give_one_size_and_one_timeline(tmp_path):
    first = write_noise_video(tmp_path / "a.ts", frame_count=8)
    second = write_noise_video(tmp_path / "b.ts", frame_count=8, size=(32, 24))
    (source := tmp_path / "in.ts").write_bytes(first.read_bytes() + second.read_bytes())
    video.translate_video(Identity(), "", source, tmp_path / "out.mkv")
    times, pixels = read_frames(tmp_path / "out.mkv")
    assert times == pytest.approx([index / 10 for index in range(16)])
    assert np.array_equal(pixels[:8], read_frames(first)[1])
    downsampled = pixels[8:].reshape(8, 24, 2, 32, 2, 3).mean((2, 4))
    assert np.corrcoef(downsampled.ravel(), read_frames(second)[1].ravel())[0, 1] > 0.95


def encode_bt2020_signal(srgb, transfer):
    """The inverse display transforms of BT.2100, with white at 203 cd/m²."""
    matrix = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    light = matrix @ ((np.array(srgb) / 255 + 0.055) / 1.055) ** 2.4
    if transfer == ColorTrc.SMPTE2084:
        power = (light * 203 / 10000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == ColorTrc.ARIB_STD_B67:
        scene = 0.203 * light * (0.203 * light @ [0.2627, 0.6780, 0.0593]) ** (-0.2 / 1.2)
        logarithm = np.log(np.maximum(12 * scene - 0.28466892, 1e-9))
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * logarithm + 0.55991073)
    return 1.055 * light ** (1 / 2.4) - 0.055


def decode_bt2020_signal(signal, transfer, is_full_range=False):
    """Pass one colour through 10-bit Y'CbCr, as BT.2100 defines it, and `convert_to_pixels`."""
    luma = np.dot(signal, [0.2627, 0.6780, 0.0593])
    values = np.array([luma, (signal[2] - luma) / 1.8814, (signal[0] - luma) / 1.4746])
    scale, offset = (1023, 0) if is_full_range else ([876, 896, 896], 64)
    frame = av.VideoFrame(32, 18, "yuv420p10le")
    for plane, code in zip(frame.planes, values * scale + [offset, 512, 512], strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(code), "<u2"))
    frame.colorspace, frame.color_primaries, frame.color_trc = 9, ColorPrimaries.BT2020, transfer
    frame.color_range = 1 + is_full_range
    return convert_to_pixels(frame, Geometry(32, 18))[-1, -1].tolist()


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("name", ["SMPTE2084", "ARIB_STD_B67", "BT2020_10"])
def test_hdr_and_wide_gamut_pixels_become_srgb(name, is_full_range):
    for srgb in (118, 118, 118), (190, 60, 40), (50, 150, 70), (40, 70, 180):
        signal = encode_bt2020_signal(srgb, ColorTrc[name])
        actual = decode_bt2020_signal(signal, ColorTrc[name], is_full_range)
        assert actual == pytest.approx(srgb, abs=3)


def test_hdr_highlights_are_compressed_and_not_clipped():
    signals = 0.7, 0.75, 0.85, 1  # HLG's reference white is 0.75
    levels = [decode_bt2020_signal([value] * 3, ColorTrc.ARIB_STD_B67)[1] for value in signals]
    assert all(200 < lower < upper for lower, upper in itertools.pairwise(levels))


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv"])
def test_only_a_translation_of_the_same_source_is_replaced(tmp_path, suffix):
    source, other = write_noise_video(tmp_path / "a.mp4", frame_count=3), tmp_path / "b.mp4"
    write_noise_video(other, frame_count=4)
    target, translator = write_noise_video(tmp_path / f"out.{suffix}", frame_count=2), Invert()

    def count_translated_frames(model_key, path, **options):
        translator.frame_count = 0
        video.translate_video(translator, model_key, path, target, **options)
        return translator.frame_count

    for path, frame_count in (other, 4), (source, 3):  # a user's file, then another's translation
        data = target.read_bytes()
        with pytest.raises(Sim2RealError, match="--overwrite"):
            count_translated_frames("first", path)
        assert translator.frame_count == 0 and target.read_bytes() == data
        assert count_translated_frames("first", path, overwrite=True) == frame_count
    assert count_translated_frames("first", source.copy(tmp_path / "copy.mp4")) == 0
    assert count_translated_frames("second", source) == 3
    with pytest.raises(Sim2RealError, match="is the input"):
        count_translated_frames("second", target, overwrite=True)


def test_truncated_output_is_not_up_to_date(tmp_path):
    source, target = write_noise_video(tmp_path / "in.mp4"), tmp_path / "out.mkv"
    video.translate_video(Identity(), "", source, target)
    target.write_bytes(target.read_bytes()[:-9000])
    video.translate_video(Identity(), "", source, target)
    assert np.array_equal(read_frames(target)[1], read_frames(source)[1])


def test_second_writer_waits_and_nothing_stale_remains(tmp_path):
    source, target, translator = tmp_path / "in.mp4", tmp_path / "out [1].mkv", Invert()
    write_video(source)
    with pytest.raises(KeyboardInterrupt):
        video.translate_video(Invert(interrupt_at=13), "earlier model", source, target)
    (tmp_path / f".partial-4242-{target.name}").touch()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: video.translate_video(translator, "", source, target), range(2)))
    assert translator.frame_count == 23
    assert sorted(tmp_path.iterdir()) == [source, target]


def test_extracted_frames_are_reused_and_rebuilt_when_corrupt(tmp_path):
    source = write_noise_video(tmp_path / "in.mp4")
    path = videos.extract_frames(source) / "000007.png"
    modification_time = path.stat().st_mtime_ns
    assert videos.extract_frames(source.copy(tmp_path / "copy.mp4")) == path.parent
    assert path.stat().st_mtime_ns == modification_time
    path.write_bytes(path.read_bytes()[:100])
    assert np.array_equal(list(read_extracted_frames(source).values()), read_frames(source)[1])


def test_long_videos_of_equal_length_get_equal_frame_indices(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(videos, "MAX_EXTRACTED_FRAMES", 8)
    caplog.set_level("INFO", "sim2real_lib")
    for name, codec in ("a.mp4", "libx264"), ("b.avi", "mpeg4"):
        frames = read_extracted_frames(source := write_noise_video(tmp_path / name, codec))
        assert list(frames) == list(range(0, 20, 3))
        assert np.array_equal(list(frames.values()), read_frames(source)[1][::3])
    assert "one frame in 3" in caplog.text
    monkeypatch.setattr(videos, "MAX_VIDEO_FRAMES", 19)
    with pytest.raises(Sim2RealError, match="20 frames, and the limit is 19"):
        videos.extract_frames(source)
