"""`make bench`: time the baseline and the library on each case, and write build/bench.json.

`ratio` is the baseline's time over the library's, end to end: with the library's one-time decoding,
graph capture and compilation. For stage 4 it compares one step or frame, as `steady_ratio` does.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import inputs, published
from benchmarks.cases import CASES
from benchmarks.inputs import WORKLOADS, Workload
from benchmarks.memory import count_step_memory
from benchmarks.stubs import use_random_weights
from sim2real_lib.devices import (
    describe_hardware,
    format_dtype,
    get_distributed_state,
    resolve_dtype,
)
from sim2real_lib.files import write_json
from sim2real_lib.training.provenance import get_git_revision

HEADER = (
    f"{'':20}{'whole':^29}{'steady step or frame':^34}{'peak memory':^18}\n"
    f"{'case':20}{'ratio':>7}{'baseline':>11}{'ours':>11}"
    f"{'ratio':>8}{'baseline':>13}{'ours':>13}{'baseline':>10}{'ours':>8}"
)


@dataclass
class Worker:
    """The process of one side, so that its memory, allocator and backend flags are its own."""

    is_baseline: bool
    compiler_cache: str
    pool: ProcessPoolExecutor | None = None

    def submit_task[Result](
        self, function: Callable[..., Result], *arguments: object
    ) -> Future[Result]:
        if self.pool is None:
            context = multiprocessing.get_context("spawn")
            options = self.is_baseline, self.compiler_cache
            self.pool = ProcessPoolExecutor(1, context, initialize_worker, options)
        return self.pool.submit(function, *arguments)

    def run_task[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        """Keep the process only on CUDA, where the peak memory can be reset, and on success."""
        future = self.submit_task(function, *arguments)
        if future.exception() or get_distributed_state().device.type != "cuda":
            self.close()
        return future.result()

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown()
            self.pool = None


def initialize_worker(is_baseline: bool, compiler_cache: str) -> None:
    os.environ["SIM2REAL_KEEP_MEMORY"] = str(int(not is_baseline))
    # With empty caches, compilation takes as long as in a user's first run.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = compiler_cache
    if is_baseline:
        published.configure_backends()
    # Neither side is charged for initializing the device and its libraries.
    x = torch.ones(8, 8, 8, 8, device=get_distributed_state().device, requires_grad=True)
    (torch.conv2d(x, x, padding=4) @ x.new_ones(9, 9)).sum().backward()


def generate_inputs(workload: Workload, needs_backbone: bool) -> None:
    _ = inputs.create_experiment(workload).frames
    if needs_backbone:
        inputs.ensure_backbone(workload)


def get_peak_gigabytes(device: torch.device) -> float:
    """Return the peak of the GPU's tensors, or else that of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def measure_side(name: str, workload: Workload, is_baseline: bool) -> dict[str, Any]:
    device = get_distributed_state().device
    torch.backends.cudnn.benchmark = is_baseline  # the library sets it where it wants it
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with use_random_weights(), tempfile.TemporaryDirectory(dir=workload.directory) as directory:
        measurement = CASES[name](workload, is_baseline, Path(directory))
    peak_gb = get_peak_gigabytes(device)
    if device.type == "cuda":  # free the memory before the other side runs
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return asdict(measurement) | {"peak_gb": peak_gb}


def count_turbo_memory(workload: Workload) -> dict[str, float]:
    experiment = inputs.create_experiment(workload, inputs.ensure_backbone(workload))
    with use_random_weights():
        recipe = experiment.recipe("turbo")
    return count_step_memory(recipe, experiment.settings.size, experiment.dtype)


