"""Universal perturbations: fits with their snapshots, and ranks on the perturbed 8-bit images."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import topk
from topk.attacks.universal.fit_loop import Snapshot
from topk.attacks.universal.perturbation import generate_random_signs
from topk.core.adapter import Model, compute_logits
from topk.core.ranking import compute_ranks
from topk.lab import store
from topk.lab.data import datasets
from topk.lab.experiments.cache import (
    find_results,
    get_checkpoint_path,
    load_on_gpu,
    load_results,
)
from topk.lab.experiments.config import (
    ExperimentConfig,
    check_notebook_parameters,
    register_experiment,
)
from topk.lab.models import zoo
from topk.lab.paths import check_scale

EPS = 10 / 255
METHODS = ("random", "uap", "kuap", "universal")
RESNET, VGG, MOBILENET = "resnet18.tv_in1k", "vgg16.tv_in1k", "mobilenetv2_100.ra_in1k"
SHORT_NAMES = {RESNET: "resnet18", VGG: "vgg16", MOBILENET: "mobilenetv2"}
TRAINING_IMAGE_COUNTS = {
    "quick": {"imagenet": 2, "cifar10": 10},
    "book": {"imagenet": 3000, "cifar10": 500},
    "paper": {"imagenet": 10_000, "cifar10": 10_000},
}
TEST_IMAGE_COUNTS = {
    "quick": {"imagenet": 4, "cifar10": 20},
    "book": {"imagenet": 1211, "cifar10": 2000},
    "paper": {"imagenet": 40_000, "cifar10": 10_000},
}
STOPPING_RULE = {"enough": 1.0, "passes": 10, "least_gain": 0.01}  # Shared by UAP and kUAP.
# Visits in the first pass after which UAP and kUAP keep a snapshot, besides each pass's end.
SNAPSHOT_VISITS = (500, 1000, 2000)
QUICK_PASSES, QUICK_SCHEDULE = {"passes": 1, "inner_steps": 1}, {"steps": 2, "batch_size": 2}
# The drift test repeats a fit up to this snapshot, which is kept only for small images.
DRIFT_TEST_VISITS, DRIFT_TEST_MAX_VALUES = 32, 3 * 32 * 32


def build_configs(
    scale: str,
    models: str | Sequence[str] | None = None,
    k: int | None = None,
    images: int | None = None,
    training_images: int | None = None,
    family: str = "imagenet",
    default_models: Sequence[str] = tuple(SHORT_NAMES),
) -> list[ExperimentConfig]:
    """The test images of each of `models`. Pass `training_images` to `define_fit` too."""
    check_scale(scale)
    counts = {"k": k, "images": images, "training_images": training_images}
    check_notebook_parameters(family, None, [*TEST_IMAGE_COUNTS[scale]], **counts)
    if models is None:  # VGG-16 is too large a download for a first run.
        models = [name for name in default_models if (name, scale) != (VGG, "quick")]
    is_split = (family, scale) == ("imagenet", "paper")
    return [
        ExperimentConfig(
            model=model,
            data="imagenet-split" if is_split else datasets.get_dataset_name(family, scale),
            k=k or 3,
            count=images or TEST_IMAGE_COUNTS[scale][family],
            scale=scale,
            tracked=model in default_models and set(counts.values()) == {None},
        )
        for model in ([models] if isinstance(models, str) else models)
    ]


def get_training_count(base: ExperimentConfig) -> int:
    return TRAINING_IMAGE_COUNTS[base.scale][base.family]


def define_fit(
    base: ExperimentConfig, method: str, training_images: int | None = None, **options: Any
) -> ExperimentConfig:
    """The fit of `topk.<method>` on the first training images. Its rows are snapshots."""
    count = training_images or get_training_count(base)
    defaults: dict[str, Any] = {} if method == "universal" else dict(STOPPING_RULE)
    if base.scale == "quick":
        defaults |= QUICK_SCHEDULE if method == "universal" else QUICK_PASSES
    training = base.replace(split="train", count=count, k=1 if method == "uap" else base.k)
    return training.define("fit", method, **defaults | options)


def define_sga(base: ExperimentConfig, training_images: int) -> ExperimentConfig:
    """The measurements of Stochastic Gradient Aggregation, which runs outside the project.

    A row has `stage` ("tuning" or "test"), `gradients`, `fooled` out of `n` images, the settings
    `batch_size`, `step_size` and `momentum`, and whether those were `chosen`.
    """
    return base.define("external", "sga", training_images=training_images, epochs=20, eps=EPS)


def load_fit(
    base: ExperimentConfig, method: str, training_images: int | None = None, **options: Any
) -> pd.DataFrame | None:
    """The rows of `define_fit`, or None for an ImageNet fit of the book that needs a GPU.

    A run with custom test images reuses the book's fits.
    """
    config = define_fit(base, method, training_images, **options)
    if (stored := find_results(config.replace(tracked=True))) is not None:
        return stored
    if base.family != "imagenet":
        return load_results(config)
    frames = load_on_gpu([config])
    return frames[0] if frames else None


def load_values(
    base: ExperimentConfig, method: str, training_images: int | None = None, **options: Any
) -> Tensor | None:
    """The final perturbation of `load_fit`, or random signs for the method "random"."""
    if method == "random":
        shape = torch.Size(datasets.get_image_shape(base.data))
        return generate_random_signs(shape, EPS, seed=options.get("seed", 0))
    rows = load_fit(base, method, training_images, **options)
    return None if rows is None else get_perturbation(rows.iloc[-1])


def load_ranks(base: ExperimentConfig, values: Tensor | None) -> pd.Series | None:
    """The rank of each perturbed image's clean top-1 class, or None for a fit that was not run."""
    return None if values is None else measure_ranks(base, values)["rank"]


