"""The timed cases. Each runs either the baseline or the library on the same work."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks import inputs, published
from benchmarks.inputs import Workload, create_experiment, format_size
from sim2real_lib.data.loaders import Batch, UnpairedLoader
from sim2real_lib.devices import format_dtype, get_distributed_state
from sim2real_lib.inference.directory import translate_directory
from sim2real_lib.inference.video import translate_video
from sim2real_lib.methods import METHODS
from sim2real_lib.metrics.scores import Scorer
from sim2real_lib.models.graphed import GraphedTranslator
from sim2real_lib.models.realtime import Realtime
from sim2real_lib.models.translator import Translator
from sim2real_lib.models.turbo import Turbo
from sim2real_lib.models.unet import UNet
from sim2real_lib.settings import Schedule, load_profile
from sim2real_lib.training.cuda_graph import build_step_function
from sim2real_lib.training.experiment import Experiment
from sim2real_lib.training.step import prepare_recipe, train_step

# Calls before the steady state on a GPU: they search for cuDNN's algorithms, and capture graphs.
WARMUP_CALL_COUNT = 5


@dataclass(frozen=True)
class Measurement:
    work: str
    seconds: float  # what the ratio compares
    steady_seconds: float  # for one step or frame, after the one-time costs
    total_seconds: float  # with every one-time cost; equals `seconds` except in stage 4's cases


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    if get_distributed_state().device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start_time


def shorten_schedule(schedule: Schedule, workload: Workload) -> Schedule:
    """Run `epoch_count` epochs. Validate as often as the profile does, but at least twice."""
    step_count = workload.epoch_count * math.ceil(workload.train_count / schedule.batch)
    interval = schedule.count_steps(workload.train_count) / schedule.checkpoints
    checkpoint_count = min(step_count, max(2, round(step_count / interval)))
    update = {"steps": step_count, "epochs": None, "checkpoints": checkpoint_count}
    return schedule.model_copy(update=update)


def measure_training(
    method: str, workload: Workload, is_baseline: bool, directory: Path
) -> Measurement:
    """Time a whole run, from the image files to the last checkpoint."""
    experiment = create_experiment(workload)
    recipe = experiment.recipe(method)
    assert recipe.schedule is not None
    recipe.schedule = schedule = shorten_schedule(recipe.schedule, workload)
    splits, size = experiment.manifest.splits, experiment.settings.size
    start_time = time.perf_counter()
    if is_baseline:
        train, val = splits["train"], splits["val"]
        history = published.fit(recipe, train, val, size, experiment.device, directory)
    else:
        # The output directory is empty, so reading the manifest and decoding are timed too.
        uncached = Experiment(workload.profile, experiment.data, out=str(directory))
        uncached.settings = experiment.settings
        history = [(entry.step, entry.seconds) for entry in uncached.fit(recipe).history]
    seconds = time.perf_counter() - start_time
    step_seconds = [elapsed / (stop - start) for (start, _), (stop, elapsed) in pairwise(history)]
    work = (
        f"{workload.epoch_count} epochs of {workload.train_count} pairs at batch {schedule.batch}, "
        f"with loading, and {len(history)} validations on {workload.val_count} pairs and saves, "
        f"in {format_dtype(experiment.dtype)}"
    )
    return Measurement(work, seconds, statistics.median(step_seconds), seconds)


def measure_steady_state(
    work: str, workload: Workload, build_function: Callable[[], Callable[[], object]]
) -> Measurement:
    """Time one call. A whole run of stage 4 is too long to time, and consists of such calls."""
    start_time = time.perf_counter()
    function = build_function()
    for _ in range(1 if get_distributed_state().device.type == "cpu" else WARMUP_CALL_COUNT):
        measure_seconds(function)
    seconds = measure_seconds(lambda: [function() for _ in range(workload.step_count)])
    seconds /= workload.step_count
    return Measurement(work, seconds, seconds, time.perf_counter() - start_time)


def measure_turbo_step(workload: Workload, is_baseline: bool, directory: Path) -> Measurement:
    experiment = create_experiment(workload, inputs.ensure_backbone(workload))
    recipe, device, dtype = experiment.recipe("turbo"), experiment.device, experiment.dtype
    frames = experiment.frames["train"]
    x, y = (images.to(device) for images in UnpairedLoader(frames, 1, workload.turbo_crop)[0])

    def build_function() -> Callable[[], object]:
        if is_baseline:
            batch = Batch(x.contiguous(), y.contiguous())
            return partial(train_step, published.prepare_recipe(recipe, device), batch)
        step_count = experiment.settings.turbo.count_steps(len(frames))  # as `fit` passes it
        step = build_step_function(prepare_recipe(recipe, device, dtype), dtype, step_count)
        return partial(step, Batch(x, y))

    work = f"a step at {x.shape[2]}x{x.shape[3]}, in {format_dtype(dtype)}"
    return measure_steady_state(work, workload, build_function)


def resolve_translation_dtype(workload: Workload) -> torch.dtype:
    """Like `sim2real translate`, use fp32 unless bf16 is requested."""
    return torch.bfloat16 if workload.precision == "bf16" else torch.float32


def deploy_translator(translator: Translator, is_baseline: bool) -> Translator:
    device = get_distributed_state().device
    if is_baseline:
        return published.move_network(translator, device).eval()
    return translator.optimize_for_inference().to(device)


def measure_turbo_frame(workload: Workload, is_baseline: bool, directory: Path) -> Measurement:
    pixels = create_experiment(workload).frames["val"].synthetic[:1].clone()
    backbone, dtype = inputs.ensure_backbone(workload), resolve_translation_dtype(workload)

    def build_function() -> Callable[[], object]:
        translator = deploy_translator(Turbo(backbone), is_baseline)
        if is_baseline:
            return partial(published.translate_pixels, translator, pixels)
        graphed, device = GraphedTranslator(translator, dtype), translator.device
        return lambda: graphed(pixels.to(device)).cpu()

    work = f"a frame of {pixels.shape[2]}x{pixels.shape[3]}, in {format_dtype(dtype)}"
    return measure_steady_state(work, workload, build_function)


def measure_two_calls(
    work: str, frame_count: int, build_call: Callable[[int], Callable[[], object]]
) -> Measurement:
    """Time a short first call, which pays the one-time costs, and one on `frame_count` frames."""
    counts = max(2, frame_count // 8), frame_count
    first_seconds, seconds = map(measure_seconds, [build_call(count) for count in counts])
    work = f"{counts[0]} and then {counts[1]} {work}"
    return Measurement(
        work, first_seconds + seconds, seconds / frame_count, first_seconds + seconds
    )


def measure_translation(
    is_video: bool, workload: Workload, is_baseline: bool, directory: Path
) -> Measurement:
    method = "realtime" if is_video else workload.directory_method
    translator: Any = Realtime() if method == "realtime" else UNet()
    if method == "unet":
        translator.working_size = load_profile("quick").size
    else:  # a trained model's residual is not 0, which affects the time that compression takes
        torch.nn.init.normal_(translator.head.weight, std=0.01)
    translator = deploy_translator(translator, is_baseline)
    dtype = resolve_translation_dtype(workload)

    def build_call(count: int) -> Callable[[], object]:
        source = (inputs.ensure_video if is_video else inputs.ensure_images)(workload, count)
        target = directory / source.name
        if is_baseline:
            baseline = published.translate_video if is_video else published.translate_directory
            return partial(baseline, translator, source, target)
        function: Any = translate_video if is_video else translate_directory
        return partial(function, translator, method, source, target, dtype)

    work = (
        f"{'H.264 frames' if is_video else 'PNG files'} of {format_size(workload.translation_size)}"
        f" with {method}, in {format_dtype(dtype)}"
    )
    frame_count = workload.video_length if is_video else workload.image_count
    measurement = measure_two_calls(work, frame_count, build_call)
    if measurement.steady_seconds * frame_count < workload.min_call_seconds:
        # Filling the pipeline was much of that call. A longer one changes only the steady figure.
        seconds = measure_seconds(build_call(4 * frame_count))
        return replace(measurement, steady_seconds=seconds / (4 * frame_count))
    return measurement


def measure_evaluation(workload: Workload, is_baseline: bool, directory: Path) -> Measurement:
    """Time the scoring of decoded frames. Building the networks is not timed on either side."""
    experiment = create_experiment(workload)
    frames, device = experiment.frames["train"], experiment.device
    methods = [name for name, method in METHODS.items() if not method.companion]

    def build_call(count: int) -> Callable[[], object]:
        synthetic, real = frames.synthetic[:count], frames.real[:count]
        sets = {method: synthetic.roll(shift, -1) for shift, method in enumerate(methods)}
        if is_baseline:
            metrics = published.Metrics(device)
            return lambda: [metrics(generated, real) for generated in sets.values()]
        scorer = Scorer(real, "torchvision", device)
        _ = scorer.lpips, scorer.inception
        return partial(scorer, sets)

    work = f"pairs, scored for {len(methods)} methods with four metrics"
    return measure_two_calls(work, min(workload.scored_count, len(frames)), build_call)


CASES: dict[str, Callable[[Workload, bool, Path], Measurement]] = {
    "train_unet": partial(measure_training, "unet"),
    "train_pix2pix": partial(measure_training, "pix2pix"),
    "train_transformer": partial(measure_training, "transformer"),
    "train_realtime": partial(measure_training, "realtime"),
    "translate_directory": partial(measure_translation, False),
    "translate_video": partial(measure_translation, True),
    "evaluate": measure_evaluation,
    "translate_turbo": measure_turbo_frame,
    "train_turbo": measure_turbo_step,
}
