"""Small trees as simulators write them, with pixels from the streets renderer."""

from functools import cache

import imagecodecs
import matplotlib
import numpy as np
from PIL import Image

from sim2real_lib.data.streets.raster import Rasterizer
from sim2real_lib.data.streets.scene import Street
from sim2real_lib.data.streets.shading import shade_real, shade_synthetic

PALETTE = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)


@cache
def render_sensors(seed=0, height=96):
    """Return the image of every sensor, by name, for one view of a street."""
    position, rng = np.array([1, 1.65, 0], np.float32), np.random.default_rng(seed)
    view = Rasterizer(Street(seed, 90)).render_view(position, np.zeros(2), 2 * height, 3 * height)
    ids = np.ascontiguousarray(view.label[::2, ::2], np.uint8)
    depth = np.nan_to_num(view.depth[::2, ::2].astype(float), posinf=1000).clip(0.1, 1000)
    inverse_depth = (255 * depth.min() / depth).astype(np.uint8)
    packed = (depth / 1000 * (2**24 - 1)).astype(int)
    camera = shade_real(view, rng.normal(size=3), rng)
    return {
        "rendering": shade_synthetic(view),
        "camera": camera,
        "night": camera // 8,
        "gray": np.asarray(Image.fromarray(camera).convert("L")),
        "ids": ids,
        "red_ids": np.dstack([ids, 0 * ids, 0 * ids]),
        "wide_ids": np.dstack([ids, ids, 0 * ids]).astype(np.uint16),
        "instances": ids.astype(np.uint16) * 1000,
        "mask": PALETTE[ids],
        "depth8": inverse_depth,
        "depth16": (100 * depth).clip(0, 65535).astype(np.uint16),
        "depth24": np.dstack([packed & 255, packed >> 8 & 255, packed >> 16]).astype(np.uint8),
        "float_depth": depth.astype("<f4").view(np.uint8).reshape(*depth.shape, 4),
        "jet": matplotlib.colormaps["jet"](inverse_depth, bytes=True)[..., :3],
        "magma": matplotlib.colormaps["magma"](inverse_depth, bytes=True)[..., :3],
        "normals": ((view.normal[::2, ::2] + 1) * 127.5).astype(np.uint8),
    }


def save_stream(root, pattern, sensor, count=12):
    """Save `count` images as `pattern.format(index)`, and return their relative names."""
    names = [pattern.format(index) for index in range(count)]
    for index, name in enumerate(names):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.ascontiguousarray(np.roll(render_sensors()[sensor], index, axis=1))
        if path.suffix == ".png":
            path.write_bytes(imagecodecs.png_encode(pixels, 1))
        else:
            Image.fromarray(pixels).save(path, quality=90)
    return names


KITTI_DRIVE = "2011_09_26/2011_09_26_drive_0001_sync"
# dataset -> (the patterns of its color frames, the sensor of each other pattern)
TREES = {
    "carla": (
        ["town01/rgb/{:06}.png"],
        {"town01/depth/{:06}.png": "depth24", "town01/semseg/{:06}.png": "red_ids"},
    ),
    "airsim": (
        [
            "images/img_Car_0_0_16000000{:02}000000000.png",
            "images/img_Car_1_0_16000000{:02}000000007.png",
        ],
        {
            "images/img_Car_0_3_16000000{:02}000000003.png": "depth8",
            "images/img_Car_0_5_16000000{:02}000000005.png": "mask",
        },
    ),
    "unity": (
        ["sequence.0/step{}.camera.png", "sequence.0/step{}.camera_0.png"],
        {"sequence.0/step{}.camera.semantic segmentation.png": "mask"},
    ),
    "isaac": (
        ["Replicator/rgb/rgb_{:04}.png", "Replicator_01/rgb/rgb_{:04}.png"],
        {
            "Replicator/semantic_segmentation/semantic_segmentation_{:04}.png": "mask",
            "Replicator/normals/normals_{:04}.png": "normals",
        },
    ),
    "gta5": (["images/{:05}.png"], {"labels/{:05}.png": "mask"}),
    "synthia": (
        ["RGB/Stereo_Left/Omni_F/{:06}.png", "RGB/Stereo_Right/Omni_B/{:06}.png"],
        {
            "GT/COLOR/Stereo_Left/Omni_F/{:06}.png": "mask",
            "GT/LABELS/Stereo_Left/Omni_F/{:06}.png": "wide_ids",
            "Depth/Stereo_Left/Omni_F/{:06}.png": "depth16",
        },
    ),
    "cityscapes": (
        ["leftImg8bit/train/ulm/ulm_{:06}_000019_leftImg8bit.png"],
        {
            "gtFine/train/ulm/ulm_{:06}_000019_gtFine_color.png": "mask",
            "gtFine/train/ulm/ulm_{:06}_000019_gtFine_instanceIds.png": "instances",
        },
    ),
    "kitti_raw": (
        [f"{KITTI_DRIVE}/image_0{camera}/data/{{:010}}.png" for camera in (2, 3)],
        {f"{KITTI_DRIVE}/image_00/data/{{:010}}.png": "gray"},
    ),
    "virtual_kitti": (
        [
            "Scene01/clone/frames/rgb/Camera_0/rgb_{:05}.jpg",
            "Scene01/15-deg-left/frames/rgb/Camera_1/rgb_{:05}.jpg",
        ],
        {"Scene01/clone/frames/depth/Camera_0/depth_{:05}.png": "depth16"},
    ),
    "unknown": (
        ["run/{:04}_2.png"],
        {"run/{:04}_0.png": "mask", "run/{:04}_1.png": "jet", "rgb/{:04}.png": "depth24"},
    ),
    "suffixed": (
        ["{:04}_left.jpg", "{:04}_right.jpg"],
        {"{:04}_left.png": "ids", "{:04}_left_mask.jpg": "mask"},
    ),
}


def save_tree(root, dataset):
    """Return the time index of each color frame, by its name, and the names of the other files."""
    frame_patterns, sensors = TREES[dataset]
    time_indices = {
        name: index
        for pattern in frame_patterns
        for index, name in enumerate(save_stream(root, pattern, "rendering"))
    }
    return time_indices, [n for item in sensors.items() for n in save_stream(root, *item)]
