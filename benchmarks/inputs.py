"""The size of the benchmark, and its input files, which are generated once and then reused."""

import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

from benchmarks.stubs import build_sd_turbo
from sim2real_lib.data.streets.dataset import render_sequence
from sim2real_lib.devices import get_distributed_state
from sim2real_lib.files import write_atomically
from sim2real_lib.models.miniature import Miniature
from sim2real_lib.settings import Precision
from sim2real_lib.training.experiment import Experiment

KITTI_SIZE = 375, 1242
DISTINCT_PAIR_COUNT = 8  # every input file is a hard link to one of these, or derived from one
DOMAINS = "synthetic", "real"


@dataclass(frozen=True)
class Workload:
    """How much work each case does. Sizes are (height, width)."""

    train_count: int  # pairs; val has 15% as many, as KITTI does
    epoch_count: int
    step_count: int  # timed steps or frames of stage 4
    image_count: int
    video_length: int  # frames
    scored_count: int  # pairs for each method
    translation_size: tuple[int, int] = KITTI_SIZE
    directory_method: str = "unet"
    min_call_seconds: float = 0  # a shorter translation is too short for a steady frame rate
    turbo_crop: tuple[int, int] | None = None
    file_size: tuple[int, int] = KITTI_SIZE  # of the training files
    profile: str = "paper"
    precision: Precision = "auto"
    directory: Path = Path("build/bench")

    @property
    def val_count(self) -> int:
        return 4 * max(1, round(0.15 * self.train_count / 4))


WORKLOADS = {
    "gpu": Workload(512, 4, 10, 96, 400, 256, (1080, 1920), "realtime", min_call_seconds=3),
    "cpu": Workload(24, 2, 2, 48, 24, 8, turbo_crop=(128, 192)),
    # Only checks that every case runs: the `smoke` profile, and a miniature for SD-Turbo.
    "smoke": Workload(4, 2, 1, 4, 4, 2, (48, 64), file_size=(48, 64), profile="smoke"),
}


def build_once(path: Path, build: Callable[[Path], object]) -> Path:
    """Unlike `ensure_cached_directory`, this does not read gigabytes again to verify them."""
    if not path.exists():
        with write_atomically(path) as temporary_path:
            build(temporary_path)
    return path


def format_size(size: tuple[int, int]) -> str:
    return f"{size[1]}x{size[0]}"


def ensure_sd_turbo(directory: Path) -> Path:
    def save_model(path: Path) -> None:
        # A GPU samples the 950 million weights in under a second.
        build_sd_turbo(get_distributed_state().device).cpu().save_pretrained(path)

    return build_once(directory / "sd-turbo-random", save_model)


def ensure_backbone(workload: Workload) -> Path:
    if workload.profile == "paper":
        return ensure_sd_turbo(workload.directory)
    miniature = Miniature((8, 8, 16, 16), (16, 16))
    return build_once(workload.directory / "miniature-random", miniature.save_pretrained)


def ensure_distinct_pairs(workload: Workload) -> Path:
    def render_pairs(directory: Path) -> None:
        def render_pair(seed: int) -> None:
            (frame,) = render_sequence(seed, 1, workload.file_size, 1.0)
            for domain in DOMAINS:
                Image.fromarray(frame[domain]).save(directory / f"{domain}-{seed}.png")

        directory.mkdir()
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            list(pool.map(render_pair, range(DISTINCT_PAIR_COUNT)))

    return build_once(workload.directory / f"pairs-{format_size(workload.file_size)}", render_pairs)


def ensure_dataset(workload: Workload) -> Path:
    """Return a paired dataset of hard links, each of which costs as much to decode as a file."""
    counts = {"train": workload.train_count, "val": workload.val_count, "test": 2}
    pairs = ensure_distinct_pairs(workload)

    def link_files(directory: Path) -> None:
        for domain in DOMAINS:
            (directory / domain).mkdir(parents=True)
            for split, count in counts.items():
                for index in range(count):
                    source = pairs / f"{domain}-{index % DISTINCT_PAIR_COUNT}.png"
                    (directory / domain / f"{split}_{index:06}.png").hardlink_to(source)
        lines = [f'{split} = ["{split}"]\n' for split in counts]
        (directory / "splits.toml").write_text("".join(lines))

    return build_once(pairs.with_name(f"{pairs.name}-{workload.train_count}"), link_files)


def iter_translation_frames(workload: Workload, count: int) -> Iterator[np.ndarray]:
    """Pan across a real-domain frame. Sensor noise makes it as slow to compress as a photograph."""
    image = Image.open(ensure_distinct_pairs(workload) / "real-0.png")
    pixels = np.array(image.resize(workload.translation_size[::-1], Image.Resampling.BICUBIC))
    noise = np.random.default_rng(0).normal(0, 2, pixels.shape)
    pixels = (pixels + noise).round().clip(0, 255).astype(np.uint8)
    return (np.roll(pixels, 4 * index, axis=1) for index in range(count))


def ensure_images(workload: Workload, count: int) -> Path:
    def link_files(directory: Path) -> None:
        directory.mkdir()
        (pixels,) = iter_translation_frames(workload, 1)
        Image.fromarray(pixels).save(source := directory / f"{0:06}.png")
        for index in range(1, count):
            (directory / f"{index:06}.png").hardlink_to(source)

    name = f"images-{format_size(workload.translation_size)}-{count}"
    return build_once(workload.directory / name, link_files)


def ensure_video(workload: Workload, length: int) -> Path:
    def encode_video(path: Path) -> None:
        with av.open(path, "w") as container:
            stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
            encoder = stream.codec_context
            encoder.height, encoder.width = (2 * (side // 2) for side in workload.translation_size)
            encoder.thread_type = "AUTO"
            for pixels in iter_translation_frames(workload, length):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            container.mux(stream.encode())

    name = f"video-{format_size(workload.translation_size)}-{length}.mp4"
    return build_once(workload.directory / name, encode_video)


def create_experiment(workload: Workload, backbone: Path | None = None) -> Experiment:
    """Return an experiment on the generated dataset, with the frame cache that all cases share."""
    profile = workload.directory / "bench.toml"
    data = ensure_dataset(workload)
    lines = [
        f'extends = "{workload.profile}"',
        'inception = "torchvision"',
        f'precision = "{workload.precision}"',
        *(
            [f"turbo.backbone = {json.dumps(str(backbone), ensure_ascii=False)}"]
            if backbone
            else []
        ),
    ]
    profile.write_text("\n".join(lines) + "\n", encoding="utf-8")
    torch.manual_seed(0)
    return Experiment(str(profile), str(data), out=str(workload.directory))
