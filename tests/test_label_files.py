"""Finding each frame's own label in the trees that datasets and simulators write."""

import numpy as np
import pytest
from conftest import save_noise
from PIL import Image

from sim2real_lib.data.label_files import find_real_labels, find_synthetic_labels, summarize_labels
from sim2real_lib.data.labels import read_labelled_frames, read_labels
from sim2real_lib.data.manifest import read_manifest
from sim2real_lib.errors import Sim2RealError

FRAME_COUNT = 12
UUID = "fca5422e-28a9-4cef-ad8a-33e4b82282e"
CITYSCAPES_IDS = np.uint8([[11, 23, 23, 21], [11, 26, 21, 21], [8, 7, 7, 22]])


def save_frames(directory, template, numbers=range(FRAME_COUNT)):
    paths = [directory / template.format(number) for number in numbers]
    for seed, path in enumerate(paths):
        save_noise(path, seed)
    return paths


def save_labels(directory, template, numbers=range(FRAME_COUNT), pixels=CITYSCAPES_IDS):
    paths = [directory / template.format(number) for number in numbers]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.repeat(12, 0).repeat(12, 1)).save(path)
    return paths


def open_data(directory, toml='synthetic = "synthetic"'):
    save_frames(directory, "real/{}.png")
    (directory / "data.toml").write_text(f'real = "real"\npaired = false\n{toml}')
    return read_manifest(directory / "data.toml")


@pytest.mark.parametrize(
    ("frame", "label", "others"),
    [
        ("synthetic/rgb_{}.png", "labels/class_{:03}.png", ["synthetic/semseg_{}.png"]),
        ("synthetic/beauty_{}.png", "labels/truthmap_{}.png", []),
        ("synthetic/town01_{}.png", "labels/{}.png", []),
        ("synthetic/town/rgb/{}.png", "labels/town/rgb/{}.png", ["labels/forest/rgb/{}.png"]),
        ("synthetic/images/{}.png", "synthetic/labels/{}.png", []),
        ("synthetic/beauty/{}.png", "synthetic/xyz/{}.png", ["synthetic/instance/{}.png"]),
        (
            "synthetic/rgb_front/{}.png",
            "synthetic/semseg_front/{}.png",
            ["synthetic/semseg_rear/{}.png", "synthetic/semseg_color_front/{}.png"],
        ),
        (
            "synthetic/RGB/{:07}.png",
            "synthetic/GT/LABELS/{:07}.png",
            ["synthetic/GT/COLOR/{:07}.png"],
        ),
        (
            "synthetic/sequence.0/step{}.camera.png",
            "synthetic/sequence.0/step{}.camera.semantic segmentation.png",
            ["synthetic/sequence.0/step{}.camera.instance segmentation.png"],
        ),
        (
            f"synthetic/RGB{UUID}7/rgb_{{}}.png",
            f"synthetic/SemanticSegmentation{UUID}8/segmentation_{{}}.png",
            [],
        ),
        (
            "synthetic/rgb_{:04}.png",
            "synthetic/semantic_segmentation_{:04}.png",
            [
                "synthetic/instance_segmentation_{:04}.png",
                "synthetic/instance_id_segmentation_{:04}.png",
            ],
        ),
        (
            "synthetic/img_Car_0_0_160000000{:02}00000000.png",
            "synthetic/img_Car_0_5_160000000{:02}70000000.png",  # nearer to the next frame
            [
                "synthetic/img_Car_0_3_160000000{:02}00000001.png",
                "synthetic/img_Car_1_5_160000000{:02}00000002.png",
            ],
        ),
    ],
)
def test_each_frame_gets_its_semantic_label(tmp_path, frame, label, others):
    expected = dict(zip(save_frames(tmp_path, frame), save_labels(tmp_path, label), strict=True))
    for template in others:
        save_labels(tmp_path, template)
    assert find_synthetic_labels(open_data(tmp_path)).by_frame == expected


