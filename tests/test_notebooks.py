"""The notebooks' structure and exercise answers, their figures' style, and the notebook runner."""

import re
import shutil

import jupytext
import matplotlib
import nbformat
import numpy as np
import pytest

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import hash_files
from sim2real_lib.reporting import notebooks
from sim2real_lib.reporting.figures import STYLE, plot_titled_images, save_figure

each_notebook = pytest.mark.parametrize(
    "source_path", notebooks.list_notebooks(), ids=lambda path: path.stem
)


def assert_clean_outputs(source_path, output_directory):
    """The executed notebook has a figure, nothing on stderr, and no path of this machine."""
    notebook = jupytext.read(notebooks.get_executed_path(source_path, output_directory))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert str(output_directory.parent) not in str(outputs) and "site-packages" not in str(outputs)


def hash_run_weights(output_directory):
    return hash_files(sorted(output_directory.glob("runs/*/*/*.safetensors")))


@each_notebook
def test_a_notebook_has_the_parts_of_a_lesson(source_path):
    cells = jupytext.read(source_path).cells
    text = "\n".join(cell.source for cell in cells)
    assert re.search(r"(?s)\?\*\*.*\*\*Assumes:.*\*\*Takes:", cells[0].source)
    assert re.search(r"(?s)## What we learned.*\*\*Next\.\*\*.*\?", cells[-1].source)
    assert "$$" in text and "show_source(" in text and "by hand" in text.lower()
    assert text.count("**Exercise ") == text.count("<details>") in (2, 3)


@pytest.mark.slow
@each_notebook
def test_the_answers_run_cleanly_and_keep_the_articles_runs(
    source_path, studies_directory, tmp_path
):
    output_directory = shutil.copytree(studies_directory, tmp_path / "out")
    notebook = jupytext.read(source_path)
    answers = re.findall(r"(?s)<details>.*?```python\n(.*?)```", notebook.cells[-2].source)
    assert len(answers) >= 2
    notebook.cells += map(nbformat.v4.new_code_cell, answers)
    jupytext.write(notebook, tmp_path / source_path.name)
    parameters = {"profile": "smoke", "out": str(output_directory)}
    notebooks.run_notebook(tmp_path / source_path.name, output_directory, parameters)
    assert_clean_outputs(source_path, output_directory)
    assert_clean_outputs(source_path, studies_directory)
    assert hash_run_weights(output_directory) == hash_run_weights(studies_directory)
    assert not list(output_directory.rglob("*.earlier-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import os; os._exit(1)", "the kernel died"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_failing_cell_is_named_and_leaves_no_finished_notebook(tmp_path, cell, cause):
    source_path = tmp_path / "01_broken.py"
    header = notebooks.list_notebooks()[0].read_text().partition("# %%")[0]
    source_path.write_text(f"{header}# %%\nbefore = 1\n\n# %%\n{cell}\n\n# %%\nafter = 2\n")
    with pytest.raises(Sim2RealError, match=rf"01_broken\.py failed in cell 2 .*{cause}"):
        notebooks.run_notebook(source_path, tmp_path, {})
    assert [path.name for path in (tmp_path / "notebooks").iterdir()] == ["01_broken.partial.ipynb"]


def test_a_misspelled_parameter_is_an_error(tmp_path):
    with pytest.raises(Sim2RealError, match="no profil in its parameters cell"):
        notebooks.run_notebook(notebooks.list_notebooks()[0], tmp_path, {"profil": "smoke"})


def test_a_figure_has_the_style_and_leaves_rcparams_unchanged(tmp_path):
    rc_before = {key: matplotlib.rcParams[key] for key in STYLE}
    title = r"$\invalid$"  # would raise on saving if it were parsed as mathtext
    figure = plot_titled_images({title: np.zeros((3, 4, 6))}, columns=1)
    save_figure(figure, tmp_path / "figure.png")
    assert figure.get_constrained_layout()
    assert figure.axes[0].title.get_fontsize() == STYLE["axes.titlesize"]
    assert {key: matplotlib.rcParams[key] for key in STYLE} == rc_before != STYLE
