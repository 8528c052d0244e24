"""The setup that make runs, with stub programs in place of conda, uv, Python and pip."""

import os
import re
import shutil
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[1]
INPUT_FILES = (".python-version", "environment.yml", "constraints.txt", "pyproject.toml")
PYTHON_VERSION = (CHECKOUT / ".python-version").read_text().strip()
SYSTEM_PROGRAMS = "cat cksum cp ln make mkdir mktemp readlink rm sh"

# One script serves as every program. It logs its command line, which $FAIL_ON and $SIGNAL_ON match.
STUB = r"""#!/bin/sh
name=${0##*/}
if [ "$name $1" = "python -I" ]; then cat "${0%/bin/*}/version"; exit; fi
echo "$name $*" >>"$CALL_LOG"
case "$name $*" in *"${SIGNAL_ON:-never}"*) kill "-$SIGNAL" "$PPID"; exit 1 ;; esac

create_environment() {
  mkdir "$1" "$1/bin" && cp "$STUB" "$1/bin/python" && echo "$2" >"$1/version" || exit 1
}
add_programs() {
  for program; do cp "$STUB" ".venv/bin/$program"; done
}
case "$name $*" in
  "python3 -m venv"*) [ ! -f .python-version ] && create_environment "$3" 3.15 || exit 1 ;;
  "python -m pip install --quiet uv") cp "$STUB" "${0%/*}/uv" ;;
  "uv venv"*) create_environment .venv "$(cat .python-version)" ;;
  *" env create"*)
    create_environment .venv "$(cat .python-version)"
    mkdir .venv/conda-meta
    add_programs sim2real pytest quarto ;;
  *--editable*) add_programs sim2real pytest ;;
esac
case "$name $*" in *"${FAIL_ON:-never}"*) exit 1 ;; esac
case "$name $*" in *quarto-cli) add_programs quarto ;; esac
echo "output of $name"
"""


@dataclass
class Machine:
    """A checkout, and a PATH with a few system programs and the stubs that a test installs."""

    root: Path

    def __post_init__(self):
        self.checkout = self.root / "it's (a) $directory"
        self.venv = self.checkout / ".venv"
        self.calls = []
        shutil.copytree(CHECKOUT / "scripts", self.checkout / "scripts")
        for name in (*INPUT_FILES, "Makefile"):
            shutil.copy(CHECKOUT / name, self.checkout)
        (self.root / "bin").mkdir()
        (self.root / "tmp").mkdir()
        for name in SYSTEM_PROGRAMS.split():
            (self.root / "bin" / name).symlink_to(shutil.which(name))
        (self.root / "stub").write_text(STUB)
        (self.root / "stub").chmod(0o755)

    def install_stubs(self, *names):
        for name in names:
            shutil.copy(self.root / "stub", self.root / "bin" / name)

    def run_make(self, target="report", **variables):
        """Run make, and store the command lines of the stubs that it ran in `calls`."""
        log_path = self.root / "calls.log"
        log_path.write_text("")
        paths = {"PATH": "bin", "TMPDIR": "tmp", "STUB": "stub", "CALL_LOG": "calls.log"}
        environment = {name: str(self.root / path) for name, path in paths.items()} | variables
        process = subprocess.run(
            ["make", target], cwd=self.checkout, env=environment, capture_output=True, text=True
        )
        self.calls = log_path.read_text().splitlines()
        return process

    def has_call(self, text):
        return any(text in call for call in self.calls)

    def edit_constraints(self):
        with (self.checkout / "constraints.txt").open("a") as file:
            file.write("example==1\n")


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("conda", ["micromamba", "mamba", "conda"])
def test_conda_creates_the_environment_once(machine, conda):
    machine.install_stubs(conda, "uv", "python3")
    process = machine.run_make()
    assert process.stdout == "output of sim2real\n"  # the setup writes to standard error
    create, report = machine.calls
    assert create == f"{conda} env create --yes --prefix {machine.venv} --file environment.yml"
    assert report.startswith("sim2real report")

    (machine.checkout / "pyproject.toml").touch()  # only the content counts
    assert machine.run_make().stderr == ""
    assert machine.calls == [report]


@pytest.mark.parametrize(("target", "command"), [("report", "sim2real"), ("test", "pytest")])
def test_another_python_version_alone_is_enough(machine, target, command):
    machine.install_stubs("python3")
    assert machine.run_make(target).returncode == 0
    assert machine.has_call("pip install --quiet uv")
    assert machine.has_call(f"uv venv --no-project --python =={PYTHON_VERSION}.*")
    assert machine.has_call("python -m pip install --constraint constraints.txt --editable")
    assert (machine.venv / "bin/quarto").exists()
    assert machine.calls[-1].startswith(command)
    assert not list((machine.root / "tmp").iterdir())


def test_uv_and_quarto_on_the_path_are_used(machine):
    machine.install_stubs("uv", "quarto")
    assert machine.run_make().returncode == 0
    assert not machine.has_call("--quiet uv") and not machine.has_call("quarto-cli")


def test_uv_installs_pip_where_python_has_no_ensurepip(machine):
    machine.install_stubs("uv")
    assert machine.run_make(FAIL_ON="ensurepip").returncode == 0
    assert machine.has_call("uv pip install --python .venv pip")


