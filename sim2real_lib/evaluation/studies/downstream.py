"""Does a segmenter that is trained on translated frames do better on real ones?"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from sim2real_lib.data.labels import LabelledFrames
from sim2real_lib.data.splits import build_jackknife_masks
from sim2real_lib.evaluation.results import DownstreamScore, LabelCounts, Studies
from sim2real_lib.evaluation.studies.inputs import StudySplit, Translators
from sim2real_lib.evaluation.studies.recording import (
    NO_TRAINING_LABELS,
    ONE_CLASS,
    check_inputs,
    load_or_compute,
    record_intervals,
    record_label_counts,
)
from sim2real_lib.metrics.intervals import Estimate
from sim2real_lib.metrics.segmentation import (
    compute_confusion_matrices,
    estimate_miou,
    predict_labels,
)
from sim2real_lib.models.translator import Translator
from sim2real_lib.training.segmenter import train_segmenter

logger = logging.getLogger(__name__)

MIN_SEED_COUNT = 3


def run_downstream_study(
    studies: Studies, translators: Translators, train: StudySplit, real: LabelledFrames | None
) -> None:
    """Record each method's downstream mIoU on the real labelled frames."""
    inputs = {
        NO_TRAINING_LABELS: train.annotations[0],
        "no real labelled frames were given": real,
        ONE_CLASS: train.class_names[1:],
    }
    if not check_inputs(studies, "downstream", inputs) or real is None:
        return
    estimates = {}
    for method, method_translators in translators.items():
        logger.info(f"downstream: training segmenters on {method}.")
        estimates[method] = estimate_downstream_miou(method_translators, train, real)
    record_intervals(studies, "downstream", estimates)
    real_counts = LabelCounts(
        labelled=len(real.frames),
        unlabelled=len(real.label_files.unmatched_frames),
        unmatched_labels=len(real.label_files.unmatched_labels),
    )
    record_label_counts(studies, train.class_names, train=train.label_counts, real=real_counts)
    studies.labelled_frames = len(real.frames)
    studies.downstream = {
        method: DownstreamScore(miou=estimate.mean, by_seed=estimate.scores[:, 0].tolist())
        for method, estimate in estimates.items()
    }


def estimate_downstream_miou(
    translators: Sequence[Translator], train: StudySplit, real: LabelledFrames
) -> Estimate:
    """Train one segmenter per seed, cycling through one method's translators."""
    experiment, (indices, labels) = train.experiment, train.annotations
    options = experiment.settings.studies.segmenter_steps, experiment.device, experiment.dtype
    training_sets = [train.translate_frames(translator, indices) for translator in translators]
    matrices = []
    for seed in range(max(MIN_SEED_COUNT, len(training_sets))):
        frames = training_sets[seed % len(training_sets)]
        arguments = frames, labels, real.frames, real.labels, len(train.class_names), seed, *options
        result = load_or_compute(experiment.output_directory, evaluate_segmenter, *arguments)
        matrices.append(result["confusion_matrices"])
    return estimate_miou(matrices, *build_jackknife_masks(real.files))


def evaluate_segmenter(
    frames: Tensor,
    labels: Tensor,
    real_frames: Tensor,
    real_labels: Tensor,
    class_count: int,
    seed: int,
    step_count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """Train a segmenter on `frames`, and test it on `real_frames`."""
    segmenter = train_segmenter(
        frames, labels, step_count, seed, device, dtype, class_count=class_count
    )
    predictions = predict_labels(segmenter, real_frames)
    return {"confusion_matrices": compute_confusion_matrices(predictions, real_labels, class_count)}
