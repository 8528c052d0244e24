"""The datasets that DATA can name instead of a path."""

from collections.abc import Callable
from pathlib import Path

from sim2real_lib.data.download import download_dataset
from sim2real_lib.data.layouts import DEFAULT_DOWNLOAD
from sim2real_lib.data.streets import STREETS
from sim2real_lib.settings import Settings


def prepare_streets(settings: Settings, output_directory: Path) -> Path:
    from sim2real_lib.data.streets.dataset import render_dataset  # imports torch

    return render_dataset(settings.streets, settings.size, output_directory / "data")


# name -> function of (settings, output_directory) that returns the data directory
BUILTIN_DATASETS: dict[str, Callable[[Settings, Path], Path]] = {
    STREETS: prepare_streets,
    DEFAULT_DOWNLOAD.name: lambda settings, output_directory: download_dataset(),
}
