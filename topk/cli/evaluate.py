"""`topk evaluate`: labelled images in; robust accuracy as two tables and an HTML report out."""

import math
import random
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from topk.attacks.min_norm import min_norm
from topk.attacks.universal.stream import hash_image
from topk.cli import inputs, per_image
from topk.cli.main import DEFAULT_MODEL
from topk.core.distributed import get_process_group
from topk.core.geometry import to_unit_range
from topk.core.result import Result
from topk.core.validation import check_seed
from topk.evaluation import (
    DEFAULT_EPS,
    DEFAULT_KS,
    RobustnessReport,
    evaluate_robustness,
    validate_grid,
)
from topk.io.class_names import Names
from topk.io.files import write_atomically, write_csv
from topk.io.images import ImageSource, ImageSources
from topk.io.journal import Entry, Journal
from topk.io.labels import read_labels
from topk.io.models import NamedModel

OUTPUT_NAMES = ("summary.csv", "results.csv", "report.html")
SUMMARY_COLUMNS = ("model", "k", "eps", "n", "clean_accuracy", "robust_accuracy", "low", "high")
RESULT_COLUMNS = ("model", "file", "label", "k", "clean_rank", "distance")
EXAMPLE_QUANTILES = (0.1, 0.5, 0.9)  # Of the distances of the images that the report shows.


def run_command(arguments: Namespace) -> int:
    """Return the exit status: 1 if some image was skipped, otherwise 0."""
    norm = float(arguments.norm)
    if norm != math.inf and not arguments.eps:
        raise ValueError("--norm 2 has no default budget: give one or more --eps")
    ks, eps = validate_grid(arguments.k or DEFAULT_KS, arguments.eps or DEFAULT_EPS, norm)
    check_seed(arguments.seed)
    model_names = list(dict.fromkeys(arguments.model or [DEFAULT_MODEL]))
    sources = ImageSources(arguments.data)
    count = min(arguments.limit or len(sources), len(sources))
    indices = set(random.Random(arguments.seed).sample(range(len(sources)), count))
    job = {"number of models": len(model_names), "-k": ks, "--eps": eps, "--norm": norm}
    job |= {"--limit": count, "--seed": arguments.seed}

    with per_image.open_job(arguments, sources, job, OUTPUT_NAMES) as journal:
        # Every model is checked against the data before the first one is attacked.
        runs = [
            _open_run(i, name, sources, journal, arguments) for i, name in enumerate(model_names)
        ]
        class_count = min(len(run.names) for run in runs)
        if arguments.k and ks[-1] >= class_count:
            raise ValueError(f"-k {ks[-1]} must be below the model's {class_count} classes")
        ks = [k for k in ks if k < class_count]
        for run in runs:
            run.evaluate_shard(indices, arguments.quiet, ks=ks, eps=eps, norm=norm)
        get_process_group().barrier()
        if not get_process_group().is_main_process:
            return 0

        # An image that one model skipped is left out for all, so that the results are paired.
        rows = [[run.read_entry(index) for run in runs] for index in sorted(indices)]
        if not all(map(all, rows)):
            raise ValueError(
                f"images are missing from {arguments.out}: all processes must share it"
            )
        rows = [row for row in rows if not any("error" in entry for entry in row)]
        if not rows:
            raise ValueError("no image could be evaluated")
        entries = dict(zip(runs, zip(*rows, strict=True), strict=True))
        reports = {run: _build_report(entries[run], ks, eps, norm) for run in runs}
        _write_outputs(arguments.out, entries, reports, count - len(rows))
    for run, report in reports.items():
        print(f"{run.name}\n{report}\n")
    print(f"{count - len(rows)} image(s) skipped. " * (len(rows) < count), end="")
    print(f"See {arguments.out / 'report.html'}.")
    return int(len(rows) < count)


