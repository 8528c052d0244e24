"""Execute the notebooks, each in a fresh kernel, and read the executed notebooks."""

import base64
import io
import json
import logging
import os
import re
import time
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from PIL import Image

from sim2real_lib import GC_THRESHOLD
from sim2real_lib.devices import BATCH_MODE_VARIABLE
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import find_source_directory, write_atomically
from sim2real_lib.methods import METHODS

logger = logging.getLogger(__name__)

NOTEBOOK_DIRECTORY = find_source_directory("notebooks")
PARTIAL_SUFFIX = ".partial.ipynb"


def list_notebooks(companions: bool = True) -> list[Path]:
    """Return the source paths in reading order. The companions are those `make studies` adds."""
    paths = sorted(NOTEBOOK_DIRECTORY.glob("[0-9][0-9]_*.py"))
    return [path for path in paths if companions or not is_companion(path)]


def get_subject(source_path: Path) -> str:
    """Return "unet" for 02_unet.py."""
    return source_path.stem.partition("_")[2]


def is_companion(source_path: Path) -> bool:
    subject = get_subject(source_path)
    return subject == "studies" or (subject in METHODS and METHODS[subject].companion)


def read_heading(source_path: Path) -> str:
    return jupytext.read(source_path).cells[0].source.splitlines()[0].lstrip("# ")


def get_executed_path(source_path: Path, output_directory: Path) -> Path:
    return output_directory / "notebooks" / f"{source_path.stem}.ipynb"


class CurrentInterpreterKernelManager(AsyncKernelManager):
    """Starts a batch-mode kernel on `sys.executable`, ignoring the user's registered kernels."""

    @property
    def kernel_spec(self) -> KernelSpec:
        # tqdm warns on import that ipywidgets is absent, before a cell can set a warning filter.
        filters = filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:IProgress not found"])
        environment = {BATCH_MODE_VARIABLE: "1", "PYTHONWARNINGS": ",".join(filters)}
        return KernelSpec(**get_kernel_dict(), env=environment)


def run_notebook(source_path: Path, output_directory: Path, parameters: dict[str, Any]) -> None:
    """Execute a notebook. The result is renamed to its final path only if every cell ran."""
    executed_path = get_executed_path(source_path, output_directory)
    partial_path = executed_path.with_suffix(PARTIAL_SUFFIX)
    executed_path.unlink(missing_ok=True)
    executed_path.parent.mkdir(parents=True, exist_ok=True)
    notebook = jupytext.read(source_path)
    notebook.metadata.pop("jupytext", None)
    nbformat.write(notebook, partial_path)
    # papermill calls str.format on its paths.
    path_template = str(partial_path.resolve()).replace("{", "{{").replace("}", "}}")
    if unknown := set(parameters) - set(papermill.inspect_notebook(path_template)):
        names = ", ".join(sorted(unknown))  # papermill would only warn
        raise Sim2RealError(f"{source_path} has no {names} in its parameters cell.")

    seed_suffix = f", seed {parameters['seed']}" if "seed" in parameters else ""
    logger.info("Running %s%s", source_path.name, seed_suffix)
    start_time = time.monotonic()
    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        papermill.execute_notebook(
            path_template,
            path_template,
            parameters,
            progress_bar=False,
            shutdown_kernel="immediate",
            kernel_manager_class=CurrentInterpreterKernelManager,
            extra_arguments=[
                "--IPKernelApp.capture_fd_output=False",  # progress bars reach the terminal
                f"--IPKernelApp.exec_lines=__import__('gc').set_threshold({GC_THRESHOLD})",
                "--log-level=CRITICAL",
            ],
        )
    except papermill.PapermillExecutionError as error:
        cause = f"{error.ename}: {error.evalue}"
        raise build_execution_error(source_path, partial_path, cause) from error
    except DeadKernelError as error:
        cause = "the kernel died, most often because it ran out of memory"
        raise build_execution_error(source_path, partial_path, cause) from error
    if find_failed_cell(partial_path):  # papermill treats sys.exit(0) as success
        raise build_execution_error(source_path, partial_path, "SystemExit")
    partial_path.replace(executed_path)
    logger.info("Finished %s in %.0f s", source_path.name, time.monotonic() - start_time)


