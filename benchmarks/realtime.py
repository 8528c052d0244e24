"""The real-time translator beside the baselines: translated at the files' size, scored at 256x384.

python -m benchmarks.realtime DATA LABELLED [OTHER_SCENES]
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.functional import layer_norm
from torchvision.transforms.v2.functional import normalize

from sim2real_lib.data.loaders import UnpairedLoader
from sim2real_lib.data.manifest import Split
from sim2real_lib.data.pairing import find_frames, pair_frames
from sim2real_lib.evaluation.results import Studies
from sim2real_lib.evaluation.studies.downstream import run_downstream_study
from sim2real_lib.evaluation.studies.flicker import run_flicker_study
from sim2real_lib.evaluation.studies.inputs import (
    StudySplit,
    Translators,
    open_split,
    read_real_labelled_frames,
)
from sim2real_lib.evaluation.studies.label_consistency import run_label_consistency_study
from sim2real_lib.files import write_json
from sim2real_lib.images import to_float
from sim2real_lib.metrics.cost import measure_inference_cost
from sim2real_lib.metrics.kid import compute_kid
from sim2real_lib.metrics.scores import Scorer
from sim2real_lib.models.translator import resize_images
from sim2real_lib.training.experiment import Experiment

SIZE = 256, 384
DINO_SIZE = 224, 336


@torch.no_grad()
def extract_dino_features(dino: nn.Module, frames: Tensor) -> Tensor:
    """Features that nothing was trained or selected on, at unit variance for KID's kernel."""
    scale = partial(normalize, mean=list(IMAGENET_DEFAULT_MEAN), std=list(IMAGENET_DEFAULT_STD))
    batches = (scale(resize_images(to_float(batch), DINO_SIZE)) for batch in frames.split(4))
    features = torch.cat([dino(batch) for batch in batches])
    return layer_norm(features, features.shape[1:])


def score_split(
    translators: Translators, split: StudySplit, train: StudySplit | None = None
) -> dict[str, Any]:
    """Each run's scores and flicker on `split` and, given `train`, its label consistency."""
    experiment = split.experiment
    generated = {name: split.translate_frames(t) for name, (t,) in translators.items()}
    scores = Scorer(split.real, experiment.settings.inception, experiment.device)(generated)
    dino = timm.create_model("vit_small_patch14_dinov2", pretrained=True, img_size=DINO_SIZE).eval()
    real_features = extract_dino_features(dino, split.real)
    for name, frames in generated.items():
        scores[name]["dino"], _ = compute_kid(extract_dino_features(dino, frames), real_features)
    studies = Studies(inputs="")
    run_flicker_study(studies, translators, split)
    if train:
        run_label_consistency_study(studies, translators, train, split)
    return {"scores": scores} | studies.model_dump(exclude={"format", "inputs"})


def train_translators(experiment: Experiment) -> Translators:
    """One entry per run, so that the results show each seed."""
    runs = {method: experiment.ensure_run(method) for method in ("identity", "color")}
    for seeded in experiment.copy_for_seeds([7, 8, 9]):
        runs[f"realtime {seeded.seed}"] = seeded.ensure_run("realtime")
    recipe = experiment.recipe("realtime")
    assert isinstance(recipe.loader, partial)
    recipe.loader = partial(UnpairedLoader, **recipe.loader.keywords)
    runs["unpaired 7"] = experiment.fit(recipe, experiment.get_trial_run("realtime-unpaired"))
    return {name: [run.translator()] for name, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("labelled")
    parser.add_argument("other_scenes", type=Path, nargs="?", help="holds synthetic/ and real/")
    parser.add_argument("--profile", default="long")
    parser.add_argument("--out")
    args = parser.parse_args()
    experiment = Experiment(args.profile, args.data, out=args.out)
    if (real := read_real_labelled_frames(experiment, args.labelled, SIZE)) is None:
        parser.error("the data has no labelled real frames, and LABELLED is empty")
    translators, train = train_translators(experiment), open_split(experiment, "train", SIZE)

    studies = Studies(inputs="")
    run_downstream_study(studies, translators, train, real)
    results = studies.model_dump(exclude={"format", "inputs"})
    results["cost"] = {
        name: measure_inference_cost(translator, real.frames[:1], experiment.device)
        for name, (translator,) in translators.items()
    }
    for split in ("val", "test"):
        results[split] = score_split(translators, open_split(experiment, split, SIZE), train)
    if directory := args.other_scenes:
        synthetic_files, real_files = (find_frames(directory / d) for d in ("synthetic", "real"))
        synthetic_files, real_files, _ = pair_frames(synthetic_files, real_files)
        other_scenes = StudySplit(experiment, Split(synthetic_files, real_files), SIZE)
        results["other_scenes"] = score_split(translators, other_scenes)
    path = experiment.output_directory / "realtime.json"
    write_json(path, results)
    print(path)


if __name__ == "__main__":
    main()
