"""Do the simulator's labels still describe the translated frames? Stored under `layout`."""

from typing import NamedTuple

import torch
from torch import Tensor

from sim2real_lib.data.classes import IGNORED
from sim2real_lib.data.splits import build_jackknife_masks
from sim2real_lib.evaluation.results import Studies
from sim2real_lib.evaluation.studies.inputs import StudySplit, Translators
from sim2real_lib.evaluation.studies.recording import (
    NO_TRAINING_LABELS,
    ONE_CLASS,
    check_inputs,
    load_or_compute,
    record_intervals,
    record_label_counts,
)
from sim2real_lib.metrics.segmentation import (
    compute_confusion_matrices,
    estimate_miou,
    predict_labels,
)
from sim2real_lib.models.segmenter import Segmenter
from sim2real_lib.training.segmenter import build_segmenter, train_segmenter


class WorstFrame(NamedTuple):
    synthetic: Tensor
    generated: Tensor
    new_errors: Tensor  # (H, W): pixels that are misclassified only after translation


def run_label_consistency_study(
    studies: Studies, translators: Translators, train: StudySplit, test: StudySplit
) -> dict[str, WorstFrame]:
    """Record each method's mIoU. Return the worst frame of each method that changes its input."""
    indices, labels = test.annotations
    inputs = {
        NO_TRAINING_LABELS: train.annotations[0],
        "its test frames have no labels": indices,
        ONE_CLASS: test.class_names[1:],
    }
    if not check_inputs(studies, "layout", inputs):
        return {}
    evaluation_segmenter = ensure_evaluation_segmenter(train)
    synthetic = test.synthetic[indices]
    was_correct = (predict_labels(evaluation_segmenter, synthetic) == labels) & (labels != IGNORED)
    (masks,) = build_jackknife_masks([test.files.synthetic[index] for index in indices])
    estimates, worst_frames = {}, {}
    for method, method_translators in translators.items():
        generated = [test.translate_frames(t, indices) for t in method_translators]
        predictions = [predict_labels(evaluation_segmenter, frames) for frames in generated]
        matrices = [
            compute_confusion_matrices(p, labels, len(test.class_names)) for p in predictions
        ]
        estimates[method] = estimate_miou(matrices, masks)
        if not torch.equal(generated[0], synthetic):
            new_errors = was_correct & (predictions[0] != labels)
            worst = int(new_errors.sum((1, 2)).argmax())
            tensors = synthetic, generated[0], new_errors
            worst_frames[method] = WorstFrame(*(tensor[worst].clone() for tensor in tensors))
    record_intervals(studies, "layout", estimates)
    record_label_counts(studies, test.class_names, train=train.label_counts, test=test.label_counts)
    studies.layout = {method: estimate.mean for method, estimate in estimates.items()}
    return worst_frames


def ensure_evaluation_segmenter(train: StudySplit) -> Segmenter:
    """Train on untranslated frames, for three times the downstream steps, or load the result."""
    experiment, (indices, labels) = train.experiment, train.annotations
    step_count, class_count = (
        3 * experiment.settings.studies.segmenter_steps,
        len(train.class_names),
    )
    options = step_count, experiment.device, experiment.dtype
    arguments = train.synthetic[indices], labels, class_count, *options
    state = load_or_compute(experiment.output_directory, train_evaluation_segmenter, *arguments)
    segmenter = build_segmenter(experiment.device, class_count)
    segmenter.load_state_dict(state)
    return segmenter.eval()


def train_evaluation_segmenter(
    frames: Tensor,
    labels: Tensor,
    class_count: int,
    step_count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """Return its state dict. Style augmentation makes it depend on shapes more than on colours."""
    segmenter = train_segmenter(
        frames, labels, step_count, 0, device, dtype, augment_style=True, class_count=class_count
    )
    return segmenter.state_dict()
