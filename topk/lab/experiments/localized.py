"""The kinds of experiment for localized attacks: mask models, attack trials and the surrogate."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import topk
from topk.attacks.pgd import KAPPA
from topk.attacks.threat_models import get_threat_model
from topk.attacks.uncertainty.training import InnerAttack
from topk.core.adapter import Model, compute_logits, open_adapter
from topk.core.geometry import compute_norm, to_unit_range
from topk.core.ranking import compute_logit_differences, compute_ranks
from topk.lab.experiments import regions
from topk.lab.experiments.cache import load_results
from topk.lab.experiments.config import ExperimentConfig, register_experiment
from topk.lab.experiments.timer import read_device_clock
from topk.lab.models import perceptual, zoo

EVALUATION_SEED = 1  # Not the attacks' seed, so that a stochastic model is evaluated on new draws.
GAIN_IMAGE_COUNT = 256  # Training images from which the unit of `relative_penalty` is estimated.
WARMUP_STEPS = 2  # Of an untimed call before a timed one.


@register_experiment("masks", per_image=False, get_method=lambda _: topk.fit_masks)
def compute_mask_model(
    config: ExperimentConfig,
    *,
    relative_penalty: float | None = None,
    keep_surrogate: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Return one row: the file that `MaskModel.save` writes, in float16, and the fit's `penalty`.

    `relative_penalty` fixes the penalty in units of the gain of an attack without a mask.
    """
    model = config.load_model()
    images, labels = (tensor.to(zoo.get_device()) for tensor in config.load_data())
    if relative_penalty is not None:
        examples = to_unit_range(images[:GAIN_IMAGE_COUNT]), labels[:GAIN_IMAGE_COUNT]
        gain = estimate_attack_gain(model, *examples, config.k, options)
        options["penalty"] = relative_penalty * gain
    masks = topk.fit_masks(model, images, labels, k=config.k, **options)
    if not keep_surrogate:  # It can be 20 times the size of the hourglass.
        masks.surrogate = None
    with TemporaryDirectory() as directory:
        masks.half().save(path := Path(directory) / "masks.safetensors")
        return {"safetensors": path.read_bytes(), "penalty": options["penalty"] or 0.0}


def estimate_attack_gain(
    model: Model, images: Tensor, labels: Tensor, k: int, options: dict[str, Any]
) -> float:
    """Return the mean increase of the loss under the mask fit's inner attack, with a full mask."""
    threat_model = get_threat_model(options["threat"], images, options["grid"])
    with open_adapter(model, images[:1], draws=options["draws"], seed=0) as adapter:
        attack, x = InnerAttack(adapter, threat_model, k, options["eps"]), images.flatten(1)
        adversarial = x + attack.compute_perturbation(x, labels, torch.ones_like(x))
        before, after = (
            compute_logit_differences(adapter.predict(points), labels).topk(k).values[:, -1]
            for points in (x, adversarial)
        )
    return max(0.0, float((after.clamp(max=KAPPA) - before.clamp(max=KAPPA)).mean()))


def load_mask_model(config: ExperimentConfig) -> topk.MaskModel:
    with TemporaryDirectory() as directory:
        path = Path(directory) / "masks.safetensors"
        path.write_bytes(load_results(config)["safetensors"].iloc[0])
        return topk.load_masks(path).to(zoo.get_device(), torch.float32)


def _get_attack_function(method: str) -> Callable:
    return (lambda: None) if method == "none" else getattr(topk, method)


@register_experiment("trial", get_method=_get_attack_function, model_parameters=["transfer"])
def compute_trial_rows(
    config: ExperimentConfig,
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    region: str = "",
    density: float | None = None,
    masks: ExperimentConfig | None = None,
    transfer: str = "",
    lpips: str = "",
    **options: Any,
) -> dict[str, Any]:
    """Attack the true labels within a mask. The method "none" classifies the clean images.

    Args:
        region: "learned" for the masks of `masks`, "saliency", "random", or "" for no mask.
        density: Of a saliency or random mask.
        transfer: A second model, which classifies the adversarial images.
        lpips: The network for LPIPS, if it is to be measured.
    """
    clean = to_unit_range(images)
    if config.method == "none":
        rank = compute_ranks(compute_logits(model, clean, seed=EVALUATION_SEED), labels)
        return {"rank": rank.short(), "zero_gradient": False}
    mask = load_mask_model(masks)(clean) if masks else None
    if density is not None:
        scores = (
            regions.compute_random_scores(images)
            if region == "random"
            else regions.compute_saliency_scores(model, clean, labels, config.k)
        )
        mask = regions.select_highest(scores, density)
    attack, options = getattr(topk, config.method), options | {"k": config.k, "mask": mask}
    if config.timed:
        attack(model, clean, labels, **options | {"steps": WARMUP_STEPS})
    start = read_device_clock()
    result = attack(model, clean, labels, **options)
    seconds = read_device_clock() - start
    columns = {
        "rank": result.rank.short(),
        "zero_gradient": result.zero_gradient,
        "attacked": result.distance != 0,
        "changed": result.changed,
        "pixels": (result.images != clean).any(1).flatten(1).float().mean(1),
        "l2": compute_norm(result.images - clean, 2),
    }
    if transfer:
        logits = compute_logits(zoo.load_model(transfer), result.images, seed=EVALUATION_SEED)
        columns["rank_transfer"] = compute_ranks(logits, labels).short()
    if lpips:
        columns["lpips"] = perceptual.compute_lpips(clean, result.images, lpips)
    return columns | ({"seconds": seconds / len(clean)} if config.timed else {})


@register_experiment("agreement", get_method=_get_attack_function, model_parameters=["bayesian"])
def compute_agreement_rows(
    config: ExperimentConfig,
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    masks: ExperimentConfig,
    bayesian: str,
    **options: Any,
) -> dict[str, Tensor]:
    """Compare the model and the surrogate in `masks` with the mean-field model `bayesian`.

    The images are first attacked within the learned mask, unless the method is "none".
    """
    mask_model, inputs = load_mask_model(masks), to_unit_range(images)
    if config.method != "none":
        attack, mask = getattr(topk, config.method), mask_model(inputs)
        inputs = attack(model, inputs, labels, k=config.k, mask=mask, **options).images
    predictions = {
        "deterministic": topk.Uncertainty.of(compute_logits(model, inputs)[None]),
        "surrogate": topk.measure_uncertainty(model, inputs, surrogate=mask_model.surrogate),
        "mean_field": topk.measure_uncertainty(zoo.load_model(bayesian), inputs),
    }
    reference = predictions["mean_field"].probabilities.clamp(min=torch.finfo().tiny).log()
    columns = {}
    for name, prediction in predictions.items():
        probabilities = prediction.probabilities
        columns[f"{name}_confidence"] = probabilities.amax(1)
        columns[f"{name}_entropy"] = prediction.predictive_entropy
        columns[f"{name}_information"] = prediction.mutual_information
        if name != "mean_field":
            divergence = F.kl_div(reference, probabilities, reduction="none").sum(1)
            columns[f"{name}_divergence"] = divergence.relu()
    return columns
