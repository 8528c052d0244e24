"""Decoding labels. The expected ids and colors are those of each dataset's documentation."""

import json
import logging

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from sim2real_lib.data.classes import CLASSES, IGNORED, Classes
from sim2real_lib.data.label_files import LabelFiles
from sim2real_lib.data.labels import read_labels
from sim2real_lib.errors import Sim2RealError

# Class indices of a street. 6 is a sidewalk, which is not scored by default.
SCENE = np.array([[1, 4, 4, 2], [1, 5, 2, 2], [6, 0, 0, 3]])
EXPECTED = np.where(SCENE == 6, IGNORED, SCENE)
# Each list: road, building, vegetation, terrain, sky, car, sidewalk.
IDS = {
    "Cityscapes ids": [7, 11, 21, 22, 23, 26, 8],
    "Cityscapes train ids": [0, 2, 8, 9, 10, 13, 1],
    "CARLA ids (0.9.14 and later)": [1, 3, 9, 10, 11, 14, 2],
    "CARLA ids (before 0.9.14)": [7, 1, 9, 22, 13, 10, 8],
    "SYNTHIA-RAND-CITYSCAPES ids": [3, 2, 6, 16, 1, 8, 4],
}
CITYSCAPES_IDS = np.uint8(IDS["Cityscapes ids"])[SCENE]
CARLA_IDS = np.uint8(IDS["CARLA ids (0.9.14 and later)"])[SCENE]
CITYSCAPES_COLORS = np.uint8(
    [
        *[(128, 64, 128), (70, 70, 70), (107, 142, 35), (152, 251, 152)],
        *[(70, 130, 180), (0, 0, 142), (244, 35, 232)],
    ]
)
VIRTUAL_KITTI_COLORS = np.uint8(  # with a tree, a van and a pole
    [
        *[(100, 60, 100), (140, 140, 140), (0, 199, 0), (210, 0, 200)],
        *[(90, 200, 255), (0, 139, 139), (255, 130, 0)],
    ]
)
OWN_COLORS = np.uint8([(10 + index, 200, 30 * index) for index in range(7)])
OWN_NAMES = ["Roads", "building", "Tree", "terrain", "SKY", "car", "sidewalk"]
parse_classes = TypeAdapter(Classes).validate_python


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(image, np.ndarray) and image.dtype == np.uint16 and image.ndim == 3:
        path.write_bytes(imagecodecs.png_encode(image))
    else:
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)
    return path


def decode_files(*paths, classes=None, domain="synthetic", selected_paths=None):
    files = LabelFiles(domain, parse_classes(classes or {}), {p: p for p in paths}, [[*paths]])
    return read_labels(files, selected_paths or [*paths], SCENE.shape).numpy()


def to_palette_image(indices, colors):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colors).tobytes())
    return image


def to_first_channel(ids, dtype=np.uint8, second_channel=0):
    return np.dstack([ids, np.full_like(ids, second_channel, dtype), 0 * ids]).astype(dtype)


def build_gta5_palette():
    palette = np.zeros((35, 3))
    palette[IDS["Cityscapes ids"]] = CITYSCAPES_COLORS
    return palette


@pytest.mark.parametrize(
    "image",
    [
        CITYSCAPES_IDS,
        Image.fromarray(CITYSCAPES_IDS).convert("RGB"),
        Image.fromarray(CITYSCAPES_IDS).convert("LA"),
        CITYSCAPES_IDS.astype(np.uint16),
        to_palette_image(CITYSCAPES_IDS, np.arange(768)[::-1] % 256),
        to_palette_image(CITYSCAPES_IDS, build_gta5_palette()),
        to_palette_image(SCENE, np.repeat(IDS["Cityscapes ids"], 3)),  # from a PNG optimizer
        to_palette_image(SCENE, CITYSCAPES_COLORS),
        CITYSCAPES_COLORS[SCENE],
        np.uint8([*CITYSCAPES_COLORS[:3], (145, 170, 100), *CITYSCAPES_COLORS[4:]])[SCENE],
        VIRTUAL_KITTI_COLORS[SCENE],
        to_first_channel(CARLA_IDS),
        to_first_channel(np.uint8(IDS["CARLA ids (before 0.9.14)"])[SCENE]),
        to_first_channel(np.uint8(IDS["SYNTHIA-RAND-CITYSCAPES ids"])[SCENE], np.uint16, 700),
    ],
)
def test_every_encoding_gives_the_same_class_indices(tmp_path, image):
    assert np.array_equal(decode_files(save_image(tmp_path / "1.png", image)), [EXPECTED])


@pytest.mark.parametrize("scheme", IDS)
def test_gray_ids_identify_their_scheme_which_is_logged(tmp_path, caplog, monkeypatch, scheme):
    monkeypatch.setattr(logging.getLogger("sim2real_lib"), "propagate", True)
    caplog.set_level(logging.INFO, "sim2real_lib")
    path = save_image(tmp_path / "1.png", np.uint8(IDS[scheme])[SCENE])
    assert np.array_equal(decode_files(path), [EXPECTED])
    assert f"are read with {scheme}." in caplog.text


