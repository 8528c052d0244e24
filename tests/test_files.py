import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sim2real_lib.files import (
    acquire_lock,
    ensure_cached_directory,
    remove_temporary_files,
    write_atomically,
    write_json,
)

WRITER_SCRIPT = """
import pathlib, sys
from sim2real_lib.files import acquire_lock, write_atomically

directory = pathlib.Path(sys.argv[1])
with (
    acquire_lock(directory / "file.json", "testing"),
    write_atomically(directory / "file.json") as file,
    write_atomically(directory / "caches" / "old-key") as cache,
):
    file.write_text("[")
    cache.mkdir()
    (cache / "entry").touch()
    print(flush=True)
    input()
"""


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


def test_temporary_files_stay_while_their_writer_lives_and_go_after_it_is_killed(tmp_path):
    def build_cache():
        ensure_cached_directory(tmp_path / "caches/key", lambda path: (path / "entry").touch())

    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        live_files = list_files(tmp_path)
        remove_temporary_files(tmp_path)
        build_cache()
        assert set(live_files) < set(list_files(tmp_path))
        writer.kill()
    with acquire_lock(tmp_path / "file.json", "testing"):
        write_json(tmp_path / "file.json", [])
    build_cache()
    cache_files = ["caches/key", "caches/key/.checksums.json", "caches/key/entry"]
    assert list_files(tmp_path) == ["caches", *cache_files, "file.json"]


def test_only_temporary_files_that_match_the_pattern_are_removed(tmp_path):
    kept_names = [".partial-data-b.txt", ".partial-draft-d.png", "a-1.png"]
    for name in [*kept_names, ".partial-lock-a-1.png", ".partial-123-c.png"]:
        (tmp_path / name).touch()
    remove_temporary_files(tmp_path, "*.png")
    assert list_files(tmp_path) == kept_names


def test_a_second_holder_logs_the_first_and_waits(tmp_path, caplog):
    def acquire_second_lock():
        with acquire_lock(tmp_path / "out.mp4", "writing the second video"):
            return list(events)

    events = []
    with ThreadPoolExecutor() as executor, acquire_lock(tmp_path / "out.mp4", "writing a video"):
        second = executor.submit(acquire_second_lock)
        wait_until(lambda: caplog.messages)
        events.append("released")
    assert second.result() == ["released"] and not list_files(tmp_path)
    assert set(caplog.messages) == {f"Waiting, because process {os.getpid()} is writing a video."}


def test_contended_locks_exclude_each_other(tmp_path):
    def increment_counter(_):
        with acquire_lock(path, "counting"):
            path.write_text(str(int(path.read_text()) + 1))

    (path := tmp_path / "counter").write_text("0")
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(increment_counter, range(200)))
    assert path.read_text() == "200"


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list_files(tmp_path) == ["file"]
