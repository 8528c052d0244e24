"""Does misalignment between the pairs cause the blur of a U-Net that is trained with L1?"""

from torch import Tensor

from sim2real_lib.data.streets.dataset import STREETS
from sim2real_lib.evaluation.results import MisalignmentRow, Studies
from sim2real_lib.evaluation.studies.inputs import open_split
from sim2real_lib.metrics.scores import compute_total_variation
from sim2real_lib.training.experiment import Experiment


def run_misalignment_study(studies: Studies, experiment: Experiment) -> dict[float, Tensor]:
    """Train at each misalignment, and score on aligned val frames. Return two examples of each."""
    aligned = build_streets_experiment(experiment, 0)
    val, generated = open_split(aligned, "val"), {}
    for misalignment in sorted({0, *experiment.settings.studies.misalignments}):
        run = build_streets_experiment(experiment, misalignment).ensure_run("unet")
        generated[misalignment] = val.translate_frames(run.translator())
    scores = aligned.scorer("val")({str(m): frames for m, frames in generated.items()}, ["lpips"])
    real_variation = compute_total_variation(val.real)
    studies.misalignment = [
        MisalignmentRow.model_validate(
            {"misalignment": m, "sharpness": compute_total_variation(frames) / real_variation}
            | scores[str(m)]
        )
        for m, frames in generated.items()
    ]
    indices = aligned.frames["val"].select_example_indices(2)
    return {misalignment: frames[indices] for misalignment, frames in generated.items()}


def build_streets_experiment(experiment: Experiment, misalignment: float) -> Experiment:
    """The same settings and seed, on the built-in streets rendered with `misalignment`."""
    directory = experiment.output_directory.resolve() / "trials" / f"misalignment-{misalignment:g}"
    trial = Experiment(data=STREETS, seed=experiment.seed, out=str(directory))
    streets = experiment.settings.streets.model_copy(update={"misalignment": float(misalignment)})
    trial.settings = experiment.settings.model_copy(update={"streets": streets})
    return trial
