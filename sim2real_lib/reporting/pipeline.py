"""From data to article: the implementation of `make report` and `make studies`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sim2real_lib.data.labels import CLASSES
from sim2real_lib.data.manifest import is_builtin_dataset
from sim2real_lib.evaluation.results import read_results
from sim2real_lib.evaluation.studies.inputs import read_real_labelled_frames, read_split_labels
from sim2real_lib.files import acquire_lock, remove_temporary_files, resolve_user_path, write_json
from sim2real_lib.methods import METHODS
from sim2real_lib.models import pretrained
from sim2real_lib.models.segmenter import Segmenter
from sim2real_lib.reporting import notebooks
from sim2real_lib.reporting.article import NOTEBOOK_INPUTS_FILE, build_article
from sim2real_lib.reporting.quarto import find_quarto_command
from sim2real_lib.settings import MINIATURE
from sim2real_lib.training.experiment import Experiment

logger = logging.getLogger(__name__)


def build_report(
    profile: str, data: str, seeds: Sequence[int], out: str | None, labelled: str | None = None
) -> Path:
    """Run the notebooks, render the article, and return the path of its page.

    If `labelled` is not None, the companion notebooks run too. It is a directory of real labelled
    frames, or "" for those of the dataset.
    """
    experiment = Experiment(profile, data, out=out)
    seeded_experiments = experiment.copy_for_seeds(seeds)
    seeds = [seeded.seed for seeded in seeded_experiments]
    output_directory = experiment.output_directory

    # Whatever can fail for an external reason is checked now, not after hours of training.
    find_quarto_command()
    if not is_builtin_dataset(data):  # rendering and downloading are slow, so they come last
        _ = experiment.manifest
    fetch_pretrained_weights(seeded_experiments[0])
    parameters = {"profile": profile, "data": data, "out": out or ""}
    description = f"building the report in {output_directory}"
    with acquire_lock(output_directory / "site", description), experiment.share_output_directory():
        logger.info("Preparing the frames of %s", experiment.data_name)
        experiment.describe_data()
        if labelled is not None:
            check_study_inputs(experiment, labelled)
        with acquire_lock(output_directory / "notebooks", description):  # `article` waits for it
            run_notebooks(experiment, parameters, seeds, labelled)
        logger.info("Rendering the article")
        return build_article(output_directory)


def run_notebooks(
    experiment: Experiment, parameters: dict[str, Any], seeds: Sequence[int], labelled: str | None
) -> None:
    output_directory = experiment.output_directory
    remove_temporary_files(output_directory / "notebooks")
    source_paths = notebooks.list_notebooks(companions=labelled is not None)
    for source_path in source_paths:  # so that a failure cannot leave a mixture of two reports
        notebooks.get_executed_path(source_path, output_directory).unlink(missing_ok=True)
    if labelled is not None:
        (output_directory / "studies.json").unlink(missing_ok=True)

    # These two notebooks score the runs of all seeds, so they execute last, and once.
    scoring_parameters: dict[str, dict[str, Any]] = {
        "evaluation": parameters | {"seeds": seeds},
        "studies": parameters | {"seeds": seeds, "labelled": labelled},
    }
    source_paths.sort(key=lambda path: notebooks.get_subject(path) in scoring_parameters)
    for source_path in source_paths:
        subject = notebooks.get_subject(source_path)
        if subject in scoring_parameters:
            notebooks.run_notebook(source_path, output_directory, scoring_parameters[subject])
        elif subject in METHODS and subject not in experiment.methods:
            reason = "Skipped, because the data has no pairs."
            notebooks.skip_notebook(source_path, output_directory, reason)
        else:
            # A notebook may edit its recipe, so it runs for every seed. The first seed's is kept.
            for seed in reversed(seeds):
                notebooks.run_notebook(source_path, output_directory, parameters | {"seed": seed})
    write_json(output_directory / NOTEBOOK_INPUTS_FILE, read_results(output_directory).inputs)


def fetch_pretrained_weights(experiment: Experiment) -> None:
    """Download and check the pretrained weights that the four stages and their metrics need."""
    settings = experiment.settings
    if not experiment.get_run("turbo").exists:  # stage 4 loads all three, so its run implies them
        logger.info("Loading the pretrained weights. The first time, they are downloaded.")
        pretrained.LPIPS()
        pretrained.Inception(settings.inception)
        pretrained.load_clip(settings.turbo.critic_size)
    if settings.turbo.backbone != MINIATURE:
        from sim2real_lib.models.backbone import fetch_backbone  # diffusers is slow to import

        directory = resolve_user_path(settings.turbo.backbone)
        fetch_backbone(directory if directory.is_dir() else settings.turbo.backbone)


def check_study_inputs(experiment: Experiment, labelled: str) -> None:
    """Read the labels and load the pretrained weights that the companion notebooks need."""
    read_real_labelled_frames(experiment, labelled)
    for split in ("train", "test"):
        read_split_labels(experiment, split)
    for name in pretrained.FEATURE_EXTRACTOR_NAMES:
        pretrained.load_feature_extractor(name)
    Segmenter(len(CLASSES))