def compare_sides(
    name: str, workload: Workload, workers: list[Worker], repeat_count: int
) -> dict[str, Any]:
    repeats = [
        [worker.run_task(measure_side, name, workload, worker.is_baseline) for worker in workers]
        for _ in range(repeat_count)
    ]
    result: dict[str, Any] = {"work": repeats[0][-1]["work"]}
    for side, measurements in zip(("baseline", "ours"), zip(*repeats, strict=True), strict=True):
        for key in ("seconds", "steady_seconds", "total_seconds", "peak_gb"):
            result[f"{side}_{key}"] = statistics.median(values[key] for values in measurements)
        if name.startswith("translate"):
            result[f"{side}_fps"] = 1 / result[f"{side}_steady_seconds"]
    if name == "train_turbo" and workload.turbo_crop:  # the peak above is that of a smaller crop
        result["counted_gb"] = workers[-1].run_task(count_turbo_memory, workload)
    return {
        "ratio": result["baseline_seconds"] / result["ours_seconds"],
        "steady_ratio": result["baseline_steady_seconds"] / result["ours_steady_seconds"],
        **result,
    }


def format_row(name: str, result: dict[str, Any]) -> str:
    if "error" in result:
        return f"{name:20}failed: {result['error']}"
    row = (
        f"{name:20}{result['ratio']:6.2f}x"
        f"{result['baseline_seconds']:9.3f} s{result['ours_seconds']:9.3f} s"
        f"{result['steady_ratio']:7.2f}x{1000 * result['baseline_steady_seconds']:10.2f} ms"
        f"{1000 * result['ours_steady_seconds']:10.2f} ms"
        f"{result['baseline_peak_gb']:7.1f} GB{result['ours_peak_gb']:5.1f} GB"
    )
    if "ours_fps" in result:
        row += f"  {result['baseline_fps']:.1f} and {result['ours_fps']:.1f} frames/s"
    if counted := result.get("counted_gb"):
        parts = ", ".join(f"{part} {size:.1f}" for part, size in counted.items())
        row += f"\n{'':20}Counted for an uncropped step, in GB: {parts}"
    return row


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    add("--precision", choices=["auto", "fp32", "bf16"], default="auto", help="of the library")
    add("--epochs", type=parse_count, help="of each training run (default: 4 on a GPU, else 2)")
    add("--pairs", type=parse_count, help="to train on (default: 512 on a GPU, else 24)")
    add("--repeats", type=parse_count, default=1, help="report the median of this many runs")
    add("--workload", choices=WORKLOADS, help="the sizes of the work (default: by device)")
    add("--out", type=Path, default=Path("build/bench"), help="for inputs; OUT.json has results")
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}. Choose from {', '.join(CASES)}")
    if args.pairs and args.pairs < 8:
        parser.error("--pairs must be at least 8, which is two batches")
    return args


def main() -> None:
    args, start_time = parse_arguments(), time.perf_counter()
    device, names = get_distributed_state().device, args.names or list(CASES)
    workload = WORKLOADS[args.workload or ("gpu" if device.type == "cuda" else "cpu")]
    workload = replace(
        workload,
        epoch_count=args.epochs or workload.epoch_count,
        train_count=args.pairs or workload.train_count,
        precision=args.precision,
        directory=args.out,
    )
    hardware, precision = describe_hardware(device), resolve_dtype(args.precision, device)
    results: dict[str, Any] = {
        "hardware": hardware,
        "precision": format_dtype(precision),
        "commit": get_git_revision(),
    }
    os.environ["TQDM_DISABLE"] = "1"
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"{hardware}, training in {results['precision']}", file=sys.stderr, flush=True)
    with (
        tempfile.TemporaryDirectory() as compiler_cache,
        closing(Worker(True, compiler_cache)) as baseline,
        closing(Worker(False, compiler_cache)) as library,
    ):
        if device.type == "cuda":
            library.submit_task(gc.collect)  # starts the process while the inputs are generated
        baseline.run_task(generate_inputs, workload, any("turbo" in name for name in names))
        for name in names:
            try:
                result = compare_sides(name, workload, [baseline, library], args.repeats)
            except Exception as error:
                traceback.print_exc()
                result = {"error": f"{type(error).__name__}: {error}"}
            results[name] = result | {"hardware": hardware}
            write_json(args.out.with_name(f"{args.out.name}.json"), results)
            elapsed = time.perf_counter() - start_time
            print(f"{format_row(name, result)}  [{elapsed:.0f} s]", file=sys.stderr, flush=True)
    print(HEADER, *(format_row(name, results[name]) for name in names), sep="\n")
    if any("error" in results[name] for name in names):
        sys.exit(1)


if __name__ == "__main__":
    main()
