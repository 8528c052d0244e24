"""Train stage 4's miniature with each update schedule and precision, and compare the val scores.

python -m benchmarks.quality DATA
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.published import use_authors_schedule
from sim2real_lib.files import write_json
from sim2real_lib.models.translator import translate_frames
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.run import Run

OUTPUT_DIRECTORY = Path("build/quality")
VARIANTS = [("authors", "fp32"), ("ours", "fp32"), ("ours", "bf16")]  # schedule and precision
METRICS = "kid", "lpips"


def train_variants(experiment: Experiment) -> Iterator[tuple[str, Run]]:
    """Train each variant from the same initial weights, on one miniature pretrained in fp32."""
    settings = experiment.settings
    experiment.settings = settings.model_copy(update={"precision": "fp32"})
    recipe = experiment.recipe("turbo")  # `fit` trains a copy, so this one stays untrained
    for schedule, precision in VARIANTS:
        name = f"{schedule}-{precision}"
        experiment.settings = settings.model_copy(update={"precision": precision})
        variant = use_authors_schedule(recipe) if schedule == "authors" else recipe
        yield name, experiment.fit(variant, experiment.get_trial_run(name))


def score_run(experiment: Experiment, run: Run) -> dict[str, float]:
    pixels = experiment.frames["val"].synthetic
    generated = translate_frames(run.translator(), pixels, experiment.device)
    scores = experiment.scorer("val")({"val": generated}, METRICS)["val"]
    return {metric: scores[metric] or 0.0 for metric in METRICS}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[7, 8, 9])
    args = parser.parse_args()
    results: dict[str, list[dict[str, float]]] = {}
    for seed in args.seeds:
        experiment = Experiment("quick", args.data, seed, str(OUTPUT_DIRECTORY))
        for name, run in train_variants(experiment):
            results.setdefault(name, []).append(score_run(experiment, run))
    write_json(OUTPUT_DIRECTORY.with_suffix(".json"), results)
    for name, seed_scores in results.items():
        for metric in METRICS:
            values = [scores[metric] for scores in seed_scores]
            formatted = ", ".join(f"{value:.4f}" for value in values)
            print(f"{name:13} {metric:5} {statistics.mean(values):.4f} ({formatted})")


if __name__ == "__main__":
    main()
