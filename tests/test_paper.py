import hashlib
import math
import os
import pickle
from unittest import mock

import pytest
import torch
from torch_fidelity import feature_extractor_inceptionv3 as inception

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.evaluation.scoring import evaluate_methods
from sim2real_lib.models import pretrained
from sim2real_lib.models.legacy_weights import read_legacy_state_dict


@pytest.mark.slow
def test_the_paper_profile_runs_with_only_backbone_sizes_steps_and_inception_changed(
    make_experiment, backbone
):
    paper = make_experiment(
        f"size = [32, 48]\ninception = 'torchvision'\n[paired]\nepochs = 1\n"
        f"[turbo]\nsteps = 2\nbackbone = '{backbone}'",
        extends="paper",
    )
    results = evaluate_methods(paper, [7])
    assert [copy.seed for copy in paper.copy_for_seeds()] == [7, 8, 9]
    assert not (paper.output_directory / "miniature").exists()
    assert all(math.isfinite(v) for row in results.scores["test"].values() for v in row.values())
    trained = {m: (run.steps, run.select_by) for m, run in results.runs.items() if run.steps}
    assert trained == {
        "unet": (2, "l1"),
        "pix2pix": (2, "lpips"),
        "transformer": (2, "l1"),
        "turbo": (2, "kid"),
    }

    for optimizer in paper.recipe("pix2pix").optimizers.values():
        assert (type(optimizer), optimizer.defaults["betas"]) == (torch.optim.Adam, (0.5, 0.999))
    turbo = paper.recipe("turbo")
    assert (paper.seed, turbo.max_grad_norm, turbo.loader.__name__) == (7, 10, "UnpairedLoader")
    for optimizer in turbo.optimizers.values():
        assert type(optimizer) is torch.optim.AdamW
        assert {(g["lr"], g["weight_decay"]) for g in optimizer.param_groups} == {(1e-5, 0.01)}


@pytest.mark.slow
def test_the_2015_inception_is_verified_and_equals_torch_fidelitys(monkeypatch, tmp_path):
    """The download is replaced by random weights in the same file format."""
    with (
        mock.patch.object(inception, "load_state_dict_from_url"),
        mock.patch.object(inception.FeatureExtractorInceptionV3, "load_state_dict"),
    ):
        reference = inception.FeatureExtractorInceptionV3("reference", ["2048"])
    torch.manual_seed(0)
    for layer in reference.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    path = tmp_path / "hub/checkpoints/weights-inception-2015-12-05-6726825d.pth"
    path.parent.mkdir(parents=True)
    torch.save(reference.state_dict(), path, _use_new_zipfile_serialization=False)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(Sim2RealError, match="corrupt: its SHA-256 is not 6726825d"):
        pretrained.Inception("fid")

    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(pretrained, "INCEPTION_2015_SHA256", checksum)
    pixels = torch.randint(256, (2, 3, 32, 48), dtype=torch.uint8)
    (expected,) = reference(pixels)
    torch.testing.assert_close(pretrained.Inception("fid")(pixels), expected, rtol=1e-3, atol=1e-3)


def test_the_legacy_reader_reads_tensors_exactly_and_runs_no_code(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    matrix, path = torch.rand(4, 6), tmp_path / "weights.pth"
    state = {"matrix": matrix, "view": matrix.T[2:], "count": torch.tensor(7)}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_legacy_state_dict(path), state, rtol=0, atol=0)
    torch.save({"matrix": Code()}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(pickle.UnpicklingError, match="mkdir is not part of a state dict"):
        read_legacy_state_dict(path)
    assert not (tmp_path / "ran").exists()
