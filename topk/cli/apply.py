"""`topk apply`: adds a saved perturbation to each image, and writes a table and a figure."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from PIL import Image, ImageOps
from torch import Tensor

from topk.attacks.universal.perturbation import load_perturbation
from topk.attacks.universal.stream import hash_image
from topk.cli import inputs, per_image
from topk.cli.output import OutputWriter, build_entries
from topk.cli.summary import write_summary
from topk.core.validation import InputShapeError
from topk.io.images import (
    SAMPLES,
    ImageSource,
    ImageSources,
    Prepare,
    keep_image,
    override_prepare,
)
from topk.io.models import NamedModel, is_timm_name


def run_command(arguments: Namespace) -> int:
    """Return the exit status: 1 if some image was skipped, otherwise 0."""
    perturbation = load_perturbation(arguments.perturbation)
    sources = ImageSources(arguments.images or [SAMPLES])
    device = inputs.open_device(arguments.device)
    # An untrusted file must not choose Python code to run, or a repository to download.
    name = arguments.model or (perturbation.model if is_timm_name(perturbation.model) else "")
    values = hash_image(perturbation.values), perturbation.k, perturbation.eps, perturbation.norm
    job = {"perturbation": values, "model": bool(name)}
    with per_image.open_job(arguments, sources, job) as journal:
        named = inputs.open_model(name, device, arguments.size, arguments.grey) if name else None
        if named:
            journal.check_model(0, named.model, device)
        prepare = _select_prepare(named, perturbation.values.shape, arguments)

        def check_shape(shape: torch.Size) -> None:
            if shape != perturbation.values.shape:
                sizes = (" x ".join(map(str, s)) for s in (perturbation.values.shape, shape))
                message = "the perturbation has size {} but the images have {}: give --size"
                raise InputShapeError(message.format(*sizes))

        def probe_shape(shape: torch.Size) -> int:
            check_shape(shape)
            return journal.record_model(0, named.model, shape, device) if named else 0

        class_count = per_image.count_classes(sources, prepare, probe_shape)
        writer = OutputWriter(journal, [None] * len(sources), keep_failures=True)

        def perturb_chunk(chunk: list[ImageSource], images: Tensor, progress: Callable) -> None:
            check_shape(images.shape[1:])
            if named:
                result = perturbation.evaluate(named.model, images, batch_size=arguments.batch_size)
                writer.add_images(chunk, images, result.images, build_entries(result))
            else:
                writer.add_images(chunk, images, perturbation.apply(images), [{}] * len(chunk))
            progress(len(chunk))

        names = named.get_names(class_count) if named else []
        goal = f"labels out of the top {perturbation.k}"
        summarize = partial(write_summary, journal, names, goal)
        return per_image.process_images(
            perturb_chunk, summarize, sources, prepare, writer, device, quiet=arguments.quiet
        )


def _select_prepare(named: NamedModel | None, shape: torch.Size, arguments: Namespace) -> Prepare:
    """Return the preprocessing of --model or --size, or else one that gives `shape`."""
    prepare = (
        named.prepare if named else override_prepare(keep_image, arguments.size, arguments.grey)
    )
    if arguments.model or arguments.size:
        return prepare
    size = shape[2], shape[1]

    def prepare_image(original: Image.Image) -> Image.Image:
        image = prepare(original)
        image = image if image.size == size else ImageOps.fit(original, size)
        return image.convert("L") if shape[0] == 1 else image

    return prepare_image
