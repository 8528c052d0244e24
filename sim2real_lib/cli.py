"""The `sim2real` command line. Each handler imports what it needs, so that `--help` is instant."""

import gc
import json
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from sim2real_lib import GC_THRESHOLD
from sim2real_lib.errors import Sim2RealError
from sim2real_lib.methods import METHODS

DATA_HELP = "`streets`, `kitti`, a directory of synthetic and real frames, or a data TOML file"


def run_report(args: Namespace) -> None:
    from sim2real_lib.reporting.pipeline import build_report

    print(build_report(args.profile, args.data, args.seeds, args.out))


def run_studies(args: Namespace) -> None:
    from sim2real_lib.reporting.pipeline import build_report

    print(build_report(args.profile, args.data, args.seeds, args.out, args.labelled))


def run_article(args: Namespace) -> None:
    from sim2real_lib.reporting.article import build_article
    from sim2real_lib.training.experiment import Experiment

    print(build_article(Experiment(args.profile, args.data, out=args.out).output_directory))


def run_download(args: Namespace) -> None:
    from sim2real_lib.data.download import download_dataset

    print(download_dataset(args.archives))


def run_pairs(args: Namespace) -> None:
    from sim2real_lib.data.inventory import build_inventory, format_inventory
    from sim2real_lib.data.manifest import open_dataset
    from sim2real_lib.data.pairing import verify_pairing
    from sim2real_lib.files import resolve_user_path
    from sim2real_lib.images import decode_images
    from sim2real_lib.settings import load_profile

    # Only the built-in streets use these two arguments: they are rendered as `make report` would.
    manifest = open_dataset(
        args.data, load_profile("quick"), resolve_user_path("build/streets-quick")
    )
    decode_images(manifest.paths, lambda index, image: None)
    verify_pairing(manifest)
    inventory = build_inventory(manifest)
    for note in manifest.notes:
        print(note, file=sys.stderr)
    print(json.dumps(inventory, indent=2) if args.json else "\n".join(format_inventory(inventory)))


def run_train(args: Namespace) -> None:
    from sim2real_lib.devices import get_distributed_state
    from sim2real_lib.training.experiment import Experiment

    experiment = Experiment(args.profile, args.data, args.seed, args.out)
    with experiment.share_output_directory():
        experiment.describe_data()
        run = experiment.fit(experiment.recipe(args.method))
    get_distributed_state().print(run.directory)
    get_distributed_state().destroy_process_group()


def run_translate(args: Namespace) -> None:
    from sim2real_lib.inference.translate import translate_path

    options = args.backbone, args.reverse, args.prompt, args.precision, args.overwrite, args.frames
    print(translate_path(args.model, args.input, args.output, *options))


def run_export(args: Namespace) -> None:
    from sim2real_lib.inference import load
    from sim2real_lib.inference.export import export_onnx

    if args.run.is_file():
        raise Sim2RealError(f"{args.run} is not a run directory, and only a run can be exported.")
    max_error = export_onnx(load(args.run, args.backbone, args.reverse), args.file)
    print(f"ONNX Runtime agrees with PyTorch to {max_error:.1g}.", file=sys.stderr)
    print(args.file)


def run_evaluate(args: Namespace) -> None:
    from sim2real_lib.devices import get_distributed_state
    from sim2real_lib.evaluation.directories import score_directories

    options = args.size, args.inception, get_distributed_state().device, not args.unpaired
    scores = score_directories(args.generated, args.real, *options)
    for path in scores["unmatched"]:
        print(f"left out: {path} has no counterpart", file=sys.stderr)
    if (count := min(scores["frames"])) < 100:
        print(f"Caution: KID is noisy on {count} frames, and may be negative.", file=sys.stderr)
    if args.json:
        return print(json.dumps(scores, indent=2))
    resizing = f"resized to {args.size[0]}x{args.size[1]} (antialiased bicubic)"
    if args.unpaired:
        print("frames {} and {},".format(*scores["frames"]), resizing)
    else:
        print(f"pairs  {scores['pairs']}, {resizing}\nL1     {scores['l1']:.4f}")
        print(f"PSNR   {scores['psnr']:.3f} dB\nLPIPS  {scores['lpips']:.4f} (VGG-16)")
    std = "" if scores["kid_std"] is None else f" ± {scores['kid_std']:.4f}"
    details = f"unscaled, subsets of {scores['kid_subset']}, {args.inception} weights"
    print(f"KID    {scores['kid']:.4f}{std} ({details})")


