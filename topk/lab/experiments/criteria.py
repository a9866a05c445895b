"""The experiments of the notebook `criteria`: targets, image files and robust accuracy."""

import math
import zlib
from functools import partial
from io import BytesIO
from itertools import product
from typing import Any

import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import topk
from topk.core.adapter import Model, compute_logits, open_adapter
from topk.core.counting import count_gradients
from topk.core.cuda_graphs import capture_model
from topk.core.geometry import compute_norm, to_unit_range
from topk.core.ranking import compute_ranks
from topk.lab.baselines.apgd import run_apgd
from topk.lab.data import datasets
from topk.lab.experiments.cache import find_results
from topk.lab.experiments.config import ExperimentConfig, register_experiment
from topk.lab.experiments.timer import read_device_clock
from topk.lab.models import affine

CROP_FRACTION = 0.875  # Of the resized image, as in torchvision's ImageNet preprocessing.
WARMUP_STEPS = 4  # An untimed run selects the convolution algorithms.
QUADATTACK_STEPS, QUADATTACK_TUNING_COUNT = 60, 8
# The learning rate and the weight of its loss against the norm. The first pair is its authors'.
QUADATTACK_SETTINGS = (
    *((22e-4, 10), (7e-4, 0.6), (5e-4, 10), (5e-4, 1)),
    *((3e-4, 10), (3e-4, 4), (3e-4, 2), (3e-4, 1), (2e-4, 10)),
)
AFFINE_K = 3
AFFINE_CRITERIA = ("one label", "margin", "label set", "targets", "ordered targets")


def build_ordered_config(scale: str, count: int = 32) -> ExperimentConfig:
    """ResNet-18 on ImageNet at k=5. At the quick scale, our CIFAR-10 convnet stands in."""
    if scale == "quick":
        return ExperimentConfig(model="convnet", data="cifar10-tiny", k=5, count=4, scale=scale)
    data = datasets.get_dataset_name("imagenet", scale)
    return ExperimentConfig(model="resnet18.tv_in1k", data=data, k=5, count=count, scale=scale)


def define_quadattack_tuning(base: ExperimentConfig) -> ExperimentConfig:
    """A row for each training image and setting, measured by a script outside topk."""
    training = base.replace(split="train").limit(QUADATTACK_TUNING_COUNT)
    options: dict[str, Any] = {"steps": QUADATTACK_STEPS, "settings": QUADATTACK_SETTINGS}
    return training.define("external", "quadattack", **options)


def select_quadattack_settings(tuning: pd.DataFrame) -> list[tuple[float, float]]:
    """Return the setting that fools the most images, and the one with the smallest mean norm."""
    groups = tuning[tuning.fooled].groupby(["learning_rate", "loss_weight"]).l2
    ranked = groups.agg(["size", "mean"]).sort_values(["size", "mean"], ascending=[False, True])
    return [ranked.index[0], ranked["mean"].idxmin()]


def define_quadattack(base: ExperimentConfig) -> list[ExperimentConfig]:
    """QuadAttacK on the test images with each selected setting; empty if it was not tuned."""
    tuning = find_results(define_quadattack_tuning(base))
    define = partial(base.define, "external", "quadattack", timed=True, steps=QUADATTACK_STEPS)
    return [
        define(learning_rate=float(rate), loss_weight=float(weight))
        for rate, weight in ([] if tuning is None else select_quadattack_settings(tuning))
    ]


def sample_targets(images: Tensor, excluded: Tensor, class_count: int, count: int) -> Tensor:
    """Return `count` distinct random classes for each image, seeded by its pixels.

    The class `excluded[i]` is never a target of image i.
    """
    rows = []
    for image, label in zip(images.cpu().numpy(), excluded.tolist(), strict=True):
        generator = torch.Generator().manual_seed(zlib.crc32(image.tobytes()))
        order = torch.randperm(class_count, generator=generator)
        rows.append(order[order != label][:count])
    return torch.stack(rows).to(images.device)


def evaluate_ordered(model: Model, clean: Tensor, adversarial: Tensor, targets: Tensor) -> dict:
    """Return whether the top classes are `targets` in order, and the perturbation's L2 norm."""
    top = compute_logits(model, adversarial).topk(targets.shape[1]).indices
    return {"fooled": (top == targets).all(1), "l2": compute_norm(adversarial - clean, 2)}


@register_experiment("ordered", revisions=("min_norm",))
def compute_ordered_rows(
    config: ExperimentConfig, model: Model, images: Tensor, labels: Tensor
) -> dict[str, Any]:
    """`min_norm` at its defaults, with `config.k` random ordered targets."""
    clean, class_count = to_unit_range(images), compute_logits(model, images[:1]).shape[1]
    targets = sample_targets(images, labels, class_count, config.k)
    options: dict[str, Any] = {"k": config.k, "targets": targets, "ordered": True}
    if config.timed and images.is_cuda:
        topk.min_norm(model, clean, steps=WARMUP_STEPS, **options)
    start = read_device_clock()
    result = topk.min_norm(model, clean, **options)
    seconds = (read_device_clock() - start) / len(images)
    return evaluate_ordered(model, clean, result.images, targets) | {"seconds": seconds}


