"""Other libraries' top-1 minimum-norm attacks, applied to the top-k criterion through a wrapper.

Each `run_*` function takes the binary classifier from `build_binary_classifier` and float images,
and returns the attacked images. `steps` is the number of forward and backward passes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from topk.core.geometry import quantize
from topk.core.ranking import compute_logit_differences
from topk.lab.baselines.paper import Classifier, run_foolbox_attack


def build_binary_classifier(
    model: Classifier, images: Tensor, labels: Tensor, k: int, margins: Tensor, dtype: torch.dtype
) -> Classifier:
    """Return a classifier that predicts class 1 where k classes exceed the label by `margins`.

    Its logits are 0 and the k-th logit difference minus the margin, scaled to -1 on the clean
    `images`, so that no loss saturates. With `dtype` uint8, `model` sees 8-bit images, and the
    gradient passes straight through the quantization.
    """

    def compute_excess(batch: Tensor) -> Tensor:
        if dtype == torch.uint8:
            batch = quantize(batch.detach(), dtype) + (batch - batch.detach())
        return compute_logit_differences(model(batch), labels).topk(k).values[:, -1] - margins

    scale = compute_excess(images).detach().abs().maximum(margins)
    return lambda batch: F.pad((compute_excess(batch) / scale)[:, None], (1, 0))


def run_ddn(
    model: Classifier,
    images: Tensor,
    norm: float,
    *,
    steps: int,
    library: str = "adv-lib",
    gamma: float = 0.05,
    initial_norm: float = 1.0,
) -> Tensor:
    """Decoupled direction and norm (Rony et al., 2019), in L2."""
    problem = model, images, _create_labels(images)
    if library == "foolbox":
        return run_foolbox_attack(
            "DDNAttack", *problem, steps=steps, gamma=gamma, init_epsilon=initial_norm
        )
    return import_adv_lib().ddn(*problem, False, steps, gamma, initial_norm, levels=None)


def run_fmn(
    model: Classifier,
    images: Tensor,
    norm: float,
    *,
    steps: int,
    library: str = "adv-lib",
    gamma: float = 0.05,
    step_size: float = 1.0,
) -> Tensor:
    """Fast minimum-norm attack (Pintor et al., 2021).

    foolbox 3.3.4 omits the projection in L2, so only its L-infinity version is competitive.
    """
    problem = model, images, _create_labels(images)
    if library == "foolbox":
        name = "L2FMNAttack" if norm == 2 else "LInfFMNAttack"
        return run_foolbox_attack(name, *problem, steps=steps, gamma=gamma, max_stepsize=step_size)
    return import_adv_lib().fmn(*problem, norm, False, steps, step_size, None, gamma)


def run_alma(
    model: Classifier,
    images: Tensor,
    norm: float,
    *,
    steps: int,
    initial_norm: float = 0.1,
    alpha: float = 0.9,
) -> Tensor:
    """Augmented Lagrangian method (Rony et al., 2021), in L2.

    Its loss divides by the gap between the first and third logits, so a constant third is added.
    """
    return import_adv_lib().alma(
        lambda batch: F.pad(model(batch), (0, 1), value=-2.0),
        images,
        _create_labels(images),
        num_steps=steps,
        init_lr_distance=initial_norm,
        logit_tolerance=0,  # The binary classifier includes the safety margin.
        α=alpha,
    )


def run_pdpgd(
    model: Classifier,
    images: Tensor,
    norm: float,
    *,
    steps: int,
    step_size: float = 0.1,
    dual_ratio: float = 0.01,
    dual_step_size: float = 0.1,
) -> Tensor:
    """Primal-dual proximal gradient descent (Matyasko and Chau, 2021)."""
    return import_adv_lib().pdpgd(
        model,
        images,
        _create_labels(images),
        norm,
        num_steps=steps,
        primal_lr=step_size,
        dual_ratio_init=dual_ratio,
        dual_lr=dual_step_size,
    )


def run_minimal_apgd(
    model: Classifier,
    images: Tensor,
    norm: float,
    *,
    steps: int,
    initial_eps: float = 0.03,
    rounds: int = 10,
) -> Tensor:
    """Auto-PGD (Croce and Hein, 2020) inside `rounds` of bisection on eps in [0, 2 * initial_eps].

    The rounds share `steps` equally.
    """
    return import_adv_lib().auto_pgd.minimal_apgd(
        model,
        images,
        _create_labels(images),
        norm,
        max_eps=initial_eps,
        binary_search_steps=rounds,
        n_iter=max(1, steps // rounds - 1),  # A round also takes a gradient at its random start.
        loss_function="ce",
    )


def _create_labels(images: Tensor) -> Tensor:
    return images.new_zeros(len(images), dtype=torch.int64)


def import_adv_lib() -> Any:
    """Return the module `adv_lib.attacks`."""
    try:
        from adv_lib import attacks
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "adv-lib is not in the default install: run `make peers`"
        ) from error
    return attacks