def test_cityscapes_ids_need_no_street_geometry(tmp_path):
    path = save_image(tmp_path / "1.png", CITYSCAPES_IDS[::-1])
    assert np.array_equal(decode_files(path), [EXPECTED[::-1]])


def test_synthia_sequences_have_their_own_colors_and_ids(tmp_path):
    colors = [(128, 64, 128), (128, 0, 0), (128, 128, 0), (0, 0, 0), (128,) * 3, (64, 0, 128)]
    color_path = save_image(tmp_path / "1.png", np.uint8([*colors, (0, 175, 0)])[SCENE])
    ids = to_first_channel(np.uint8([3, 2, 6, 0, 1, 8, 12])[SCENE], np.uint16, 300)
    id_path = save_image(tmp_path / "GT/LABELS/Stereo_Left/Omni_F/000001.png", ids)
    for path in (color_path, id_path):
        labels = decode_files(path, classes=["lane marking", "car"])[0]
        assert np.array_equal(labels, np.select([SCENE == 6, SCENE == 5], [0, 1], IGNORED))
    with pytest.raises(Sim2RealError, match=r"could be SYNTHIA-.* or SYNTHIA-.*\[classes\]"):
        decode_files(save_image(tmp_path / "2.png", ids), classes=["motorcycle", "car"])


def test_the_scheme_is_chosen_on_the_whole_set(tmp_path):
    paths = [save_image(tmp_path / f"{index}.png", CARLA_IDS) for index in range(4)]
    sky = save_image(tmp_path / "4.png", np.uint8([[11, 21]]).repeat(2, 1))  # Cityscapes ids too
    assert decode_files(*paths, sky, selected_paths=[sky])[0, 0].tolist() == [4, 4, 255, 255]


def test_directories_of_two_schemes_are_not_read_as_one(tmp_path):
    paths = [save_image(tmp_path / f"a/{index}.png", CITYSCAPES_IDS) for index in range(9)]
    with pytest.raises(Sim2RealError, match=r"Cityscapes ids, but those in .*b have CARLA ids"):
        decode_files(*paths, save_image(tmp_path / "b/1.png", CARLA_IDS))


@pytest.mark.parametrize(
    ("name", "image", "cause"),
    [
        ("1.png", np.uint8(SCENE), r"fit no known scheme.* 2 \(25%\).*\[classes\]"),
        ("1.png", np.uint8([0, 0, 0, 0, 0, 2, 1])[SCENE], "fit no known scheme"),
        ("1.png", np.uint8([1, 0, 0, 1, 0, 2, 1])[SCENE], "fit no known scheme"),
        ("1.png", np.uint8([3, 6, 2, 4, 1, 5, 7])[SCENE], "fit no known scheme"),
        ("1.png", np.zeros((3, 4), np.uint8), "fit no known scheme"),
        ("1.png", OWN_COLORS[SCENE], r"fit no known scheme.*#0cc83c \(25%\)"),
        ("1.jpg", CITYSCAPES_IDS, r"1\.jpg: JPEG"),
        ("vkitti_1.3.1_scenegt/0001/fog/00000.png", VIRTUAL_KITTI_COLORS[SCENE], "rgb_encoding"),
    ],
)
def test_labels_of_no_known_scheme_are_rejected(tmp_path, name, image, cause):
    with pytest.raises(Sim2RealError, match=cause):
        decode_files(save_image(tmp_path / name, image))


def format_sidecars():
    """Each row: a label's path, its image, the sidecar's path, and the sidecar's content."""
    entries = list(zip(OWN_NAMES, OWN_COLORS.tolist(), strict=True))
    instances = [{"labelName": name, "pixelValue": [*rgb, 255]} for name, rgb in entries]
    other_labeler = {"filename": "b.png", "instances": [instances[0] | {"labelName": "car"}]}
    solo_name = "step3.camera.semantic segmentation.png"
    annotations = [{"filename": solo_name, "instances": instances}, other_labeler]
    spec = [
        {"label_name": name, "pixel_value": {"r": r / 255, "g": g / 255, "b": b / 255, "a": 1}}
        for name, (r, g, b) in entries
    ]
    rows = "".join(f"{name}:{r} {r} {g} {b}\r\n" for name, (r, g, b) in entries)
    isaac = "semantic_segmentation_0003.png", "semantic_segmentation_labels_0003.json"
    return [
        (*isaac, {str((*rgb, 255)): {"class": name} for name, rgb in entries}),
        (*isaac, {index: {"class": f"object,{name}"} for index, name in enumerate(OWN_NAMES)}),
        (solo_name, "step3.frame_data.json", {"captures": [{"annotations": annotations}]}),
        (
            "SemanticSegmentation5e/segmentation_2.png",
            "Dataset7f/annotation_definitions.json",
            {"annotation_definitions": [{"spec": spec}]},
        ),
        ("0001/fog/00003.png", "0001_fog_scenegt_rgb_encoding.txt", f"Category(:id) r g b\n{rows}"),
        ("frames/classSegmentation/Camera_0/classgt_00003.png", "colors.txt", rows),
    ]


