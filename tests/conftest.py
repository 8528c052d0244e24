import gc
import html
import os
import re
import shlex
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from sim2real_lib.devices import DEVICE_VARIABLE, configure_process, release_cached_memory
from sim2real_lib.training.experiment import Experiment

CHECKOUT = Path(__file__).parents[1]
TWO_CHECKPOINTS = "[paired]\nsteps = 6\ncheckpoints = 2\n[turbo]\nsteps = 2\ncheckpoints = 2\n"
SETUP_FILES = [
    ".venv",
    ".python-version",
    "Makefile",
    "constraints.txt",
    "environment.yml",
    "pyproject.toml",
    "scripts",
]

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    configure_process()
    # A fixed thread count keeps bit-for-bit comparisons valid on a machine with other load.
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    if not is_gpu_session(config):  # a process has one device, and the other tests expect the CPU
        os.environ[DEVICE_VARIABLE] = "cpu"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file on one worker, and all tests that share the output of `make report` too."""
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("make" if "clone" in item.fixturenames else item.path.stem)
        )


@pytest.fixture(scope="module", autouse=True)
def release_memory():
    """The tests of SD-Turbo at full size need the memory that the other worker no longer uses."""
    yield
    gc.collect()
    release_cached_memory()


def is_gpu_session(config):
    return config.option.markexpr == "gpu" and torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not is_gpu_session(item.config):
        pytest.skip("runs with `make test-gpu` on a CUDA device")


@pytest.fixture(scope="session")
def samples():
    directory = Path(os.environ.get("SIM2REAL_SAMPLES", "")) / "data" / "kitti-pairs"
    if not directory.is_dir():
        pytest.skip("SIM2REAL_SAMPLES does not name a directory of reference frames and outputs")
    return directory.parents[1]


@pytest.fixture
def random_weights():
    from benchmarks.stubs import use_random_weights

    with use_random_weights():
        yield


def save_noise(path, seed=0, size=(48, 32), gain=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3))
    Image.fromarray((gain * pixels).astype(np.uint8)).save(path)


def save_pairs(synthetic, real, names):
    """Each synthetic frame is noise, and its real counterpart is the same noise, darker."""
    for name in names:
        seed = zlib.crc32(f"{synthetic.name}{name}".encode())
        save_noise(synthetic / f"{name}.png", seed)
        save_noise(real / f"{name}.png", seed, gain=0.6)


def train_method(experiment, method="unet"):
    return experiment.fit(experiment.recipe(method))


def list_archived_runs(run):
    return sorted(run.directory.parent.glob("*.earlier-*"))


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "sim2real_lib", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """The directory of each method's run, trained at 32x48."""
    experiment = Experiment("smoke", out=str(tmp_path_factory.mktemp("trained")))
    return {method: experiment.ensure_run(method).directory for method in experiment.methods}


def find_readme_commands(pattern):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (CHECKOUT / "README.md").read_text())
    commands = (shlex.split(line, comments=True) for line in "".join(blocks).splitlines())
    return [words for words in commands if re.fullmatch(pattern, " ".join(words))]


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """A directory in which `make` runs with this environment."""
    directory = tmp_path_factory.mktemp("clone") / "it's (a) $directory"
    shutil.copytree(CHECKOUT / "notebooks", directory / "notebooks")
    for name in SETUP_FILES:
        (directory / name).symlink_to(CHECKOUT / name)
    return directory


def run_make(target, clone):
    """Run the README's command with the smoke profile. Return the output directory and the log."""
    (command,), out = find_readme_commands(f"make {target}"), "build/streets-quick"
    options = ["--no-print-directory", "PROFILE=smoke", f"OUT={out}"]
    result = subprocess.run([*command, *options], cwd=clone, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{out}/site/index.html\n"
    return clone / out, result.stderr


@pytest.fixture(scope="session")
def report_directory(clone):
    output_directory, log = run_make("report", clone)
    assert "pix2pix: 100%" in log  # progress reaches the terminal
    assert "training starts again" not in log  # the evaluation accepts the notebooks' runs
    return shutil.copytree(output_directory, clone / "report-output")


@pytest.fixture(scope="session")
def studies_directory(clone, report_directory):
    for pattern in ("results.json", "notebooks/*", "evaluations/*/*-0.png"):
        for path in (clone / "build/streets-quick").glob(pattern):
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    output_directory, log = run_make("studies", clone)
    assert "is rebuilt" in log and "Traceback" not in log
    assert "pix2pix: finished earlier" in log and "training starts again" not in log
    return output_directory


def extract_page_text(page):
    body = re.sub(r"(?s)<(script|style)\b.*?</\1>", "", page.read_text(encoding="utf-8"))
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", body)).split())


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    from sim2real_lib.models.miniature import Miniature

    directory = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    Miniature((8, 8, 16, 16), (16, 16)).save_pretrained(directory)
    return directory


@pytest.fixture
def data(tmp_path):
    """Three scenes of noise: five training frames, and three each in val and test."""
    directory = tmp_path / "data"
    names = [
        f"{scene}_{n}" for scene, count in zip("abc", (5, 3, 3), strict=True) for n in range(count)
    ]
    save_pairs(directory / "synthetic", directory / "real", names)
    (directory / "splits.toml").write_text('train = ["a"]\nval = ["b"]\ntest = ["c"]\n')
    return directory


@pytest.fixture
def make_experiment(tmp_path, data):
    """Creates an experiment on `data`, from the smoke profile and further lines of TOML."""

    def create_experiment(toml="", out="out", extends="smoke"):
        profile = tmp_path / "custom.toml"
        profile.write_text(f'extends = "{extends}"\n{toml}')
        return Experiment(str(profile), str(data), out=str(tmp_path / out))

    return create_experiment