def export_perturbations(directory: Path) -> list[Path]:
    """Write the book's fits of Table 4 as MODEL-METHOD.safetensors, and return the paths."""
    paths = []
    for base, method in product(build_configs("book"), METHODS[1:]):
        if (values := load_values(base, method)) is not None:
            path = directory / f"{SHORT_NAMES[base.model]}-{method}.safetensors"
            perturbation = topk.Perturbation(values, base.model, base.k)
            # safetensors orders metadata at random, so rewriting an equal file changes its bytes.
            if not (path.exists() and _are_equal(topk.load_perturbation(path), perturbation)):
                perturbation.save(path)
            paths.append(path)
    return paths


def _are_equal(first: topk.Perturbation, second: topk.Perturbation) -> bool:
    first_metadata, second_metadata = (vars(each) | {"values": None} for each in (first, second))
    return first_metadata == second_metadata and first.values.equal(second.values)


def get_perturbation(snapshot: pd.Series) -> Tensor:
    """The perturbation in a row of a fit."""
    levels = torch.frombuffer(bytearray(snapshot["levels"]), dtype=torch.int8)
    return levels.view(*snapshot["shape"]) / 255


def measure_ranks(base: ExperimentConfig, perturbation: Tensor | None) -> pd.DataFrame:
    """For each perturbed image: its `top1`, and the `rank` of its clean top-1, which is `label`.

    Without a perturbation, `label` is the data set's.
    """
    return load_results(base.replace(k=1).define("ranks", perturbation=perturbation))


class _VisitLimitReached(Exception):
    pass