COMMANDS = {
    "report": (run_report, "run the notebooks and render the article"),
    "studies": (run_studies, "the same, with the studies and the real-time translator"),
    "article": (run_article, "render the article again, without running the notebooks"),
    "download": (run_download, "fetch the official KITTI and Virtual KITTI pairs into your cache"),
    "pairs": (run_pairs, "check a data set, and list what is taken and left out"),
    "train": (run_train, "train one method, or resume or reuse its run"),
    "translate": (run_translate, "translate an image, a directory tree or a video"),
    "evaluate": (run_evaluate, "score a directory of generated frames against the real ones"),
    "export": (run_export, "write a run's translator as ONNX, and check it in ONNX Runtime"),
}


def parse_size(value: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[xX×](\d+)", value)
    if not match or not all(16 <= int(length) <= 4096 for length in match.groups()):
        raise ArgumentTypeError("give HEIGHTxWIDTH, each from 16 (for LPIPS) to 4096")
    return int(match[1]), int(match[2])


def parse_seeds(value: str) -> list[int]:
    try:
        return [int(word) for word in value.replace(",", " ").split()]
    except ValueError as error:
        raise ArgumentTypeError(f'give integers, as in "7 8 9", not {value!r}') from error


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "sim2real", description="Synthetic-to-real translation of driving frames."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    add = {}
    for name, (handler, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(handler=handler, device=None)
        add[name] = subparser.add_argument

    add["train"]("method", choices=METHODS)
    for name in ("report", "studies", "article", "train"):
        add[name]("--profile", default="quick", help="smoke, quick (default), long, paper or .toml")
        add[name]("--data", default="streets", help=f"{DATA_HELP} (default: streets)")
        add[name]("--out", help="the output directory (default: build/<data>-<profile>)")
    add["train"]("--seed", type=int, default=7, help="default: 7")
    for name in ("report", "studies"):
        add[name]("--seeds", type=parse_seeds, default=[], help='"7 8 9" (default: the profile\'s)')
    add["studies"]("--labelled", default="", metavar="DIR", help="real frames with labels")
    add["download"]("--archives", type=Path, metavar="DIR", help="holds those you already have")
    add["pairs"]("data", help=DATA_HELP)

    add["translate"]("model", type=Path, help="a run directory, or a .pkl of img2img-turbo")
    add["translate"]("input", type=Path, help="an image, a directory or a video")
    add["translate"]("output", type=Path, help="the same kind; a video is .mp4, .mov or .mkv")
    add["translate"]("--prompt", help="for a .pkl: the target domain's, as in its training")
    add["translate"]("--precision", choices=["fp32", "bf16"], default="fp32", help="default: fp32")
    add["translate"]("--overwrite", action="store_true", help="replace other files at the output")
    add["translate"](
        "--frames",
        action="append",
        default=[],
        metavar="GLOB",
        help="which files of a directory are the frames (default: detected); may be repeated",
    )
    add["export"]("run", type=Path, help="a run directory")
    add["export"]("file", type=Path, help="ends in .onnx")
    for name in ("translate", "export"):
        add[name]("--backbone", metavar="DIR", help="for Turbo: a directory or a hub name")
        add[name]("--reverse", action="store_true", help="for Turbo: from real to synthetic")

    add["evaluate"]("generated", type=Path)
    add["evaluate"]("real", type=Path)
    add["evaluate"]("--size", type=parse_size, default="256x384", help="HxW (default: 256x384)")
    weights = ["torchvision", "fid"]
    add["evaluate"]("--inception", choices=weights, default=weights[0], help="KID's weights")
    add["evaluate"]("--unpaired", action="store_true", help="match no names, and give only KID")
    for name in ("pairs", "evaluate"):
        add[name]("--json", action="store_true", help="print only JSON")
    for name in ("report", "studies", "train", "translate", "evaluate"):
        add[name]("--device", help="cpu, cuda, cuda:1, mps... (default: a GPU if there is one)")
    return parser


def main(arguments: list[str] | None = None) -> None:
    args = build_parser().parse_args(arguments)
    gc.set_threshold(GC_THRESHOLD)
    try:
        if args.handler not in (run_pairs, run_download):  # these start without importing torch
            from sim2real_lib.devices import DEVICE_VARIABLE, configure_process

            configure_process()
            if args.device:
                os.environ[DEVICE_VARIABLE] = args.device
        args.handler(args)
    except (Sim2RealError, OSError) as error:
        sys.exit(f"sim2real: {error}")
    except KeyboardInterrupt:
        sys.exit("sim2real: interrupted. The same command resumes from what was last saved.")
