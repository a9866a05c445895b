"""The resumable loop of `topk evaluate`, `attack` and `apply` over this process's images."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from topk.cli.output import OutputWriter
from topk.core.distributed import get_process_group
from topk.core.validation import InputShapeError
from topk.io.images import MAX_PIXELS, OUTPUT_NAMES, ImageSource, ImageSources, Prepare
from topk.io.journal import Journal, open_journal
from topk.io.loader import group_chunks, read_images

MAX_REJECTED_IMAGES = 256  # If the model rejects this many first images, the options are wrong.

ProcessChunk = Callable[[list[ImageSource], Tensor, Callable[[int], object]], None]


def open_job(
    arguments: Namespace,
    sources: ImageSources,
    options: dict[str, object],
    outputs: Sequence[str] = OUTPUT_NAMES,
) -> AbstractContextManager[Journal]:
    """Lock --out and open its journal. A resumed run must have the same input and `options`."""
    job = {"command": arguments.command, "list of images": sources.digest}
    job |= {"--size": arguments.size, "--grey": arguments.grey}
    return open_journal(arguments.out, job | options, outputs)


def count_classes(
    sources: ImageSources, prepare: Prepare, probe_shape: Callable[[torch.Size], int]
) -> int:
    """Return `probe_shape` of the first image for which it raises no InputShapeError.

    If it rejects all of the first images, its error is raised. If none is readable, returns 0.
    """
    errors: dict[torch.Size, InputShapeError] = {}
    for _, image in islice(read_images(sources, prepare, lambda *_: None), MAX_REJECTED_IMAGES):
        try:
            if image.shape not in errors:
                return probe_shape(image.shape)
        except InputShapeError as error:
            errors[image.shape] = error.with_traceback(None)
    if errors:
        raise next(iter(errors.values()))
    return 0


def process_shard(
    process_chunk: ProcessChunk,
    sources: Iterable[ImageSource],
    count: int,
    prepare: Prepare,
    device: torch.device,
    *,
    is_finished: Callable[[ImageSource, Tensor], bool],
    add_error: Callable[[ImageSource, str], object],
    quiet: bool,
    description: str | None = None,
    max_pixels: int = MAX_PIXELS,
) -> None:
    """Call `process_chunk` on this process's unfinished share of the `count` images in `sources`.

    An image that is unreadable, or whose shape the model rejects, is reported to `add_error`.
    """
    group = get_process_group()
    shard = islice(sources, group.rank, None, group.size)
    total = len(range(group.rank, count, group.size))
    bar = tqdm(desc=description, total=total, unit="image", disable=quiet)

    def skip_image(source: ImageSource, reason: str) -> None:
        bar.write(f"topk: skipped {source.name}: {reason}", file=sys.stderr)
        add_error(source, reason)
        bar.update()

    def skip_unreadable(source: ImageSource, reason: str) -> None:
        skip_image(source, f"unreadable: {reason}")

    def read_unfinished() -> Iterator[tuple[ImageSource, Tensor]]:
        for source, image in read_images(shard, prepare, skip_unreadable, max_pixels):
            if is_finished(source, image):
                bar.update()
            else:
                yield source, image

    with bar, closing(group_chunks(read_unfinished(), device)) as chunks:
        for chunk, images in chunks:
            try:
                process_chunk(chunk, images, bar.update)
            except InputShapeError as error:
                for source in chunk:
                    skip_image(source, str(error))


def process_images(
    process_chunk: ProcessChunk,
    summarize: Callable[[], tuple[str, int]],
    sources: ImageSources,
    prepare: Prepare,
    writer: OutputWriter,
    device: torch.device,
    **options: Any,
) -> int:
    """Run `process_shard` with `options`, print the summary and return the exit status."""
    group = get_process_group()
    options |= {"is_finished": writer.is_finished, "add_error": writer.add_error}
    try:
        with closing(writer):
            process_shard(process_chunk, sources, len(sources), prepare, device, **options)
            writer.flush()
        group.barrier()
    except BaseException:
        with suppress(OSError, ValueError):  # The first error is the one to report.
            if group.is_main_process:
                summarize()
        raise
    if not group.is_main_process:
        return 0
    if len(writer.journal.list_indices()) != len(sources):
        raise ValueError(f"images are missing from {writer.directory}: all processes must share it")
    summary, error_count = summarize()
    print(summary)
    return 1 if error_count else 0