@register_experiment("fit", per_image=False, get_method=lambda name: getattr(topk, name))
def compute_fit_rows(
    config: ExperimentConfig, *, max_visits: int | None = None, **options: Any
) -> pd.DataFrame:
    """Fit an L-infinity perturbation, up to the first snapshot with `max_visits` if given.

    UAP and kUAP have a row for each pass, with its `training_rate`. To save space, such a row has
    `levels` only in the fits of Table 4. The last row always has them.
    """
    if options["norm"] != math.inf:
        raise ValueError(f"a stored fit must have norm=inf, not {options['norm']}")
    checkpoint_path = get_checkpoint_path(config)
    history_path = checkpoint_path.with_suffix(".parquet")
    rows = store.read(history_path)[1].to_dict("records") if history_path.exists() else []

    def record_snapshot(snapshot: Snapshot) -> None:
        is_last = snapshot.images >= (max_visits or math.inf)
        if is_last or _is_snapshot_kept(config.method, snapshot):
            row: dict[str, Any] = vars(snapshot) | store.get_provenance()
            levels = (255 * row.pop("perturbation")).round().to(torch.int8)
            row |= {"shape": list(levels.shape), "levels": levels.cpu().numpy().tobytes()}
            # A resumed fit repeats the steps since its checkpoint.
            position = row["images"], row["epoch"]
            rows[:] = [*(old for old in rows if (old["images"], old["epoch"]) < position), row]
            store.write(history_path, config, pd.DataFrame(rows))
        if is_last:
            raise _VisitLimitReached

    if not history_path.exists():  # The checkpoint alone would skip the snapshots before it.
        checkpoint_path.unlink(missing_ok=True)
        store.write(history_path, config, pd.DataFrame({"images": []}))
    options |= {} if config.method == "uap" else {"k": config.k}
    images = config.load_data()[0].to(zoo.get_device())
    with suppress(_VisitLimitReached):
        getattr(topk, config.method)(
            config.load_model(),
            images,
            checkpoint=checkpoint_path,
            observe=record_snapshot,
            **options,
        )
    frame = pd.DataFrame(rows)
    if config.method != "universal":
        model = config.load_model()
        labels = compute_logits(model, images).argmax(1)
        frame["training_rate"] = frame.get("training_rate", math.nan)
        for index, row in frame[frame.training_rate.isna()].iterrows():
            frame.loc[index, "training_rate"] = _measure_rate(config, model, images, labels, row)
            store.write(history_path, config, frame)
        is_variant = options["inner_norm"] != 2 or options["least_gain"] < 0
        if is_variant or config.family != "imagenet" or config.count < get_training_count(config):
            is_kept = (frame.images == DRIFT_TEST_VISITS) | (frame.index == len(frame) - 1)
            frame.loc[~is_kept, "levels"] = None
    for path in history_path, checkpoint_path:
        path.unlink()
    return frame


def _is_snapshot_kept(method: str, snapshot: Snapshot) -> bool:
    is_small = snapshot.perturbation.numel() <= DRIFT_TEST_MAX_VALUES
    if snapshot.finished or (is_small and snapshot.images == DRIFT_TEST_VISITS):
        return True
    is_listed = snapshot.epoch == 0 and snapshot.images in SNAPSHOT_VISITS
    return method != "universal" and (snapshot.offset == 0 or is_listed)


def _measure_rate(
    config: ExperimentConfig, model: Model, images: Tensor, labels: Tensor, snapshot: pd.Series
) -> float:
    """The fraction of `labels` that the perturbation of `snapshot` pushes out of the top k."""
    perturbation = topk.Perturbation(get_perturbation(snapshot), "", 1, config.parameters["eps"])
    ranks = compute_ranks(compute_logits(model, perturbation.apply(images)), labels)
    return float((ranks >= config.k).float().mean())


@register_experiment("ranks")
def compute_rank_rows(
    config: ExperimentConfig,
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    perturbation: Tensor | None,
    eps: float = EPS,
) -> dict[str, Tensor]:
    """Classify the 8-bit images that `topk apply` writes. A rank serves every k."""
    logits = compute_logits(model, images)
    if perturbation is not None:
        labels = logits.argmax(1)
        perturbed = topk.Perturbation(perturbation, config.model, config.k, eps).apply(images)
        logits = compute_logits(model, perturbed)
    columns = {"label": labels, "top1": logits.argmax(1), "rank": compute_ranks(logits, labels)}
    return {name: column.short() for name, column in columns.items()}