@dataclass(frozen=True, eq=False)
class _ModelRun:
    """One model's evaluation. Its journal entries follow those of the models before it."""

    index: int
    name: str
    named: NamedModel
    names: Names
    labels: list[int | None]
    sources: ImageSources
    journal: Journal
    device: torch.device
    options: dict[str, Any]

    def read_entry(self, image_index: int) -> Entry:
        return self.journal.read_entry(self.index * len(self.sources) + image_index) or {}

    def write_entry(self, source: ImageSource, **fields: object) -> None:
        entry = {"index": source.index, "file": source.name, **fields}
        self.journal.write_entry(self.index * len(self.sources) + source.index, entry)

    def select_sources(self, indices: Collection[int]) -> Iterator[ImageSource]:
        return (source for source in self.sources if source.index in indices)

    def evaluate_shard(self, indices: Collection[int], quiet: bool, **grid: Any) -> None:
        """Write an entry for each of this process's images that has no current one."""

        def is_finished(source: ImageSource, image: Tensor) -> bool:
            if (label := self.labels[source.index]) is None:
                tqdm.write(f"topk: skipped {source.name}: no label", file=sys.stderr)
                self.write_entry(source, error="no label")
                return True
            entry = self.read_entry(source.index)
            return (entry.get("digest"), entry.get("label")) == (hash_image(image).hex(), label)

        def process_chunk(chunk: list[ImageSource], images: Tensor, progress: Callable) -> None:
            labels = torch.tensor([self.labels[source.index] for source in chunk])
            options: dict[str, Any] = {**self.options, **grid, "progress": progress}
            report = evaluate_robustness(self.named.model, images, labels, **options)
            distances = torch.stack(list(report.distance.values()), 1).tolist()
            columns = chunk, images.cpu(), labels.tolist(), report.clean_rank.tolist(), distances
            for source, image, label, rank, distance in zip(*columns, strict=True):
                digest = hash_image(image).hex()
                self.write_entry(source, digest=digest, label=label, rank=rank, distance=distance)

        per_image.process_shard(
            process_chunk,
            self.select_sources(indices),
            len(indices),
            self.named.prepare,
            self.device,
            is_finished=is_finished,
            add_error=lambda source, reason: self.write_entry(source, error=reason),
            quiet=quiet,
            description=self.name,
        )

    def attack_examples(self, entries: Iterable[Entry], k: int, norm: float) -> Iterator[Result]:
        """Attack again a few images, from small to large distance at the largest k."""
        fooled = (entry for entry in entries if 0 < entry["distance"][-1] < math.inf)
        order = [entry["index"] for entry in sorted(fooled, key=lambda e: e["distance"][-1])]
        indices = [order[int(quantile * len(order))] for quantile in EXAMPLE_QUANTILES if order]
        for source in sorted(self.select_sources(indices), key=lambda s: indices.index(s.index)):
            image = to_unit_range(source.read(self.named.prepare)[None].to(self.device))
            label = torch.tensor([self.labels[source.index]])
            yield min_norm(self.named.model, image, label, k=k, norm=norm, **self.options)


def _open_run(
    index: int, name: str, sources: ImageSources, journal: Journal, arguments: Namespace
) -> _ModelRun:
    device = inputs.open_device(arguments.device)
    named = inputs.open_model(name, device, arguments.size, arguments.grey)
    journal.check_model(index, named.model, device)
    class_count = per_image.count_classes(
        sources,
        named.prepare,
        lambda shape: journal.record_model(index, named.model, shape, device),
    )
    if not class_count:
        raise ValueError("no image could be read")
    names = named.get_names(class_count)
    labels = read_labels(sources, names)
    if all(label is None for label in labels):
        raise ValueError(
            "the images have no labels: put them in one directory for each class, or in a "
            "Parquet file with a `label` column"
        )
    options = {"seed": arguments.seed, "batch_size": arguments.batch_size}
    return _ModelRun(index, name, named, names, labels, sources, journal, device, options)


def _build_report(
    entries: Collection[Entry], ks: list[int], eps: tuple[float, ...], norm: float
) -> RobustnessReport:
    labels, ranks = (torch.tensor([entry[name] for entry in entries]) for name in ("label", "rank"))
    distance = torch.tensor([entry["distance"] for entry in entries], dtype=torch.float64)
    return RobustnessReport(labels, ranks, dict(zip(ks, distance.T, strict=True)), eps, norm)


def _write_outputs(
    directory: Path,
    entries: dict[_ModelRun, tuple[Entry, ...]],
    reports: dict[_ModelRun, RobustnessReport],
    skipped_count: int,
) -> None:
    from topk.cli.evaluate_report import ModelSection, render_report  # matplotlib loads slowly.

    summary_rows = (
        {"model": run.name} | row
        for run, report in reports.items()
        for row in report.summarize_accuracy()
    )
    result_rows = (
        {"model": run.name, "file": entry["file"], "label": entry["label"], "k": k}
        | {"clean_rank": entry["rank"], "distance": distance}
        for run, report in reports.items()
        for entry in entries[run]
        for k, distance in zip(report.distance, entry["distance"], strict=True)
    )
    write_csv(directory / "summary.csv", summary_rows, SUMMARY_COLUMNS)
    write_csv(directory / "results.csv", result_rows, RESULT_COLUMNS)
    sections = []
    for run, report in reports.items():
        examples = list(run.attack_examples(entries[run], max(report.distance), report.norm))
        sections.append(ModelSection(run.name, report, [name[0] for name in run.names], examples))
    with write_atomically(directory / "report.html") as partial:
        partial.write_text(render_report(sections, skipped_count), "utf-8", "backslashreplace")
