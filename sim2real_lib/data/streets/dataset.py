"""Rendering `streets` into a directory of the generic layout, with labels for the studies."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from sim2real_lib.data.layouts import SPLITS
from sim2real_lib.data.streets import STREETS
from sim2real_lib.data.streets.raster import Rasterizer
from sim2real_lib.data.streets.scene import Street
from sim2real_lib.data.streets.shading import SUPERSAMPLING, shade_real, shade_synthetic
from sim2real_lib.files import ensure_cached_directory
from sim2real_lib.fingerprint import compute_cache_key
from sim2real_lib.settings import StreetsSettings

FRAME_SPACING = 2.5  # meters of camera motion between frames
VIEW_DISTANCE = 80  # meters of street beyond the last frame
CAMERA_HEIGHT = 1.65  # meters


def render_sequence(
    seed: int, frame_count: int, size: tuple[int, int], misalignment: float
) -> Iterator[dict[str, np.ndarray]]:
    """Yield each frame's "synthetic" and "real" (H, W, 3), "labels" and "real_labels" (H, W)."""
    rng = np.random.default_rng([seed, 2])
    length = frame_count * FRAME_SPACING + VIEW_DISTANCE
    synthetic_rasterizer = Rasterizer(Street(seed, length))
    real_rasterizer = Rasterizer(Street(seed, length, misalignment))
    lane_offset, heading, weather = rng.uniform(0.6, 1.6), rng.normal(0, 0.08), rng.normal(size=3)
    calibration_error = rng.normal(0, 0.007, 2)  # the real camera's constant yaw and pitch error
    height, width = SUPERSAMPLING * size[0], SUPERSAMPLING * size[1]
    for index in range(frame_count):
        camera_position = np.array([lane_offset, CAMERA_HEIGHT, index * FRAME_SPACING], np.float32)
        rotation = np.array([heading + 0.03 * np.sin(index / 3 + seed), 0])
        real_rotation = rotation + misalignment * (calibration_error + rng.normal(0, 0.004, 2))
        synthetic_view = synthetic_rasterizer.render_view(camera_position, rotation, height, width)
        real_view = real_rasterizer.render_view(camera_position, real_rotation, height, width)
        yield {
            "synthetic": shade_synthetic(synthetic_view),
            "real": shade_real(real_view, weather, rng),
            "labels": synthetic_view.label[::SUPERSAMPLING, ::SUPERSAMPLING],
            "real_labels": real_view.label[::SUPERSAMPLING, ::SUPERSAMPLING],
        }


def render_dataset(
    settings: StreetsSettings, size: tuple[int, int], parent_directory: Path
) -> Path:
    """Return the dataset's directory, rendering it unless an intact, current copy exists."""
    key = compute_cache_key(write_dataset, settings.model_dump(), size)
    return ensure_cached_directory(
        parent_directory / f"{STREETS}-{key}",
        lambda directory: write_dataset(directory, settings, size),
    )


def write_dataset(directory: Path, settings: StreetsSettings, size: tuple[int, int]) -> None:
    scene_counts = settings.train_scenes, settings.val_scenes, settings.test_scenes
    # Seeds are interleaved by split, so adding training scenes does not change held-out scenes.
    seeds = {
        split: [len(SPLITS) * index + offset for index in range(scene_count)]
        for offset, (split, scene_count) in enumerate(zip(SPLITS, scene_counts, strict=True))
    }

    def write_sequence(seed: int) -> None:
        sequence = render_sequence(seed, settings.frames, size, settings.misalignment)
        for index, images in enumerate(sequence):
            real_labels = images.pop("real_labels")
            if seed in seeds["test"]:
                images |= {"labelled/real": images["real"], "labelled/labels": real_labels}
            for subdirectory, pixels in images.items():
                path = directory / subdirectory / f"{seed:04}_{index:03}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path, compress_level=1)

    with ThreadPoolExecutor() as executor:
        list(executor.map(write_sequence, [seed for split in SPLITS for seed in seeds[split]]))
    scenes = {split: [f"{seed:04}" for seed in seeds[split]] for split in SPLITS}
    lines = [f"{split} = {json.dumps(names)}\n" for split, names in scenes.items()]
    (directory / "splits.toml").write_text("".join(lines))
