"""`python -m topk.lab`: run and check notebooks, build the book, and maintain results/."""

import argparse
import os
import sys
from subprocess import CalledProcessError
from typing import Any

import yaml
from papermill import PapermillExecutionError

from topk.lab import maintenance, runner
from topk.lab.experiments.cache import LONG_VARIABLE, STORED_ONLY_VARIABLE
from topk.lab.experiments.universal import export_perturbations
from topk.lab.paths import ROOT, SCALES, get_results_directory

# A notebook's errors whose message is printed without the traceback.
_EXPECTED_ERRORS = ("ValueError", "MissingData", "MissingResult", "ModuleNotFoundError")


def parse_parameter(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or name == "scale":
        raise argparse.ArgumentTypeError(
            f"write NAME=VALUE, or --scale for the scale, not {text!r}"
        )
    try:
        return name, yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"cannot parse the value in {text!r}") from error


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m topk.lab", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="execute notebooks")
    run.add_argument("--scale", choices=SCALES, default="quick")
    run.add_argument(
        "-p",
        dest="parameters",
        type=parse_parameter,
        action="append",
        default=[],
        metavar="NAME=VALUE",
    )
    mode = run.add_mutually_exclusive_group()
    mode.add_argument("--stored-only", action="store_true", help="fail if a result is not stored")
    mode.add_argument("--long", action="store_true", help="run the long experiments on a CPU too")
    check = commands.add_parser("check", help="run nbval at the quick scale")
    for command in run, check:
        command.add_argument("notebooks", nargs="*", help="default: all")
    book = commands.add_parser("book", help="render executed notebooks")
    book.add_argument("--scale", choices=SCALES, default="book")
    prune = commands.add_parser("prune", help="delete the results that no stored notebook uses")
    prune.add_argument("--dry-run", action="store_true", help="only list them")
    migrate = commands.add_parser("migrate", help="re-key results after a parameter was added")
    migrate.add_argument("--scale", choices=SCALES, default="book")
    commands.add_parser("export", help="write perturbations/ from the stored universal fits")
    return parser


def main() -> int:
    arguments = build_parser().parse_args()
    match arguments.command:
        case "run":
            if arguments.stored_only and arguments.scale == "quick":
                raise ValueError("the quick scale keeps no results: add --scale book")
            if arguments.stored_only:
                os.environ[STORED_ONLY_VARIABLE] = "1"
            if arguments.long:
                os.environ[LONG_VARIABLE] = "1"
            notebooks = runner.find_notebooks(arguments.notebooks)
            runner.execute_notebooks(notebooks, arguments.scale, dict(arguments.parameters))
        case "check":
            return runner.check_notebooks(runner.find_notebooks(arguments.notebooks))
        case "book":
            print(f"The book is at {runner.build_book(arguments.scale)}")
        case "export":
            print(*export_perturbations(ROOT / "perturbations"), sep="\n")
        case "migrate":
            migrated = maintenance.migrate_results(get_results_directory(arguments.scale))
            print(f"Re-keyed {len(migrated)} files.")
        case "prune":
            inputs = runner.find_notebooks(), get_results_directory("book")
            if arguments.dry_run:
                print(*maintenance.find_unused_results(*inputs), sep="\n")
                return 0
            deleted, kept = maintenance.prune_results(*inputs)
            for path in kept:
                print(f"Kept {path}: unused, but not committed, so git could not restore it.")
            print(f"Deleted {len(deleted)} unused files.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PapermillExecutionError as error:
        sys.exit(error.evalue if error.ename in _EXPECTED_ERRORS else str(error))
    except (ValueError, OSError, CalledProcessError) as error:
        sys.exit(str(error))
