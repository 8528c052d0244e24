import os
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.slow

# Runs the command. Each rank saves its own networks, and may stop after a checkpoint.
SCRIPT = """
import os, sys, torch
from sim2real_lib.cli import main
from sim2real_lib.models.translator import get_trainable_state
from sim2real_lib.training import run, trainer

directory, stop, *arguments = sys.argv[1:]
prepare, recipes = trainer.prepare_recipe, []
trainer.prepare_recipe = lambda *a: recipes.append(prepare(*a)) or recipes[-1]
if stop == "stop":
    run.Run.save_history = lambda *_: os._exit(9)
main(arguments)
state = get_trainable_state(recipes[-1].collect_networks())
torch.save(state, f"{directory}/{os.environ['RANK']}.pt")
"""


def launch_torchrun(experiment, tmp_path, method, *program):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--profile", tmp_path / "custom.toml", "--data", experiment.data, "--device=cpu"]
    command += [*program, "train", method, *options, "--out", experiment.output_directory]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # torchrun's default, which conftest hides
    options = {"env": environment, "capture_output": True, "text": True, "timeout": 600}
    return subprocess.run(list(map(str, command)), **options)


def test_two_processes_take_the_unet_steps_of_one_and_fill_the_same_run(make_experiment, tmp_path):
    """Five frames in batches of three and two: the first is sharded unevenly. Then four and one."""
    for batch in (3, 4):
        toml = f"precision = 'fp32'\n[paired]\nsteps = 2\nbatch = {batch}"
        alone, both = (
            make_experiment(toml, "alone").ensure_run("unet"),
            make_experiment(toml, f"both{batch}"),
        )
        result = launch_torchrun(both, tmp_path, "unet", "-m", "sim2real_lib")
        assert (result.returncode, result.stdout) == (0, f"{both.get_run('unet').directory}\n"), (
            result.stderr
        )
        run = both.fit(both.recipe("unet"))  # as the notebook would
        assert "2 processes" in run.record.hardware
        assert run.history[0].losses == pytest.approx(alone.history[0].losses, rel=1e-5)
        # Adam's first moments are the gradients, which its normalized step would hide.
        actual, expected = (
            torch.cat(
                [
                    s["exp_avg"].flatten()
                    for s in state["optimizers"]["translator"]["state"].values()
                ]
            )
            for state in (run.load_state(), alone.load_state())
        )
        assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("method", ["pix2pix", "turbo"])
def test_two_optimizers_resume_with_equal_ranks(make_experiment, tmp_path, method):
    experiment = make_experiment("[paired]\ncheckpoints = 2\n[turbo]\ncheckpoints = 2")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    if method == "pix2pix":
        assert launch_torchrun(experiment, tmp_path, method, script, tmp_path, "stop").returncode
    result = launch_torchrun(experiment, tmp_path, method, script, tmp_path, "go")
    assert result.returncode == 0, result.stderr
    assert ("resuming from step 2" in result.stderr) == (method == "pix2pix")
    saved = experiment.get_run(method).load_state()["networks"]
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), saved, rtol=0, atol=0)
