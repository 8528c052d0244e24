"""The article's raster images, built from the example images that the evaluation saved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import uniform_filter

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.evaluation.results import Results
from sim2real_lib.reporting.figures import plot_titled_images, save_figure
from sim2real_lib.reporting.tables import get_method_titles
from sim2real_lib.reporting.variables import select_opening_method

JPEG_OPTIONS: dict[str, Any] = {"quality": 90, "subsampling": 0}  # as PNG, `paper` exceeds 10 MB
MAX_PREVIEW_COUNT = 6  # per run


class ArticleImages:
    def __init__(self, output_directory: Path, results: Results) -> None:
        self.results, self.method_titles = results, get_method_titles(results)
        self.directories = {
            key: output_directory / "evaluations" / name for key, name in results.pictures.items()
        }

    def read_example(self, source: str, example: int | str) -> Image.Image:
        """`source` is "synthetic", "real" or a method; `example` is an index or "large"."""
        if source in self.method_titles:
            return read_evaluation_image(self.directories[source] / f"generated-{example}.png")
        return read_evaluation_image(self.directories["data"] / f"{source}-{example}.png")

    def find_previews(self, method: str) -> dict[int, Path]:
        """Return the preview images of evenly spaced checkpoints of a method, by step."""
        steps = [entry.step for entry in self.results.runs[method].history if entry.step]
        indices = np.linspace(0, len(steps) - 1, min(MAX_PREVIEW_COUNT, len(steps))).round()
        selected_steps = [steps[int(index)] for index in indices]
        paths = {step: self.directories[method] / f"preview-{step}.png" for step in selected_steps}
        return {step: path for step, path in paths.items() if path.exists()}

    def save_images(self, directory: Path) -> None:
        """Write single frames for the page's controls, and image grids for the PDF and slides."""
        titles = {"synthetic": "Synthetic", **self.method_titles, "real": "Real"}
        indices = range(len(self.results.examples))
        frames = {
            f"{source}-{index}": self.read_example(source, index)
            for source in titles
            for index in indices
        }
        opening_method = select_opening_method(self.results)
        frames["before"] = self.read_example("synthetic", "large")
        frames["after"] = self.read_example(opening_method, "large")
        first_and_last_previews = {}
        for method, title in self.method_titles.items():
            previews = self.find_previews(method)
            for step, path in previews.items():
                frames[f"{method}-step-{step}"] = preview = read_evaluation_image(path)
                if step in (min(previews), max(previews)):
                    first_and_last_previews[f"{title}\nstep {step:,}"] = preview
        for name, image in frames.items():
            image.save(directory / f"{name}.jpg", **JPEG_OPTIONS)

        opening = {"Synthetic": frames["before"], titles[opening_method]: frames["after"]}
        pairs = {
            f"{titles[domain]} {index + 1}": frames[f"{domain}-{index}"]
            for domain in ("synthetic", "real")
            for index in indices
        }
        middle_example = {title: frames[f"{source}-1"] for source, title in titles.items()}
        del middle_example[titles["identity"]]  # equal to the synthetic frame
        crop_box = find_detailed_crop(middle_example["Real"])
        crops = {title: image.crop(crop_box) for title, image in middle_example.items()}
        save_image_grid(opening, 2, directory / "opening.jpg")
        save_image_grid(pairs, 3, directory / "pairs.jpg")
        save_image_grid(middle_example, 4, directory / "methods.jpg")
        save_image_grid(crops, 4, directory / "crops.jpg")
        if first_and_last_previews:
            save_image_grid(first_and_last_previews, 4, directory / "checkpoints.jpg")


def read_evaluation_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            image.verify()  # checks every chunk's CRC, which decoding does not
        with Image.open(path) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises SyntaxError for a bad CRC
        state = f"corrupt or truncated ({error})" if path.exists() else "missing"
        raise Sim2RealError(
            f"{path} is {state}. Run `make report` with the same options: it reuses the finished "
            "runs and rebuilds their example images."
        ) from error


def find_detailed_crop(image: Image.Image) -> tuple[int, int, int, int]:
    """Return the box of the square with the largest mean gradient magnitude.

    Its side is a third of the image's shorter side.
    """
    gray = np.asarray(image).mean(-1)
    side = min(gray.shape) // 3
    mean_gradient = uniform_filter(np.hypot(*np.gradient(gray)), side)
    by_corner = mean_gradient[side // 2 :, side // 2 :][: image.height - side, : image.width - side]
    top, left = map(int, np.unravel_index(by_corner.argmax(), by_corner.shape))
    return left, top, left + side, top + side


def save_image_grid(images: Mapping[str, Image.Image], columns: int, path: Path) -> None:
    arrays = {title: np.moveaxis(np.asarray(image), -1, 0) for title, image in images.items()}
    save_figure(plot_titled_images(arrays, columns), path, dpi=130, pil_kwargs=JPEG_OPTIONS)
