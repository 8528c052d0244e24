import pytest

from sim2real_lib.cli import main
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.settings import load_profile


def test_paper_is_the_experiment_as_specified():
    paper = load_profile("paper")
    assert (paper.size, paper.inception) == ((256, 384), "fid")
    whole_frames = {"crop": "none", "decay": False}
    assert paper.paired.model_dump() == whole_frames | {
        "steps": None,
        "epochs": 100,
        "checkpoints": 100,
        "batch": 4,
        "learning_rate": 2e-4,
        "critic_learning_rate": 2e-4,
        "unet_width": 16,
        "transformer_width": 12,
        "patchgan_width": 64,
        "synthetic_gain": 1,
        "l1_weight": 100,
    }
    assert paper.paired.count_steps(1554) == 100 * 389
    assert paper.turbo.model_dump() == whole_frames | {
        "backbone": "stabilityai/sd-turbo",
        "steps": 5000,
        "epochs": None,
        "checkpoints": 5000 // 500,
        "batch": 1,
        "learning_rate": 1e-5,
        "skip_learning_rate": 1e-5,
        "critic_learning_rate": 1e-5,
        "unet_rank": 128,
        "vae_rank": 4,
        "critic_size": (224, 224),
        "cycle_l1": 1,
        "cycle_lpips": 10,
        "identity_l1": 1,
        "identity_lpips": 1,
        "adversarial": 0.5,
    }


@pytest.mark.parametrize("name", ["smoke", "quick", "long"])
def test_smaller_profiles_drop_no_part_of_a_method(name):
    settings = load_profile(name)
    numbers = [*dict(settings.paired).values(), *dict(settings.turbo).values()]
    assert all(value > 0 for value in numbers if isinstance(value, float))
    assert name == "smoke" or min(settings.paired.checkpoints, settings.turbo.checkpoints) >= 3


def test_steps_replace_inherited_epochs(make_experiment):
    settings = make_experiment("[paired]\nsteps = 3", extends="paper").settings
    assert (settings.paired.count_steps(1554), settings.paired.batch) == (3, 4)


def test_an_unknown_profile_lists_the_known_ones():
    with pytest.raises(SystemExit, match=r"Unknown profile 'fast'.*long, paper, quick, smoke"):
        main(["report", "--profile", "fast"])


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[paired]\nstepz = 3", "paired.stepz: unknown setting"),
        ("[paird]\nsteps = 3", "paird: unknown setting"),
        ("[turbo]\nbatch = 0", "turbo.batch: .*greater than 0"),
        ("[turbo]\nlearning_rate = nan", "turbo.learning_rate"),
        ("[paired]\nsteps = 1\nepochs = 1", "either steps or epochs"),
        ("[miniature]\nvae_widths = [6, 8, 8, 8]", "miniature.vae_widths.*multiple of 4"),
    ],
)
def test_an_invalid_setting_is_named(make_experiment, toml, message):
    with pytest.raises(Sim2RealError, match=message):
        make_experiment(toml)


def list_numeric_settings():
    """Yield each setting's dotted name and its value."""
    for table, values in load_profile("smoke").model_dump().items():
        items = values.items() if isinstance(values, dict) else [(None, values)]
        for key, value in items:
            if not isinstance(value, str | bool):
                yield f"{table}.{key}" if key else table, value


@pytest.mark.parametrize(
    ("number", "message"),
    [("10_000_000_000", r"less than or equal to \d+"), ("inf", ""), ("nan", ""), ("-1", "")],
)
def test_every_number_has_a_limit(tmp_path, number, message):
    for name, value in list_numeric_settings():
        text = f"[{', '.join([number] * len(value))}]" if isinstance(value, tuple) else number
        (path := tmp_path / "custom.toml").write_text(f'extends = "smoke"\n{name} = {text}')
        with pytest.raises(Sim2RealError, match=f"{name}.*{message}"):
            load_profile(path)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("paired.unet_width = 100000", "unet_width: .* 256"),
        (f"seeds = {list(range(1001))}", "seeds: .*at most 1000"),
        ("streets = {train_scenes = 9998, frames = 1000}", "is 10,000,000, .*limit is 1,000,000"),
        (
            "size = [4096, 4096]\nstreets.frames = 2000",
            "frames x pixels .*limit is 100,000,000,000",
        ),
        ("size = [1024, 2048]\npaired = {batch = 257, crop = 'none'}", "paired: batch x pixels"),
    ],
    ids=["width", "seed count", "frame count", "dataset pixels", "batch pixels"],
)
def test_an_excessive_size_names_its_limit(make_experiment, toml, message):
    with pytest.raises(Sim2RealError, match=message):
        make_experiment(toml)


def test_the_limits_admit_a_large_experiment(make_experiment):
    toml = "size = [4096, 4096]\npaired = {steps = 5_000_000, batch = 32, unet_width = 128}"
    assert make_experiment(toml, extends="paper").settings.paired.unet_width == 128


@pytest.mark.parametrize("toml", ["", "[paired]\nsteps = 3", "[paired]\nextends = 'quick'"])
def test_an_incomplete_profile_without_extends_is_told_to_add_it(tmp_path, toml):
    (path := tmp_path / "custom.toml").write_text(toml)
    with pytest.raises(Sim2RealError, match='first line `extends = "quick"`'):
        load_profile(path)
