"""Does a video that is translated frame by frame flicker?"""

from statistics import fmean

from sim2real_lib.data.pairing import find_consecutive_indices
from sim2real_lib.evaluation.results import Studies
from sim2real_lib.evaluation.studies.inputs import StudySplit, Translators
from sim2real_lib.evaluation.studies.recording import check_inputs
from sim2real_lib.metrics.flicker import compute_warping_error


def run_flicker_study(studies: Studies, translators: Translators, test: StudySplit) -> None:
    """Record each method's warping error, and the real video's, divided by the input's."""
    indices, real_indices = map(find_consecutive_indices, test.files)
    (input_error,) = compute_warping_error(test.synthetic, [test.synthetic], indices)
    reason = "the test frames never change"
    if not indices:
        reason = "no two test frames have consecutive numbers"
    if not check_inputs(studies, "flicker", {reason: input_error}):
        return
    videos = [test.translate_frames(t) for method in translators for t in translators[method]]
    errors = iter(compute_warping_error(test.synthetic, videos, indices))
    studies.flicker = {
        method: fmean(next(errors) / input_error for _ in method_translators)
        for method, method_translators in translators.items()
    }
    (real_error,) = compute_warping_error(test.real, [test.real], real_indices)
    studies.real_flicker = real_error / input_error if real_indices else None
