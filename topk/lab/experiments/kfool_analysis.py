"""Two measurements of kFool: its passes through the network, and its distance from the optimum."""

import pandas as pd
import torch
from torch import Tensor

import topk
from topk.core.adapter import Model, compute_logits
from topk.core.geometry import to_unit_range
from topk.lab.baselines.reference_kfool import run_reference_kfool
from topk.lab.experiments.cache import load_results
from topk.lab.experiments.config import ExperimentConfig, register_experiment
from topk.lab.models.affine import Affine

# Multiplies a linearization's weights, so that its perturbations shrink and stay inside [0, 1].
JACOBIAN_SCALE = 10


def measure_passes(base: ExperimentConfig) -> pd.DataFrame:
    """Return the forward plus backward `passes` of Algorithm 1 on each image, attacked alone."""
    return load_results(base.define("passes", "reference_kfool"))


def measure_linearized(base: ExperimentConfig) -> pd.DataFrame:
    """Return L2 distances on the model's linearization at each image.

    The columns are `kfool`, `min_norm`, the exact `optimum`, and `same_class_optimum`, which is
    the exact optimum for the k classes that kFool moved above the label.
    """
    return load_results(base.define("linearized"))


def count_passes(model: Model, image: Tensor, label: int, k: int) -> int:
    """Count the forward and backward passes of the reference kFool on one float image."""
    passes = []

    def run_model(batch: Tensor) -> Tensor:
        passes.append("forward")
        batch.register_hook(lambda _: passes.append("backward"))
        return model(batch)

    run_reference_kfool(run_model, image, label, k, 2)
    return len(passes)


@register_experiment("passes")
def compute_pass_rows(
    config: ExperimentConfig, model: Model, images: Tensor, labels: Tensor
) -> dict[str, list[int]]:
    pairs = zip(
        to_unit_range(images), compute_logits(model, images).argmax(1).tolist(), strict=True
    )
    return {"passes": [count_passes(model, image, label, config.k) for image, label in pairs]}


@register_experiment("linearized", revisions=("kfool", "min_norm"))
def compute_linearized_rows(
    config: ExperimentConfig, model: Model, images: Tensor, labels: Tensor
) -> pd.DataFrame:
    rows = []
    for image, logits in zip(to_unit_range(images), compute_logits(model, images), strict=True):
        jacobian = torch.autograd.functional.jacobian(lambda x: model(x[None])[0], image)
        affine = Affine(JACOBIAN_SCALE * jacobian.flatten(1).cpu(), logits.cpu())
        center = torch.full((1, *image.shape), 0.5)
        result = topk.kfool(affine, center, k=config.k)
        classes = torch.cat([result.labels, result.logits[0].topk(config.k).indices])
        restricted = Affine(affine.weight[classes], affine.bias[classes])
        distances = {
            "kfool": result.distance,
            "min_norm": topk.min_norm(affine, center, k=config.k).distance,
            "optimum": affine.compute_optimum(center, config.k),
            "same_class_optimum": restricted.compute_optimum(center, config.k),
        }
        rows.append({name: distance.item() for name, distance in distances.items()})
    return pd.DataFrame(rows)