def find_failed_cell(notebook_path: Path) -> str | None:
    """Describe the code cell at which execution stopped, or return None if every cell ran."""
    cells = [cell for cell in jupytext.read(notebook_path).cells if cell.cell_type == "code"]
    states = [cell.metadata.get("papermill", {}) for cell in cells]
    for number, (cell, state) in enumerate(zip(cells, states, strict=True), start=1):
        # A cell that killed its kernel may or may not have an execution count, but it is the last
        # one that started.
        is_last_started = number < len(cells) and not states[number].get("start_time")
        if state.get("exception") or is_last_started or (cell.source and not cell.execution_count):
            return f"cell {number} (`{cell.source.strip().partition('\n')[0]}`)"
    return None


def build_execution_error(source_path: Path, partial_path: Path, cause: str) -> Sim2RealError:
    failed_cell = find_failed_cell(partial_path) or "its last cell"
    return Sim2RealError(
        f"{source_path.name} failed in {failed_cell}: {cause}\n"
        f"The partially executed notebook is {partial_path}. Finished runs are kept."
    )


def skip_notebook(source_path: Path, output_directory: Path, reason: str) -> None:
    """Write a placeholder with the notebook's heading and `reason` as its executed notebook."""
    placeholder = jupytext.reads(f"# {read_heading(source_path)}\n\n{reason}\n", "md")
    executed_path = get_executed_path(source_path, output_directory)
    executed_path.with_suffix(PARTIAL_SUFFIX).unlink(missing_ok=True)
    with write_atomically(executed_path) as temporary_path:
        nbformat.write(placeholder, temporary_path)
    logger.info("%s: %s", source_path.name, reason)


def read_executed_notebook(path: Path) -> tuple[NotebookNode, dict[str, Image.Image]]:
    """Return the notebook, and the figures in it that `lesson.show` named for the article."""
    advice = f"Run `make {'studies' if is_companion(path) else 'report'}` with the same options"
    try:
        content = json.loads(path.read_bytes())
        if not (isinstance(content, dict) and content.get("nbformat") == 4):
            raise ValueError("it is not a notebook of format 4")
        nbformat.validate(content)
        notebook = nbformat.v4.to_notebook(content)
        return notebook, extract_named_figures(notebook)
    except FileNotFoundError as error:
        raise Sim2RealError(f"{path} is missing. {advice}.") from error
    except (OSError, ValueError, KeyError, SyntaxError, nbformat.ValidationError) as error:
        cause = str(error).partition("\n")[0]
        raise Sim2RealError(
            f"{path} is corrupt or truncated ({cause}). {advice}: it reuses the finished runs."
        ) from error


def extract_named_figures(notebook: NotebookNode) -> dict[str, Image.Image]:
    """Decode every PNG output, so that a corrupt one raises, and return those with a name."""
    figures = {}
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if "image/png" in output.get("data", {}):
            image = Image.open(io.BytesIO(base64.b64decode(output.data["image/png"])))
            image.load()
            if name := output.metadata.get("figure"):
                figures[name] = image.convert("RGB")
    return figures


def publish_notebook(notebook: NotebookNode, path: Path, profile: str, data_name: str) -> None:
    """Write `notebook` to `path` for Quarto, with the user's paths replaced by names."""
    for cell in notebook.cells:
        image_metadata = (
            output.get("metadata", {}).get("image/png", {}) for output in cell.get("outputs", [])
        )
        if alt_text := " ".join(entry["alt"] for entry in image_metadata if "alt" in entry):
            cell.metadata["fig-alt"] = alt_text  # Quarto reads it from the cell's metadata
        if "injected-parameters" in cell.metadata.get("tags", []):
            lines = [f"profile = {json.dumps(profile)}", f"data = {json.dumps(data_name)}"]
            lines += re.findall(r"(?m)^seeds? = .*", cell.source)
            # The escape is the same string to Python, but Quarto no longer parses a shortcode.
            cell.source = "\n".join(["# This run", *lines]).replace("{", r"\x7b")
    notebook.metadata.pop("papermill", None)
    nbformat.write(notebook, path)
