"""What the studies share: recording skipped studies and intervals, and caching slow results."""

from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from sim2real_lib.evaluation.results import LabelCounts, Studies
from sim2real_lib.files import ensure_cached_directory
from sim2real_lib.fingerprint import compute_cache_key
from sim2real_lib.metrics.intervals import (
    Estimate,
    compute_pairwise_margins,
    to_confidence_interval,
)

NO_TRAINING_LABELS = "the simulator’s training frames have no labels"
ONE_CLASS = "there is only one class, which a segmenter would always predict"


def check_inputs(studies: Studies, study: str, inputs: Mapping[str, object]) -> bool:
    """Return whether all `inputs` are truthy. The keys of the others become the skip reason."""
    if reasons := [reason for reason, value in inputs.items() if not value]:
        studies.left_out[study] = ", and ".join(reasons)
    else:
        studies.left_out.pop(study, None)
    return not reasons


def record_label_counts(studies: Studies, class_names: list[str], **counts: LabelCounts) -> None:
    studies.classes = class_names
    studies.label_counts = (studies.label_counts or {}) | counts


def record_intervals(studies: Studies, study: str, estimates: Mapping[str, Estimate]) -> None:
    studies.intervals[study] = {
        method: to_confidence_interval(estimate.mean, estimate.margin)
        for method, estimate in estimates.items()
    }
    studies.margins[study] = compute_pairwise_margins(estimates)


def load_or_compute(
    output_directory: Path, function: Callable[..., Mapping[str, Tensor]], *arguments: object
) -> dict[str, Tensor]:
    """Return `function(*arguments)`, cached until an argument or the code it reaches changes."""

    def write_result(directory: Path) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in function(*arguments).items()}
        save_file(tensors, directory / "result.safetensors")

    directory = output_directory / "cache" / "studies" / compute_cache_key(function, *arguments)
    return load_file(ensure_cached_directory(directory, write_result) / "result.safetensors")
