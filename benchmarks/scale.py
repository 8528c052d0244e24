"""Measure the time and peak memory of three commands, on KITTI's pair count and ten times that.

python -m benchmarks.scale
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from sim2real_lib.data.layouts.kitti import SCENES

DOMAINS = "synthetic", "real"


def create_dataset(directory: Path, scale: int) -> None:
    """Create KITTI's scenes, each `scale` times as long, from links to a few frames of streets."""
    measure_command("train", "identity", "--out", streets := directory.with_name("streets"))
    real_paths = cycle(sorted(streets.glob("data/*/real/*.png")))
    for scene, (_, frame_count) in SCENES.items():
        for domain in DOMAINS:
            (directory / domain / scene).mkdir(parents=True)
        for index, path in zip(range(scale * frame_count), real_paths, strict=False):
            for domain in DOMAINS:
                source = path.parents[1] / domain / path.name
                (directory / domain / scene / f"{index}.png").symlink_to(source)


def measure_command(*arguments: object) -> str:
    """Run `sim2real` with `arguments`; return its time and peak resident memory as text."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "sim2real_lib", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    peak_gb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return f"{arguments[0]} {time.perf_counter() - start_time:.1f} s, {peak_gb:.2f} GB"


def main() -> None:
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            data, out, profile = (Path(directory, name) for name in ("data", "out", "epoch.toml"))
            create_dataset(data, scale)
            profile.write_text('extends = "quick"\n[paired]\nepochs = 1\ncheckpoints = 1\n')
            run = out / "runs/unet/seed-7"
            print(
                f"{scale * sum(frame_count for _, frame_count in SCENES.values())} pairs",
                measure_command("pairs", data),
                measure_command(
                    "train", "unet", "--profile", profile, "--data", data, "--out", out
                ),
                measure_command("translate", run, data / "synthetic", out / "frames"),
                sep="; ",
                flush=True,
            )


if __name__ == "__main__":
    main()
