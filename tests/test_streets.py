import os

import numpy as np
import pytest

from sim2real_lib.data.streets.dataset import render_dataset, render_sequence
from sim2real_lib.data.streets.mesh import Label
from sim2real_lib.data.streets.raster import FOCAL_LENGTH, HORIZON, Rasterizer
from sim2real_lib.data.streets.scene import Street
from sim2real_lib.devices import configure_process
from sim2real_lib.settings import StreetsSettings

CAMERA_POSITION = np.float32([1, 1.65, 0])


def render_view(misalignment):
    rasterizer = Rasterizer(Street(3, 80, misalignment))
    return rasterizer.render_view(CAMERA_POSITION, np.zeros(2), 96, 144)


def test_seed_determines_the_sequence():
    first, repeat, other = (next(render_sequence(seed, 2, (32, 48), 1.0)) for seed in (1, 1, 2))
    assert all(np.array_equal(first[name], repeat[name]) for name in first)
    assert not np.array_equal(first["real"], other["real"])


def test_road_depth_matches_the_pinhole_camera_model():
    view = render_view(0)
    rows, columns = np.nonzero(view.label == Label.ROAD)
    expected = CAMERA_POSITION[1] * FOCAL_LENGTH * 144 / (rows - HORIZON * 96)
    assert np.allclose(view.depth[rows, columns], expected.clip(max=400), rtol=1e-4)


def test_frame_has_sky_at_the_top_road_at_the_bottom_and_objects():
    label = render_view(0).label
    assert (label[0, 72], label[-1, 72]) == (Label.SKY, Label.ROAD)
    assert {Label.BUILDING, Label.VEGETATION, Label.CAR} <= set(label.flat)


def test_higher_misalignment_changes_more_labels():
    reference = render_view(0).label
    none, low, high = ((render_view(amount).label != reference).mean() for amount in (0, 1, 4))
    assert none == 0 < low < high


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("real/0000_000.png", lambda path: os.truncate(path, 100)),
        ("labels/0001_000.png", os.remove),
        ("splits.toml", lambda path: path.write_bytes(bytes(path.stat().st_size))),
    ],
    ids=["truncated", "missing", "zeroed"],
)
def test_corrupt_dataset_is_rendered_again_with_a_warning(tmp_path, capfd, name, corrupt):
    configure_process()
    settings = StreetsSettings(
        train_scenes=1, val_scenes=1, test_scenes=1, frames=1, misalignment=1.0
    )
    path = render_dataset(settings, (32, 48), tmp_path) / name
    expected = path.read_bytes()
    corrupt(path)
    assert (render_dataset(settings, (32, 48), tmp_path) / name).read_bytes() == expected
    render_dataset(settings, (32, 48), tmp_path)
    (message,) = capfd.readouterr().err.splitlines()
    assert str(path) in message and "corrupt" in message and "rebuilt" in message