@pytest.mark.parametrize(
    ("frame", "label", "toml"),
    [
        ("sim/a/rgb/{}.png", "sim/a/semseg/{}.png", 'synthetic = "sim/*/rgb"'),
        ("sim/rgb_{}.png", "sim/semantic_segmentation_{}.png", 'synthetic = "sim/rgb_*"'),
        (
            "vkitti_1.3.1_rgb/0001/fog/{:05}.png",
            "vkitti_1.3.1_scenegt/0001/fog/{:05}.png",
            'synthetic = "vkitti_1.3.1_rgb/0001/fog"',
        ),
        ("x/run1/{}.png", "y/export2/{}.png", 'synthetic = "x/run1"\nlabels = "y/export2"'),
        ("x/a/rgb/{}.png", "y/a/seg/{}.png", 'synthetic = "x/a/rgb"\nlabels = "y/*/seg"'),
    ],
)
def test_labels_outside_the_frames_source_are_found(tmp_path, frame, label, toml):
    expected = dict(zip(save_frames(tmp_path, frame), save_labels(tmp_path, label), strict=True))
    save_labels(tmp_path, "y/b/seg/{}.png")
    assert find_synthetic_labels(open_data(tmp_path, toml)).by_frame == expected


@pytest.mark.parametrize(
    ("frame", "label"),
    [
        ("synthetic/{}_{{}}.png", "labels/{}_{{}}.png"),
        ("synthetic/{}/rgb/{{}}.png", "synthetic/{}/seg/{{}}.png"),
        (
            "synthetic/img_{}_0_160000000{{:02}}00000000.png",
            "synthetic/img_{}_5_160000000{{:02}}00005000.png",
        ),
    ],
)
def test_a_missing_label_is_counted_and_not_replaced_by_another(tmp_path, frame, label):
    save_frames(tmp_path, frame.format("forest"))
    frames = save_frames(tmp_path, frame.format("town"))
    labels = save_labels(tmp_path, label.format("town"), range(1, FRAME_COUNT))
    save_labels(tmp_path, label.format("beach"))
    manifest = open_data(tmp_path)
    assert find_synthetic_labels(manifest).by_frame == dict(zip(frames[1:], labels, strict=True))
    used_paths = {frame.path for split in manifest.splits.values() for frame in split.synthetic}
    summary = summarize_labels(manifest)["synthetic"]
    assert summary["labelled"] == len(used_paths & set(frames[1:]))
    assert summary["unlabelled"] == len(used_paths - set(frames[1:]))


@pytest.mark.parametrize("label", ["labels/forest/{}.png", "labels/town/instance_{}.png"])
def test_labels_of_no_frame_are_an_error_that_pairs_only_reports(tmp_path, label):
    save_frames(tmp_path, "synthetic/town/{}.png")
    save_labels(tmp_path, label)
    manifest = open_data(tmp_path)
    with pytest.raises(Sim2RealError, match="No frame has a counterpart"):
        find_synthetic_labels(manifest)
    assert "No frame has a counterpart" in summarize_labels(manifest)["synthetic"]["error"]


def test_two_candidates_for_one_frame_are_named(tmp_path):
    save_frames(tmp_path, "synthetic/{}.png")
    for template in ("synthetic/abc/{}.png", "synthetic/xyz/{}.png"):
        save_labels(tmp_path, template)
    with pytest.raises(Sim2RealError, match=r"Both .*abc.* and .*xyz.*`labels`"):
        find_synthetic_labels(open_data(tmp_path))