@pytest.mark.parametrize(("label_name", "sidecar_name", "content"), format_sidecars())
def test_a_sidecar_names_the_classes(tmp_path, label_name, sidecar_name, content):
    has_ids = isinstance(content, dict) and 0 in content
    path = save_image(tmp_path / label_name, np.uint16(SCENE) if has_ids else OWN_COLORS[SCENE])
    sidecar = tmp_path / sidecar_name
    sidecar.parent.mkdir(exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content)
    sidecar.write_text(text, "utf-8-sig")
    assert np.array_equal(decode_files(path), [EXPECTED])
    with pytest.raises(Sim2RealError, match=r"no pixel of any scored class.*Tree, 25%\)"):
        decode_files(path, classes=["pallet", "forklift"])
    sidecar.write_text(text[:-7])
    with pytest.raises(Sim2RealError, match=f"{sidecar.name} is corrupt"):
        decode_files(path)


@pytest.mark.parametrize(
    ("image", "road", "other"),
    [
        (OWN_COLORS[SCENE], {"real": "#0AC800"}, {"real": ["#0fc896", [16, 200, 180]]}),
        (np.uint16(SCENE * 1000), {"real": 0, "synthetic": 5000}, {"real": [5000, 6000]}),
        (to_palette_image(SCENE, OWN_COLORS), {"real": "#0ac800"}, {"real": [5, 6]}),
        (CARLA_IDS, {}, {"real": ["Cars", 2]}),
        (CITYSCAPES_COLORS[SCENE], {"synthetic": 3}, {"real": ["car", "sidewalk"]}),
    ],
)
def test_classes_select_ids_colors_and_names(tmp_path, image, road, other):
    classes = {"absent": {"real": []}, "other": other, "road": road}
    labels = decode_files(save_image(tmp_path / "1.png", image), classes=classes, domain="real")
    assert np.array_equal(labels[0], np.select([SCENE == 0, SCENE >= 5], [2, 1], IGNORED))


def test_255_classes_are_the_limit(tmp_path):
    classes = {f"class {index}": {"synthetic": 254 - index} for index in range(255)}
    labels = decode_files(save_image(tmp_path / "1.png", np.uint8(SCENE)), classes=classes)
    assert np.array_equal(labels[0], 254 - SCENE)
    with pytest.raises(ValidationError, match="256 classes, and the limit is 255"):
        parse_classes(classes | {"last": {}})


@pytest.mark.parametrize(
    ("image", "classes", "cause"),
    [
        (CITYSCAPES_COLORS[SCENE], {"sky": {"synthetic": [70, 130, 180]}}, 'write "#4682b4"'),
        (CARLA_IDS, {"road": {"synthetic": "#804080"}, "car": {}}, "cannot contain '#804080'"),
        (CARLA_IDS, {"road": {"synthetic": 77}}, "no pixel of any scored class"),
        (CARLA_IDS, ["road", "forklift"], "with no class 'forklift'.*one of unlabeled, road"),
        (CARLA_IDS, ["person", "Pedestrians"], "both select"),
    ],
)
def test_classes_that_contradict_the_labels_are_rejected(tmp_path, image, classes, cause):
    with pytest.raises(Sim2RealError, match=cause):
        decode_files(save_image(tmp_path / "1.png", image), classes=classes)


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        ({"road": {"real": [128, 64, 128]}}, 'write "#804080"'),
        ({"a": {"real": [1, 2]}, "b": {"real": 2}}, "real = 2 is in both 'a' and 'b'"),
        ({"road": 7}, "names no domain"),
        ({"road": {"sim": 7}}, "Extra inputs"),
        *(
            ({"road": {"real": value}}, "is not an id")
            for value in ("7", "804080", "#fff", -1, True)
        ),
    ],
)
def test_an_ambiguous_classes_table_is_rejected(classes, cause):
    with pytest.raises(ValidationError, match=cause):
        parse_classes(classes)


def test_virtual_kitti_labels_need_no_color_table(samples, tmp_path):
    scene = samples / "data/official/vkitti_2.0.3/Scene01/15-deg-left"
    path = scene / "frames/classSegmentation/Camera_0/classgt_00350.png"
    labels = decode_files(save_image(tmp_path / path.name, Image.open(path)))
    assert np.array_equal(labels, decode_files(path)) and CLASSES.index("road") in labels
