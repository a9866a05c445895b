"""adv-lib's APGD (Croce and Hein, 2020) in L-infinity, configured as in AutoAttack."""

import math

import torch
from torch import Tensor

from topk.core.adapter import Model
from topk.core.randomness import fork_seeded_rng


def run_apgd(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = 100,
    target_count: int = 0,
    seed: int = 0,
) -> Tensor:
    """Run APGD-CE, then targeted APGD-DLR for the `target_count` most likely wrong classes.

    Each stage attacks only the float `images` that are still classified correctly. An image that
    no stage fools is returned unchanged.
    """
    from adv_lib.attacks import apgd, apgd_targeted  # An optional dependency: `make peers`.

    stages = [(apgd, {"loss_function": "ce"})]
    if target_count:
        stages.append((apgd_targeted, {"num_targets": target_count}))  # type: ignore[dict-item]
    adversarial = images.clone()
    with fork_seeded_rng(seed, images.device):
        for attack, options in stages:
            with torch.no_grad():
                is_correct = model(adversarial).argmax(1) == labels
            if is_correct.any():
                batch = images[is_correct], labels[is_correct]
                adversarial[is_correct] = attack(
                    model, *batch, eps=eps, norm=math.inf, n_iter=steps, **options
                )
    return adversarial