def test_the_downloaded_kitti_tree_has_labels_without_a_color_table(tmp_path):
    colors = np.uint8([[(90, 200, 255), (0, 199, 0)], [(100, 60, 100), (255, 127, 80)]])
    for scene in (1, 2, 18):
        directory, numbers = f"Scene{scene:02}/clone/frames", range(2)
        save_frames(
            tmp_path, f"data_tracking_image_2/training/image_02/{scene:04}/{{:06}}.png", numbers
        )
        frames = save_frames(
            tmp_path / "vkitti_2.0.3_rgb" / directory, "rgb/Camera_0/rgb_{:05}.jpg", numbers
        )
        directory = tmp_path / "vkitti_2.0.3_classSegmentation" / directory
        save_labels(directory, "classSegmentation/Camera_0/classgt_{:05}.png", numbers, colors)
    save_frames(tmp_path, "data_semantics/training/image_2/{:06}_10.png", range(3))
    save_labels(tmp_path, "data_semantics/training/semantic/{:06}_10.png", range(3))
    manifest = read_manifest(tmp_path)
    labels = read_labels(find_synthetic_labels(manifest), frames, (2, 2))
    assert labels.tolist() == [[[4, 2], [0, 5]]] * 2
    assert summarize_labels(manifest) == {
        "synthetic": {"labelled": 6, "unlabelled": 0, "unmatched": []},
        "real": {"labelled": 3, "unlabelled": 0, "unmatched": []},
    }


CITY = "val/ulm/ulm_{:06}_000019"


@pytest.mark.parametrize(
    ("source", "frame", "label", "others"),
    [
        ("", "labelled/real/{:03}.JPG", "labelled/labels/{}.png", []),
        (
            "set",
            "set/training/image_2/{:06}_10.png",
            "set/training/semantic/{:06}_10.png",
            ["set/training/instance/{:06}_10.png", "set/training/semantic_rgb/{:06}_10.png"],
        ),
        *(
            (
                source,
                f"set/{frame_directory}/{CITY}_leftImg8bit.png",
                f"set/{label_directory}/{CITY}_gtFine_labelIds.png",
                [
                    f"set/{label_directory}/{CITY}_gtFine_{suffix}.png"
                    for suffix in ("color", "instanceIds", "labelTrainIds")
                ],
            )
            for source, frame_directory, label_directory in [
                ("set", "real", "labels"),
                ("set", "leftImg8bit", "gtFine"),
                ("set/leftImg8bit/val", "leftImg8bit", "gtFine"),
            ]
        ),
    ],
)
def test_labelled_real_frames_are_matched_and_the_rest_listed(
    tmp_path, source, frame, label, others
):
    save_frames(tmp_path, "synthetic/{}.png")
    frames, labels = (
        save_frames(tmp_path, frame, range(3)),
        save_labels(tmp_path, label, range(1, 4)),
    )
    for template in others:
        save_labels(tmp_path, template, range(1, 4))
    manifest = open_data(
        tmp_path, 'synthetic = "synthetic"\n' + f'labelled = "{source}"' * bool(source)
    )
    files = find_real_labels(manifest)
    assert files.by_frame == dict(zip(frames[1:], labels[:2], strict=True))
    assert read_labelled_frames(files, (3, 4)).labels[:, 2].tolist() == [[255, 0, 0, 3]] * 2
    unmatched = [frame.format(0), label.format(3)]
    assert summarize_labels(manifest)["real"] == {
        "labelled": 2,
        "unlabelled": 1,
        "unmatched": unmatched,
    }


def test_cityscapes_test_split_has_no_labels_and_colors_select_the_color_files(tmp_path):
    save_frames(tmp_path, "synthetic/{}.png")
    for name in (CITY, CITY.replace("val", "test")):
        save_frames(tmp_path, f"set/leftImg8bit/{name}_leftImg8bit.png", range(2))
        for suffix in ("color", "labelIds"):
            save_labels(tmp_path, f"set/gtFine/{name}_gtFine_{suffix}.png", range(2))
    manifest = open_data(tmp_path, 'synthetic = "synthetic"\n[classes]\nroad.real = "#804080"')
    files = find_real_labels(manifest, str(tmp_path / "set"))
    assert [path.parts[-3] for path in files.unmatched_frames] == ["test", "test"]
    assert [path.stem.rpartition("_")[2] for path in files.by_frame.values()] == ["color", "color"]
    with pytest.raises(Sim2RealError, match="it has no labels"):
        find_real_labels(manifest, str(tmp_path / "real"))
