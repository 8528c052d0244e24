"""The Matplotlib style of every figure, and the figures that show images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FIGURE_WIDTH = 7.5  # inches
TITLE_LINE_HEIGHT = 0.23  # inches
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "figure.constrained_layout.use": True,
    "font.size": 11,
    "text.parse_math": False,  # a $ in a scene name is a literal character
}


@contextmanager
def use_style() -> Iterator[None]:
    """Apply STYLE within a `with` block or a decorated function, and restore rcParams after it."""
    with rc_context(STYLE):
        yield


@use_style()
def save_figure(figure: Figure, file: Path | IO[bytes], **options: Any) -> None:
    """Call `savefig` under STYLE: Matplotlib creates tick labels only when it renders."""
    figure.savefig(file, **options)


def image_grid(columns: Mapping[str, Sequence[Any] | Any]) -> Figure:
    """Plot a grid with one column for each `title: images` item. Columns have equal lengths."""
    rows = zip(*columns.values(), strict=True)
    return plot_image_tiles([image for row in rows for image in row], [*columns], len(columns))


def plot_titled_images(images: Mapping[str, Any], columns: int) -> Figure:
    """Plot each `title: image` item, in row-major order."""
    return plot_image_tiles([*images.values()], [*images], columns)


@use_style()
def plot_image_tiles(images: list[Any], titles: list[str], columns: int) -> Figure:
    """Plot `images` in row-major order. Only the first len(titles) of them get a title."""
    height, width = images[0].shape[-2:]
    rows = math.ceil(len(images) / columns)
    lines_per_title = 1 + max(title.count("\n") for title in titles)
    title_height = TITLE_LINE_HEIGHT * lines_per_title * math.ceil(len(titles) / columns)
    figure = Figure((FIGURE_WIDTH, rows * FIGURE_WIDTH / columns * height / width + title_height))
    for index, (image, title) in enumerate(zip_longest(images, titles, fillvalue=""), start=1):
        draw_image(figure.add_subplot(rows, columns, index, title=title), image)
    return figure


def draw_image(ax: Axes, image: Any) -> None:
    """Draw an image (3, H, W), in uint8 or in [0, 1], or a heat map (H, W) in [0, 1]."""
    if image.ndim == 3:
        ax.imshow(np.moveaxis(np.asarray(image), 0, -1))
    else:
        ax.imshow(np.asarray(image), cmap="magma", vmin=0, vmax=1)
    ax.axis("off")