@register_experiment("affine_criteria", per_image=False, revisions=("min_norm",))
def compute_affine_rows(
    config: ExperimentConfig, *, families: tuple = tuple(affine.FAMILIES), seeds: tuple = (0, 1)
) -> pd.DataFrame:
    """`min_norm`'s distance and the exact one, on `config.count` images of each affine model."""
    frames = []
    for family, seed in product(families, seeds):
        model, images = affine.generate_interior_problem(family, config.count, seed)
        logits = model(images)
        targets = sample_targets(images, logits.argmax(1), affine.CLASS_COUNT, AFFINE_K)
        options: list[dict[str, Any]] = [
            {},
            {"margin": float(logits.std()) / 2},
            {"labels": logits >= logits.topk(2).values[:, -1:]},
            {"targets": targets[:, :-1]},
            {"targets": targets, "ordered": True},
        ]
        criteria = zip(AFFINE_CRITERIA, options, strict=True)
        for (name, criterion), norm in product(criteria, (2, math.inf)):
            found = topk.min_norm(model, images, k=AFFINE_K, norm=norm, **criterion).distance
            exact = model.compute_optimum(images, AFFINE_K, norm, **criterion)
            columns = {"family": family, "criterion": name, "norm": norm}
            frames.append(pd.DataFrame(columns | {"found": found, "exact": exact}))
    return pd.concat(frames)


@register_experiment("robust_accuracy", timed=True, revisions=("min_norm", "pgd"))
def compute_robust_accuracy_rows(
    config: ExperimentConfig,
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float = 8 / 255,
    apgd_steps: int = 100,
) -> dict[str, Any]:
    """Top-1 robustness by the method "evaluate_robustness", or by "apgd" with every target.

    APGD gets the model that our attacks search on, which a GPU replays as CUDA graphs.
    """
    clean = to_unit_range(images)

    def find_robust(is_warmup: bool) -> Tensor:
        if config.method == "evaluate_robustness":
            return topk.evaluate_robustness(model, clean, labels, ks=1, eps=eps).is_correct(1, eps)
        with open_adapter(model, clean[:1]) as adapter:
            steps = WARMUP_STEPS if is_warmup else apgd_steps
            options = {"eps": eps, "steps": steps, "target_count": adapter.class_count - 1}
            peer_model = capture_model(adapter, clean)
            adversarial = run_apgd(peer_model, clean, labels, **options)  # type: ignore[arg-type]
            return adapter.predict_reference(adversarial).argmax(1) == labels

    if images.is_cuda:
        find_robust(is_warmup=True)
    start = read_device_clock()
    with count_gradients() as counter:
        is_robust = find_robust(is_warmup=False)
    costs = {"seconds": read_device_clock() - start, "gradients": counter.count}
    return {"robust": is_robust} | {name: total / len(images) for name, total in costs.items()}


@register_experiment("files", revisions=("min_norm",))
def compute_file_rows(
    config: ExperimentConfig,
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    resize: bool = False,
    jpeg: int | None = None,
) -> dict[str, Any]:
    """`min_norm_files`, read back; `resize` adds the model's resize and crop.

    `l2` is the decoded file's distance from the photo, and `compression_l2` that of the file
    without an attack. `input_l2` is the distance between those two files at the model's input.
    The columns `plain_*` are of `min_norm` on the prepared 8-bit image, saved in the same way.
    """
    side = datasets.get_image_shape(config.data)[-1]
    steps = [transforms.Resize(int(side / CROP_FRACTION)), transforms.CenterCrop(side)]
    prepare = transforms.Compose(steps if resize else [])

    def encode_images(batch: Tensor, quality: int | None) -> list[bytes]:
        buffers = [BytesIO() for _ in batch]
        for image, buffer in zip(batch.cpu(), buffers, strict=True):
            to_pil_image(image).save(buffer, "jpeg" if quality else "png", quality=quality)
        return [buffer.getvalue() for buffer in buffers]

    def read_files(files: list[bytes], transform: Any = prepare) -> Tensor:
        decoded = [pil_to_tensor(transform(Image.open(BytesIO(file)))) for file in files]
        return to_unit_range(torch.stack(decoded).to(images.device))

    def is_fooled(files: list[bytes]) -> Tensor:
        return compute_ranks(compute_logits(model, read_files(files)), plain.labels) >= config.k

    prepared = (255 * read_files(encode_images(images, None))).round().byte()
    plain = topk.min_norm(model, prepared, k=config.k)
    options: dict[str, Any] = {"prepare": prepare if resize else None, "jpeg": jpeg}
    result = topk.min_norm_files(model, images, k=config.k, **options)
    clean_files = encode_images(images, jpeg)
    compressed = read_files(clean_files, transforms.Compose([]))
    return {
        "fooled": is_fooled(result.files),
        "l2": result.distance,
        "compression_l2": compute_norm(compressed - to_unit_range(images), 2),
        "input_l2": compute_norm(read_files(result.files) - read_files(clean_files), 2),
        "plain_fooled": is_fooled(encode_images(plain.images, jpeg)),
        "plain_l2": plain.distance,
    }
