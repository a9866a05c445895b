"""Argument parsing and exit statuses. torch is not imported until a command runs."""

import argparse
import gc
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module, metadata
from pathlib import Path

DEFAULT_MODEL = "resnet18.tv_in1k"
IMAGES_HELP = "image files, directories or Parquet files"
MODEL_HELP = "timm name, transformers name or file.py:function"
K_HELP = "classes that must outrank the label (default: %(default)s)"
OUT_HELP = "output directory (default: %(default)s)"


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, not {text!r}")
    return int(text)


def parse_fraction(text: str) -> float:
    """Parse a finite number like 0.04, 10/255 or 0.5/255."""
    numerator, separator, denominator = text.partition("/")
    try:
        value = float(numerator) / (float(denominator) if separator else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"write it like 0.04 or 10/255, not {text!r}")
    return value


def parse_path(text: str) -> Path:
    if not text:  # An unset shell variable must not mean the working directory.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def _add_evaluate_arguments(add: Callable) -> None:
    add("data", nargs="+", type=parse_path, help="class directories, or Parquet with labels")
    add("--model", action="append", help=f"{MODEL_HELP}; repeat it to compare models")
    add("-k", type=parse_count, action="append", help="repeat it for several (default: 1 and 5)")
    add("--eps", type=parse_fraction, action="append", help="budget in [0, 1] units; repeatable")
    add("--norm", choices=("2", "inf"), default="inf", help="default: inf")
    add("--limit", type=parse_count, help="evaluate a random sample of this many images")
    add("--out", type=parse_path, default=Path("topk-out"), help=OUT_HELP)
    add("--seed", type=int, default=0, help="default: 0")


def _add_attack_arguments(add: Callable) -> None:
    add("images", nargs="*", type=parse_path, help=f"{IMAGES_HELP} (default: bundled photos)")
    add("--model", default=DEFAULT_MODEL, help=f"{MODEL_HELP} (default: %(default)s)")
    add("-k", type=parse_count, default=5, help=K_HELP)
    add("--out", type=parse_path, default=Path("topk-out"), help=OUT_HELP)
    methods = ("min_norm", "kfool", "sparse", "pgd", "uncertainty_attack")
    add("--method", choices=methods, default="min_norm", help="default: min_norm")
    add("--norm", choices=("2", "inf"), help="default: 2 for min_norm and kfool, inf for pgd")
    add("--eps", type=parse_fraction, help="budget of the last three methods (default: 8/255)")
    add("--targets", nargs="+", metavar="NAME", help="class names or indices to put in the top k")
    add("--ordered", action="store_true", help="the targets must come first, in the given order")
    add("--ignore-labels", action="store_true", help="attack the prediction, not the true label")
    add("--original-size", action="store_true", help="keep each image's own resolution")
    add("--jpeg", type=parse_count, metavar="QUALITY", help="write JPEG files (1 to 100), not PNG")
    add("--count", choices=("value", "pixel"), help="what sparse counts (default: value)")
    add("--threat", choices=("delta", "recolor"), help="for pgd and uncertainty_attack")
    add("--masks", type=parse_path, help="uncertainty_attack's mask model; fitted if missing")
    add("--seed", type=int, default=0, help="for random draws (default: 0)")


def _add_universal_arguments(add: Callable) -> None:
    add("images", nargs="+", type=parse_path, help=IMAGES_HELP)
    add("--model", default=DEFAULT_MODEL, help=f"{MODEL_HELP} (default: %(default)s)")
    add("-k", type=parse_count, default=3, help=K_HELP)
    output_path = Path("perturbation.safetensors")
    add("--out", type=parse_path, default=output_path, help="output file (default: %(default)s)")
    methods = ("universal", "kuap", "uap")
    add("--method", choices=methods, default="universal", help="default: universal")
    add("--norm", choices=("2", "inf"), default="inf", help="default: inf")
    add("--eps", type=parse_fraction, help="in [0, 1] units (default for --norm inf: 10/255)")
    add("--steps", type=parse_count, help="number of steps of universal")
    add("--passes", type=parse_count, help="maximum number of passes of kuap or uap")
    add("--holdout", type=parse_fraction, default=0.2, help="test fraction (default: 0.2)")
    add("--test", nargs="+", type=parse_path, help="test images, instead of --holdout")
    add("--seed", type=int, default=0, help="default: 0")


def _add_apply_arguments(add: Callable) -> None:
    add("perturbation", type=parse_path, help="a file from `topk universal`")
    add("images", nargs="*", type=parse_path, help=f"{IMAGES_HELP} (default: bundled photos)")
    add("--model", help=f"{MODEL_HELP} (default: the file's, if that is a timm name)")
    add("--out", type=parse_path, default=Path("topk-out"), help=OUT_HELP)


COMMANDS = {
    "evaluate": (_add_evaluate_arguments, "measure top-k accuracy under attack"),
    "attack": (_add_attack_arguments, "push each label out of the top k, or targets into it"),
    "universal": (_add_universal_arguments, "fit one perturbation for all images, and test it"),
    "apply": (_add_apply_arguments, "add a saved perturbation to images"),
}


def get_version() -> str:
    try:
        return metadata.version("topk")
    except metadata.PackageNotFoundError:
        return "(source checkout, not installed)"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("topk", description="Top-k adversarial attacks on images.")
    parser.add_argument("--version", action="version", version=f"topk {get_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_arguments, summary) in COMMANDS.items():
        add = commands.add_parser(name, help=summary, description=summary.capitalize()).add_argument
        add_arguments(add)
        add("--size", type=parse_count, help="resize and crop to this square, not the model's own")
        add("--grey", action="store_true", help="give the model one channel")
        add("--batch-size", type=parse_count, help="default: chosen for the device")
        add("--device", help="such as cpu or cuda:1 (default: CUDA if it is available)")
        add("--quiet", action="store_true", help="show no progress bar")
    return parser


def _run_command(arguments: argparse.Namespace) -> int:
    if arguments.quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from topk.core import distributed
    from topk.core.batching import is_out_of_memory

    command = import_module(f"topk.cli.{arguments.command}")
    distributed.join_process_group(arguments.command, cuda=arguments.device in (None, "cuda"))
    arguments.quiet |= not distributed.get_process_group().is_main_process
    try:
        exit_status = command.run_command(arguments)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError("out of memory: use a smaller --size or model") from error
    distributed.leave_process_group()
    return exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 if it skipped some image, 2 on an error, or 130 on Ctrl-C."""
    arguments = build_parser().parse_args(argv)
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)  # Importing torch and timm creates a million long-lived objects.
    try:
        return _run_command(arguments)
    except (ValueError, OSError) as error:
        print(f"topk: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("topk: interrupted", file=sys.stderr)
        return 130
    except Exception:  # Such as one in the user's model file. Python itself would exit with 1.
        traceback.print_exc()
        return 2
    finally:
        gc.set_threshold(*thresholds)