def test_a_failed_quarto_download_keeps_the_environment_and_is_retried(machine):
    machine.install_stubs("uv")
    process = machine.run_make("test", FAIL_ON="quarto-cli")
    assert "https://quarto.org" in process.stderr and machine.has_call("pytest")
    machine.run_make("data")
    assert machine.calls == ["sim2real download"]
    machine.run_make()
    assert machine.has_call("quarto-cli") and not machine.has_call("--editable")


@pytest.mark.parametrize("installer", ["conda", "uv"])
def test_an_environment_of_another_python_version_is_rebuilt(machine, installer):
    machine.install_stubs(installer)
    machine.run_make()
    (machine.venv / "version").write_text("3.11\n")
    process = machine.run_make()
    assert process.returncode == 0 and f"3.11, not {PYTHON_VERSION}" in process.stderr
    assert (machine.venv / "version").read_text().strip() == PYTHON_VERSION


@pytest.mark.parametrize(
    ("installer", "update", "create"),
    [("conda", "env update", "env create"), ("uv", "--editable", "uv venv")],
)
def test_new_requirements_update_in_place_until_an_update_fails(machine, installer, update, create):
    machine.install_stubs(installer)
    machine.run_make()
    machine.edit_constraints()
    assert machine.run_make().returncode == 0
    assert machine.has_call(update) and not machine.has_call(create)

    machine.edit_constraints()
    assert machine.run_make(FAIL_ON=update).returncode != 0
    assert machine.run_make().returncode == 0 and machine.has_call(create)


@pytest.mark.parametrize(
    ("installer", "failing_call", "message"),
    [
        ("conda", "env create", "did not finish"),
        ("python3", "-m venv", "Cannot install uv"),
        ("python3", "--quiet uv", "Cannot install uv"),
        ("python3", "uv venv", f"Put python{PYTHON_VERSION} on PATH"),
        ("python3", "--editable", "did not finish"),
    ],
)
def test_a_failed_setup_leaves_no_files(machine, installer, failing_call, message):
    machine.install_stubs(installer)
    process = machine.run_make(FAIL_ON=failing_call)
    assert process.returncode != 0 and message in process.stderr
    assert not machine.has_call("sim2real report")
    assert not [*machine.checkout.glob(".venv*"), *(machine.root / "tmp").iterdir()]
    assert machine.run_make().returncode == 0


@pytest.mark.parametrize("signal_name", ["TERM", "KILL"])
def test_an_interrupted_setup_is_not_reused(machine, signal_name):
    machine.install_stubs("uv")
    assert machine.run_make(SIGNAL_ON="--editable", SIGNAL=signal_name).returncode != 0
    assert machine.venv.exists() == (signal_name == "KILL")
    assert machine.run_make().returncode == 0 and machine.has_call("uv venv")


def test_a_setup_in_progress_is_not_deleted(machine):
    machine.install_stubs("uv")
    machine.venv.mkdir()
    (machine.checkout / ".venv.lock").symlink_to(str(os.getpid()))
    assert f"Process {os.getpid()} is setting up .venv" in machine.run_make().stderr
    assert machine.venv.exists() and not machine.calls


def test_a_linked_environment_is_never_modified(machine):
    machine.install_stubs("conda")
    machine.run_make()
    linked_venv = machine.venv.rename(machine.root / "linked")
    machine.venv.symlink_to(linked_venv)
    (linked_venv / "bin/quarto").unlink()
    paths = sorted(linked_venv.rglob("*"))

    machine.edit_constraints()
    assert "not updated" in machine.run_make().stderr and len(machine.calls) == 1
    (linked_venv / "version").write_text("3.11\n")
    assert "Remove the link" in machine.run_make().stderr and not machine.calls
    assert machine.venv.is_symlink() and sorted(linked_venv.rglob("*")) == paths


def test_the_gpu_tests_fail_without_a_cuda_device(machine):
    machine.install_stubs("conda")
    assert machine.run_make("test-gpu").returncode == 0 and machine.has_call("pytest -m gpu")
    assert machine.run_make("test-gpu", FAIL_ON="cuda.is_available").returncode != 0


def test_the_version_files_agree():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    conda_versions = dict(re.findall(r"- (\w+)=(\S+)", (CHECKOUT / "environment.yml").read_text()))
    lines = (CHECKOUT / "constraints.txt").read_text().splitlines()[1:]
    pins = {canonicalize_name(name): pin for name, pin in (line.split("==") for line in lines)}
    assert project["requires-python"] == f">={PYTHON_VERSION}"
    assert conda_versions == {"python": PYTHON_VERSION, "quarto": pins["quarto-cli"]}
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            assert str(requirement.specifier) == f">={pins[canonicalize_name(requirement.name)]}"


def test_every_subpackage_is_packaged():
    setuptools = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["setuptools"]
    directories = {path.parent for path in (CHECKOUT / "sim2real_lib").rglob("*.py")}
    packages = {".".join(directory.relative_to(CHECKOUT).parts) for directory in directories}
    assert packages <= set(setuptools["packages"])
