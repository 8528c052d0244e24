"""A loopback server serves small archives in the published layout, with injected failures."""

import hashlib
import io
import re
import tarfile
import threading
import time
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from sim2real_lib.cli import main
from sim2real_lib.data import download
from sim2real_lib.data.download.http import MAX_ATTEMPTS, MAX_DELAY_SECONDS
from sim2real_lib.data.layouts.kitti import SCENES, KittiLayout
from sim2real_lib.data.manifest import open_dataset, read_manifest
from sim2real_lib.devices import configure_process
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.settings import load_profile

FRAMES = [(scene, number) for scene in SCENES for number in range(3)]
TRACKING, RGB = "data_tracking_image_2.zip", "vkitti_2.0.3_rgb.tar"
CONTENTS = {
    TRACKING: [
        f"{subset}/image_02/{scene}/{number:06}.png"
        for subset in ("training", "testing")
        for scene, number in [*FRAMES, *(("0003", number) for number in range(30))]
    ],
    RGB: [
        f"Scene{scene[2:]}/{weather}/frames/rgb/Camera_{camera}/rgb_{number:05}.jpg"
        for scene, number in FRAMES
        for weather in ("clone", "fog")
        for camera in "01"
    ]
    + ["../../Scene01/clone/frames/rgb/Camera_0/rgb_00009.jpg"],
    "vkitti_2.0.3_classSegmentation.tar": [
        "Scene01/clone/colors.txt",
        "Scene01/clone/frames/classSegmentation/Camera_0/classgt_00000.png",
    ],
    "data_semantics.zip": [
        f"training/{kind}/000000_10.png" for kind in ("image_2", "semantic", "instance")
    ],
    "vkitti_1.3.1_rgb.tar": [
        f"vkitti_1.3.1_rgb/{scene}/clone/{number:05}.png" for scene, number in FRAMES
    ],
}


def build_archive(name):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(noise).save(image := io.BytesIO(), "png")
    buffer, png_bytes = io.BytesIO(), image.getvalue()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as file:
            for member in CONTENTS[name]:
                file.writestr(member, png_bytes)
    else:
        with tarfile.open(fileobj=buffer, mode="w") as file:
            for member in CONTENTS[name]:
                (info := tarfile.TarInfo(member)).size = len(png_bytes)
                file.addfile(info, io.BytesIO(png_bytes))
    return buffer.getvalue()


