"""`topk attack`: writes an adversarial example for each image, a table and a figure."""

import math
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import topk
from topk.cli import inputs, per_image
from topk.cli.output import OutputWriter, build_entries
from topk.cli.summary import write_summary
from topk.core.batching import get_chunk_size
from topk.core.distributed import get_process_group
from topk.core.result import Result
from topk.core.validation import MAX_SIDE
from topk.io.class_names import Names, match_classes
from topk.io.files import compute_sha256
from topk.io.images import MAX_PIXELS, SAMPLES, ImageSource, ImageSources, keep_image
from topk.io.journal import Journal
from topk.io.labels import read_path_labels
from topk.io.loader import read_images
from topk.io.models import NamedModel

OPTION_NAMES = "k", "seed", "norm", "eps", "count", "threat", "masks", "targets"


def run_command(arguments: Namespace) -> int:
    """Return the exit status: 1 if some image was skipped, otherwise 0."""
    attack = getattr(topk, arguments.method)
    options = _collect_options(arguments, attack)
    sources = ImageSources(arguments.images or [SAMPLES])
    device = inputs.open_device(arguments.device)
    job = {f"--{name}": value for name, value in options.items()}
    job |= {f"--{name}": getattr(arguments, name) for name in ("method", "jpeg")}
    job["--original-size"] = arguments.original_size
    with per_image.open_job(arguments, sources, job) as journal:
        named = inputs.open_model(arguments.model, device, arguments.size, arguments.grey)
        journal.check_model(0, named.model, device)
        record_model = partial(journal.record_model, 0, named.model, device=device)
        names = named.get_names(per_image.count_classes(sources, named.prepare, record_model))
        has_labels = bool(names) and not arguments.ignore_labels
        labels = _read_labels(sources, names) if has_labels else [None] * len(sources)
        targets = _parse_targets(options.pop("targets", ()), names) if names else []
        journal.check_value("--targets", targets)
        if attack is topk.uncertainty_attack and names:
            options["masks"] = _load_masks(journal, named, sources, device, options, arguments)

        # With --original-size, the resize and crop are part of what is attacked.
        prepare_input = keep_image if arguments.original_size else named.prepare
        prepare_output = named.prepare if arguments.original_size else keep_image
        if arguments.original_size:
            options["prepare"] = named.prepare
        if arguments.original_size or arguments.jpeg:
            attack = partial(topk.min_norm_files, jpeg=arguments.jpeg)
        attack = partial(attack, named.model, batch_size=arguments.batch_size, **options)
        writer = OutputWriter(journal, labels, extension=".jpg" if arguments.jpeg else ".png")
        goal = _describe_goal(options, targets, names)
        return per_image.process_images(
            partial(_attack_chunk, attack, targets, writer),
            partial(write_summary, journal, names, goal, prepare_output),
            sources,
            prepare_input,
            writer,
            device,
            quiet=arguments.quiet,
            max_pixels=MAX_SIDE**2 if arguments.original_size else MAX_PIXELS,
        )


def _attack_chunk(
    attack: Callable[..., Result],
    targets: list[int],
    writer: OutputWriter,
    chunk: list[ImageSource],
    images: Tensor,
    progress: Callable[[int], object],
) -> None:
    """Attack the images with a true label, and then the others, whose label is the prediction."""
    for is_labelled in True, False:
        has_label = (writer.labels[source.index] is not None for source in chunk)
        if not (rows := [row for row, flag in enumerate(has_label) if flag == is_labelled]):
            continue
        sources, clean = [chunk[row] for row in rows], images[rows]
        options: dict[str, Any] = {"progress": progress}
        if is_labelled:
            options["labels"] = torch.tensor([writer.labels[source.index] for source in sources])
        if targets:
            options["targets"] = torch.tensor(targets).repeat(len(rows), 1)
        result = attack(clean, **options)
        entries = build_entries(result, "given" if is_labelled else "predicted")
        writer.add_images(sources, clean, getattr(result, "files", result.images), entries)


def _collect_options(arguments: Namespace, attack: Callable) -> dict[str, Any]:
    options = {n: value for n in OPTION_NAMES if (value := getattr(arguments, n)) is not None}
    if arguments.ordered:
        if not arguments.targets:
            raise ValueError("--ordered needs --targets")
        options["ordered"] = True
    if unknown := options.keys() - signature(attack).parameters.keys():
        raise ValueError(f"--method {arguments.method} has no --{min(unknown)}")
    if (arguments.original_size or arguments.jpeg) and arguments.method != "min_norm":
        raise ValueError("--original-size and --jpeg need --method min_norm")
    if (arguments.jpeg or 0) > 100:
        raise ValueError(f"--jpeg must be a quality from 1 to 100, not {arguments.jpeg}")
    if "norm" in options:
        options["norm"] = float(options["norm"])
    if "eps" in options:
        options["eps"] = inputs.quantize_eps(options["eps"], options.get("norm", math.inf))
    return options


def _read_labels(sources: ImageSources, names: Names) -> list[int | None]:
    """Subdirectories count as labels only if all name a class: they may be any other grouping."""
    labels: list[int | None] = []
    for root, files in sources.group_files():
        try:
            labels += read_path_labels(root, files, names)
        except ValueError as error:
            if root.is_file():
                raise ValueError(f"{error}. --ignore-labels attacks the predictions") from error
            labels += [None] * len(files)
            cause = str(error).partition(". ")[0]
            _print_note(f"attacking the predicted classes in {root}, because {cause}")
    return labels


def _print_note(text: str) -> None:
    if get_process_group().is_main_process:
        print(f"topk: {text}", file=sys.stderr)


def _parse_targets(texts: Sequence[str], names: Names) -> list[int]:
    """Return class indices. A number is an index, unless a class has it as its name."""
    display_names = {synonyms[0] for synonyms in names}
    targets = []
    for text in texts:
        is_index = text.isdecimal() and text not in display_names
        if is_index and int(text) >= len(names):
            raise ValueError(f"--targets {text}: the model's classes are 0 to {len(names) - 1}")
        targets += [int(text)] if is_index else match_classes([text], names)
    return targets


def _describe_goal(options: dict[str, Any], targets: list[int], names: Names) -> str:
    goal = f"labels out of the top {options['k']}"
    if targets:
        position = "first, in this order" if "ordered" in options else f"in the top {options['k']}"
        goal = f"images with {', '.join(names[target][0] for target in targets)} {position}"
    if "eps" in options and options.get("norm") != 2:
        goal += f" within eps={255 * options['eps']:g}/255"
    return goal


def _load_masks(
    journal: Journal,
    named: NamedModel,
    sources: ImageSources,
    device: torch.device,
    options: dict[str, Any],
    arguments: Namespace,
) -> "topk.MaskModel":
    """Return the mask model that all processes and a resumed run share. Fit it if it is missing."""
    path: Path = options.pop("masks", None) or journal.directory / "masks.safetensors"
    if get_process_group().is_main_process and not path.exists():
        shape = torch.Size(journal.get_model_shape(0))
        readable = (image for _, image in read_images(sources, named.prepare, lambda *_: None))
        matching = (image for image in readable if image.shape == shape)
        images = torch.stack(list(islice(matching, get_chunk_size(shape, device)))).to(device)
        _print_note(f"fitting the mask model on {len(images)} image(s), to be saved as {path}")
        topk.fit_masks(named.model, images, progress=not arguments.quiet, **options).save(path)
    get_process_group().barrier()
    masks = topk.load_masks(path)
    journal.check_value("mask model", compute_sha256(path))
    return masks
