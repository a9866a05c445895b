"""Per-image attacks on the model's clean top-1 class: the top-k paper's experiments."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import topk
from topk.core.adapter import Model, compute_logits
from topk.core.batching import get_default_batch_size
from topk.core.counting import count_gradients
from topk.core.geometry import compute_norm, from_unit_range, to_unit_range
from topk.core.ranking import compute_ranks
from topk.lab.baselines import registry
from topk.lab.data import datasets
from topk.lab.experiments.cache import load_comparison, load_results
from topk.lab.experiments.config import (
    ExperimentConfig,
    check_notebook_parameters,
    register_experiment,
)
from topk.lab.experiments.timer import read_device_clock
from topk.lab.models import zoo
from topk.lab.paths import check_scale

PAPER_MODELS = {"mnist": "lenet", "cifar10": "resnet20", "imagenet": "resnet18.tv_in1k"}
PAPER_K = {"mnist": 3, "cifar10": 3, "imagenet": 5}
TEST_IMAGE_COUNTS = {
    "quick": {"mnist": 20, "cifar10": 20, "imagenet": 2},
    "book": {"mnist": 10_000, "cifar10": 2_000, "imagenet": 300},
    "paper": {"mnist": 10_000, "cifar10": 10_000, "imagenet": 50_000},
}
QUICK_OPTIONS = {"min_norm": {"steps": 15}}  # The quick scale's defaults, by method.
EVALUATION_SEED = 1  # Not the attacks' seed, so that a stochastic model is evaluated on new draws.


def build_configs(
    scale: str,
    data: str | Sequence[str],
    model: str | None = None,
    k: int | None = None,
    images: int | None = None,
    *,
    quick_imagenet: bool = True,
) -> list[ExperimentConfig]:
    """The paper's model, k and images for each of `data`, changed by a notebook's parameters.

    With `quick_imagenet=False`, the quick scale keeps ImageNet only if it is the sole data set.
    """
    check_scale(scale)
    families = check_notebook_parameters(data, model, [*PAPER_MODELS], k=k, images=images)
    if scale == "quick" and not quick_imagenet:
        families = [family for family in families if family != "imagenet"] or families
    return [
        ExperimentConfig(
            model=model or zoo.get_model_name(PAPER_MODELS[family], scale),
            data=datasets.get_dataset_name(family, scale),
            k=k or PAPER_K[family],
            count=images or TEST_IMAGE_COUNTS[scale][family],
            scale=scale,
            tracked=(model, k, images) == (None, None, None),
        )
        for family in families
    ]


def measure_attack(
    base: ExperimentConfig, method: str, norm: float = 2, **options: Any
) -> pd.DataFrame:
    """One row for each image; `fooled` says whether its clean top-1 left the top `base.k`."""
    if base.scale == "quick":
        options = QUICK_OPTIONS.get(method, {}) | options
    return _add_outcomes(load_results(base.define("attack", method, norm=norm, **options)), base.k)


def compare_attacks(
    base: ExperimentConfig, entries: Iterable[tuple[str, dict[str, Any]]]
) -> list[pd.DataFrame]:
    """As `measure_attack` for each method and its options, but timed, all on one device."""
    configs = [base.define("attack", method, timed=True, **options) for method, options in entries]
    return [_add_outcomes(frame, base.k) for frame in load_comparison(configs)]


def tune_attack(
    base: ExperimentConfig, method: str, grid: Sequence[dict[str, Any]], **fixed: Any
) -> dict[str, Any]:
    """The options that fool the most training images, and then with the least mean norm."""

    def compute_cost(options: dict[str, Any]) -> tuple[float, float]:
        frame = measure_attack(base.replace(split="train"), method, **fixed, **options)
        return -frame.fooled.mean(), frame[f"l{fixed.get('norm', 2):g}"].mean()

    return min(grid, key=compute_cost) | fixed


def search_eps(
    base: ExperimentConfig, method: str, success_rate: float, low: float, high: float, **fixed: Any
) -> float:
    """Bisect for the least L-infinity budget that reaches `success_rate` on training images."""
    for _ in range(2 if base.scale == "quick" else 6):
        eps = float(f"{math.sqrt(low * high):.3g}")
        frame = measure_attack(base.replace(split="train"), method, math.inf, eps=eps, **fixed)
        low, high = (low, eps) if frame.fooled.mean() >= success_rate else (eps, high)
    return high


def _add_outcomes(frame: pd.DataFrame, k: int) -> pd.DataFrame:
    """A failure with a zero gradient is neither `fooled` nor `robust`."""
    fooled = frame["rank"] >= k
    return frame.assign(fooled=fooled, robust=~fooled & ~frame["zero_gradient"])


@register_experiment("attack", get_method=registry.get_attack_function)
def compute_attack_rows(
    config: ExperimentConfig,
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    norm: float = 2,
    uint8: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """book/results.md describes the columns."""
    clean = to_unit_range(images)
    predicted = compute_logits(model, clean, seed=EVALUATION_SEED).argmax(1)
    inputs = model, images if uint8 else clean, predicted
    options |= {"batch_size": batch_size} if batch_size else {}

    def attack(**changes: Any) -> tuple[Tensor, Tensor]:
        """Return the attacked images, and which of them failed with a zero gradient."""
        torch.manual_seed(seed)
        if config.method in registry.LIBRARY_METHODS:
            function = getattr(topk, config.method)
            result = function(*inputs, k=config.k, norm=norm, seed=seed, **options)
            return result.images, result.zero_gradient
        attacked = registry.run_attack(config.method, *inputs, config.k, norm, **options | changes)
        return attacked, torch.zeros(len(images), dtype=torch.bool)

    if config.timed and images.is_cuda:  # cuDNN plans each batch size at its first use.
        attack(**{name: 2 for name in ("steps", "rounds") if name in options})
    with count_gradients() as counter:
        start = read_device_clock()
        adversarial, zero_gradient = attack()
        seconds = read_device_clock() - start

    adversarial = to_unit_range(adversarial)
    columns = {"label": labels.short(), "predicted": predicted.short()}
    # Not the attack's batch size, on which a success must not depend. PNG is lossless on uint8.
    other_size = get_default_batch_size(images.shape, images.device) // 2 + 1
    quantized = from_unit_range(adversarial, torch.uint8)
    for name, evaluated in ("rank", adversarial), ("rank_png", quantized):
        logits = compute_logits(model, evaluated, batch_size=other_size, seed=EVALUATION_SEED)
        columns[name] = compute_ranks(logits, predicted).short()
    perturbation = adversarial - clean
    mean, std = (clean.new_tensor(s).view(-1, 1, 1) for s in datasets.get_statistics(config.data))
    for name, order in ("2", 2), ("inf", math.inf):
        columns[f"l{name}"] = compute_norm(perturbation, order)
        columns[f"rho_{name}"] = columns[f"l{name}"] / compute_norm(clean, order)
        columns[f"rho_{name}_normalised"] = compute_norm(perturbation / std, order) / compute_norm(
            (clean - mean) / std, order
        )
    costs = {"seconds": seconds / len(images), "gradients": counter.count / len(images)}
    return columns | {"zero_gradient": zero_gradient} | costs