ARCHIVES = {name: build_archive(name) for name in CONTENTS}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, server = self.path[1:], self.server
        pending_failures = server.failures.get(name, [])
        failure = pending_failures.pop(0) if pending_failures else None
        body, status, headers = ARCHIVES[name], 200, {}
        if failure == "corrupt":
            body = body.replace(b"IDAT", b"IDAX")
        if failure == "html":
            body, headers = b"<html>Please register</html>", {"Content-Type": "text/html"}
        elif failure and failure[:3].isdigit():  # a status code, and optionally Retry-After
            body, status = b"", int(failure[:3])
            headers = {"Retry-After": failure[4:]} if failure[4:] else {}
        elif failure not in ("no ranges", "no ranges, drop"):
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"]).groups()
            start = int(first) if first else max(0, len(body) - int(last))
            end = min(len(body), int(last) + 1) if first and last else len(body)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(body)}"
            body, status = body[start:end], 206
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        body = body[: len(body) // 2] if failure in ("drop", "no ranges, drop") else body
        body = body[:300] if failure == "drop early" else body
        server.sent_bytes[name] = server.sent_bytes.get(name, 0) + len(body)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failures, server.sent_bytes, server.cache_directory = (
            {},
            {},
            tmp_path / "home" / "cache",
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        local_archives = [
            replace(
                archive,
                host=archive.host and f"http://127.0.0.1:{server.server_port}",
                byte_count=len(ARCHIVES[archive.name]),
                md5=hashlib.md5(ARCHIVES[archive.name]).hexdigest(),
            )
            for archive in KittiLayout.archives
        ]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(KittiLayout, "archives", local_archives)
        monkeypatch.setattr(download, "user_cache_path", lambda _: server.cache_directory)
        monkeypatch.setattr(KittiLayout, "expected_pair_counts", dict.fromkeys(SCENES, 3))
        yield server
        server.shutdown()


def list_files(directory):
    return [path for path in directory.rglob("[!.]*") if path.is_file()]


def test_pair_counts_match_the_experiment():
    counts = {split: 0 for split, _ in SCENES.values()}
    for split, count in SCENES.values():
        counts[split] += count
    assert counts == {"train": 1554, "val": 233, "test": 339}


def test_download_shows_the_license_and_fetches_required_members_once(server, tmp_path, capfd):
    configure_process()
    manifest = open_dataset("kitti", load_profile("smoke"), tmp_path)
    assert manifest.to_dict()["splits"] == {"train": 9, "val": 3, "test": 3}
    assert "CC BY-NC-SA" in capfd.readouterr().err
    assert len(list_files(tmp_path)) == len(list_files(manifest.directory)) == 15 + 15 + 2 + 2
    assert server.sent_bytes[TRACKING] < len(ARCHIVES[TRACKING]) / 3
    server.sent_bytes.clear()
    main(["download"])
    assert not server.sent_bytes
    (deleted_path := manifest.splits["val"].real[0].path).unlink()
    main(["download"])
    assert list(server.sent_bytes) == [TRACKING] and deleted_path.exists()


def test_dropped_connection_resumes(server):
    server.failures = {RGB: ["drop", "drop"], TRACKING: ["drop", None, None, "drop"]}
    download.download_dataset()
    assert server.sent_bytes[RGB] < len(ARCHIVES[RGB]) + 2 * 2**16


@pytest.fixture
def delays(monkeypatch):
    monkeypatch.setattr(time, "sleep", (delays := []).append)
    return delays


@pytest.mark.parametrize("name", [RGB, TRACKING])
def test_failures_count_only_while_no_byte_arrives(server, delays, name):
    transient_failures = ["503", "429", "500", "502", "504", "408", "drop early"]
    server.failures = {name: [None] * (name == TRACKING) + transient_failures * 12}
    paths = read_manifest(download.download_dataset()).paths
    assert not server.failures[name] and len(paths) == 30
    assert len({path.read_bytes() for path in paths}) == 1


@pytest.mark.parametrize(
    ("name", "failure"), [(RGB, "503"), (TRACKING, "503"), (RGB, "no ranges, drop")]
)
def test_a_transfer_without_progress_is_abandoned(server, delays, name, failure):
    server.failures = {name: [failure] * 99}
    with pytest.raises(Sim2RealError, match=f"(?s){name} could not be used.*again to resume"):
        download.download_dataset()
    assert len(delays) == MAX_ATTEMPTS - 1


def test_retry_after_is_obeyed_up_to_a_limit(server, delays):
    server.failures = {RGB: ["429 7", "503 86400", "503 Fri, 01 Jan 2100 00:00:00 GMT", "503 soon"]}
    download.download_dataset()
    assert delays == [7, MAX_DELAY_SECONDS, MAX_DELAY_SECONDS, 0.2 * 2**3]


def test_tar_download_restarts_if_the_server_ignores_ranges(server):
    server.failures = {RGB: ["drop", "no ranges"]}
    assert len(read_manifest(download.download_dataset()).paths) == 30


@pytest.mark.parametrize(
    ("name", "failure", "cause"),
    [
        (TRACKING, "no ranges", "does not support range requests"),
        (TRACKING, "html", "an HTML page"),
        (TRACKING, "corrupt", "Bad CRC"),
        (RGB, "html", "an HTML page"),
        (RGB, "404", "404"),
        (RGB, "corrupt", "MD5"),
    ],
)
def test_failed_download_names_the_url_leaves_no_corrupt_file_and_can_be_rerun(
    server, name, failure, cause
):
    server.failures = {name: [failure] * 99}
    with pytest.raises(
        SystemExit, match=rf"(?s)http://\S+/{name} .*{cause}.*manually into .*kitti"
    ):
        main(["download"])
    assert not (server.cache_directory / "kitti" / name).exists()
    assert not list_files(server.cache_directory / "kitti" / name[:-4])
    server.failures = {}
    assert len(read_manifest(download.download_dataset()).paths) == 30


@pytest.mark.parametrize("synthetic", [RGB, "vkitti_1.3.1_rgb.tar"])
def test_directory_of_archives_is_a_dataset_and_is_not_modified(server, tmp_path, synthetic):
    (archive_directory := tmp_path / "archives").mkdir()
    for name in (TRACKING, synthetic):
        (archive_directory / name).write_bytes(ARCHIVES[name])
    assert open_dataset(str(archive_directory), load_profile("smoke"), tmp_path).to_dict()[
        "scenes"
    ]["test"] == ["0018"]
    assert not server.sent_bytes and len(list_files(archive_directory)) == 2
    main(["download", "--archives", str(archive_directory)])
    assert not {TRACKING, synthetic} & set(server.sent_bytes)


def test_missing_pairs_are_counted(server, monkeypatch):
    monkeypatch.setitem(KittiLayout.expected_pair_counts, "0020", 837)
    with pytest.raises(Sim2RealError, match="scene 0020 has 3 of its 837 pairs"):
        download.download_dataset()
