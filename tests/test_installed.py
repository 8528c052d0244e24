"""The package as users get it: the installed wheel, and what importing it loads and changes."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import CHECKOUT, extract_page_text, run_cli, save_noise

from sim2real_lib.cli import main

MARKUP_NAME = """<i>"a" 'b' $c$ {{< var size >}} {d}"""

# Runs the third-party imports in argv[1] first, so that their side effects are not counted.
IMPORT_CHECK = """
import importlib, logging, os, sys, warnings
import matplotlib

def get_process_state():
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        "rcParams": {key: repr(value) for key, value in dict.items(matplotlib.rcParams)},
        "loggers": {
            name: (logger.level, list(logger.handlers), list(logger.filters), logger.propagate)
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger)
            and (logger.level or logger.handlers or logger.filters or not logger.propagate)
        },
        "environment": dict(os.environ),
        "warning filters": dict.fromkeys(map(repr, warnings.filters), True),
    }

exec(sys.argv[1], {})
before = get_process_state()
for module_name in sys.argv[2:]:
    importlib.import_module(module_name)
    for kind, state in get_process_state().items():
        changed = [key for key in state | before[kind] if state.get(key) != before[kind].get(key)]
        assert not changed, f"importing {module_name} changed {kind}: {changed}"
"""


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    generated = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.ipynb")
    source_directory = shutil.copytree(CHECKOUT, directory / "source", ignore=generated)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"]
    options = ["--no-build-isolation", "--target", directory / "site"]
    subprocess.run([*pip, *options, source_directory], check=True)
    return directory / "site"


@pytest.mark.slow
def test_the_package_contains_every_source_file(site_packages):
    subdirectories = {"sim2real_lib": "", "notebooks": "notebooks", "report": "report"}
    for name, subdirectory in subdirectories.items():
        installed_directory = site_packages / "sim2real_lib" / subdirectory
        for path in (CHECKOUT / name).rglob("[!.]*.*"):
            if path.suffix not in (".pyc", ".ipynb") and ".ipynb_checkpoints" not in path.parts:
                assert (installed_directory / path.relative_to(CHECKOUT / name)).exists()


@pytest.mark.slow
def test_the_wheel_builds_the_article_of_unpaired_frames_and_escapes_their_names(
    site_packages, tmp_path
):
    data_directory = tmp_path / MARKUP_NAME
    for domain, frame_count in [("A", 3), ("B", 4)]:
        for scene_index, scene in enumerate([MARKUP_NAME, "y", "z"]):
            for index in range(frame_count):
                path = data_directory / f"train{domain}" / scene / f"{MARKUP_NAME}_{index}.png"
                save_noise(path, 9 * scene_index + index)
    environment = os.environ | {"PYTHONPATH": str(site_packages)}
    process = run_cli(
        "studies", "--profile=smoke", "--data", data_directory, cwd=tmp_path, env=environment
    )
    assert process.returncode == 0, process.stderr
    output_directory = tmp_path / "build" / f"{MARKUP_NAME}-smoke"
    results = json.loads((output_directory / "results.json").read_text())
    assert results["provenance"]["commit"].startswith("version")  # so this was not the checkout
    metrics = {method: set(scores) for method, scores in results["scores"]["test"].items()}
    assert metrics == {m: {"kid", "kid_std"} for m in ("identity", "color", "turbo", "realtime")}

    studies = json.loads((output_directory / "studies.json").read_text())
    assert set(studies["left_out"]) == {"downstream", "layout"} and "turbo" in studies["flicker"]

    site_directory = output_directory / "site"
    for page_path in site_directory.rglob("*.html"):
        html = page_path.read_text()
        assert '<i>"a"' not in html and str(tmp_path) not in html
    text = extract_page_text(site_directory / "index.html")
    assert text.count(MARKUP_NAME) == 2
    assert "This data has no pairs" in text and "Regression." not in text
    assert "Skipped: the simulator’s training frames have no labels" in text
    assert MARKUP_NAME in extract_page_text(site_directory / "notebooks/01_data.html")
    assert "no pairs" in extract_page_text(site_directory / "notebooks/02_unet.html")


def test_a_missing_quarto_is_reported_before_any_training(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(SystemExit, match="pip install quarto-cli"):
        main(["report", "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "forbidden_module"),
    [
        ("import sim2real_lib.cli as cli; cli.build_parser()", "numpy"),
        ("import sim2real_lib.inference, sim2real_lib.training.recipes.paired", "diffusers"),
    ],
)
def test_help_imports_no_library_and_small_models_no_diffusers(code, forbidden_module):
    check = f"{code}; import sys; sys.exit({forbidden_module!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.slow
def test_importing_every_module_changes_no_process_state():
    paths = sorted((CHECKOUT / "sim2real_lib").rglob("[!.]*.py"))
    module_names = [
        ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__")
        for path in paths
        if path.stem != "__main__"
    ]
    imports = {
        ast.unparse(node)
        for path in paths
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    third_party = sorted(line for line in imports if not re.search("sim2real_lib|__future__", line))
    # Only the variables that start Python: this process's own may already hold a side effect.
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    command = [sys.executable, "-c", IMPORT_CHECK, "\n".join(third_party), *module_names]
    process = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
