"""Algorithm 1: training the mask model on Eq. 5, jointly with the surrogate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from topk.attacks.class_weights import weigh_competing_classes
from topk.attacks.pgd import KAPPA
from topk.attacks.threat_models import DEFAULT_GRID, Delta, get_threat_model
from topk.attacks.uncertainty.fit_record import describe_attack, record_fit
from topk.attacks.uncertainty.masks import MaskModel
from topk.attacks.uncertainty.measures import UncertaintyEstimator
from topk.attacks.uncertainty.surrogate import Head, Surrogate
from topk.core import validation
from topk.core.adapter import Model, ModelAdapter, open_adapter
from topk.core.batching import Batcher, get_default_batch_size
from topk.core.geometry import to_unit_range

HOURGLASS_WIDTH = 8  # The number of channels in the hourglass's outer layers.
MAX_DEFAULT_BATCH_SIZE = 32
MASK_LEARNING_RATE = 6e-3
SURROGATE_LEARNING_RATE = 1e-3
MAX_GRADIENT_NORM = 1.0  # The hourglass's gradient is clipped to this L2 norm.
TEMPERATURE = 0.5  # Of the relaxed Bernoulli distribution.
MAX_LOG_ODDS_RMS = 4.0  # Larger log-odds are scaled down: a saturated mask has no gradient.
NEWTON_STEPS = 6  # Iterations of the search for the shift of the log-odds that gives `density`.
MAX_NEWTON_STEP = 2.0  # The most that one of them changes the shift.
UNMASKED_WEIGHT = 1e-3  # The weight of a value outside the mask in the inner attack's gradient.
SURROGATE_DRAWS = 16  # The paper's M and T. They cost no forward pass of the model.
LOSS_SCALE = 256.0  # Keeps the mutual information's gradient from underflowing in float16.
CALIBRATION_VALUE_COUNT = 2**22  # The number of log-odds from which the threshold is estimated.

NO_FEATURE_GRADIENT = (
    "the input of the final linear layer has no gradient: if the layer is inside a checkpoint, "
    "move it out or pass use_reentrant=False"
)


def fit_masks(
    model: Model,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    k: int = 1,
    eps: float = 8 / 255,
    threat: str = "delta",
    grid: tuple[int, int, int] = DEFAULT_GRID,
    density: float = 0.55,
    penalty: float | None = None,
    uncertainty_weight: float = 1.0,
    prior: float = 0.1,
    head: str | nn.Module | None = None,
    steps: int = 200,
    draws: int = 5,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = False,
) -> MaskModel:
    """Train a mask model: Algorithm 1 and Eq. 5 of Dia et al. (CVPR Workshops 2021).

    It maximizes the model's mutual information on the masked image, plus the loss of an attack
    within the mask, minus a penalty on the mask's size.

    Args:
        model: A deterministic or stochastic model, as for the attacks.
        images: N x C x H x W, float in [0, 1] or uint8.
        labels: The class indices to push out; by default the model's top-1 prediction.
        k: The k of the attack that the masks are for.
        eps: Its L-infinity budget, in [0, 1] units.
        threat: Its threat model: "delta" or "recolor".
        grid: For "recolor", the number of nodes along red, green and blue.
        density: The mean fraction of values in a mask. The penalty is adapted to reach it.
        penalty: A fixed penalty for a full mask, in logits (the paper's lambda times C x H x W).
            It replaces `density`, which becomes an outcome.
        uncertainty_weight: The weight of the mutual information; 0 omits that term.
        prior: The weight of the KL term that keeps the surrogate's noise from vanishing. The paper
            has none.
        head: A deterministic model's final linear layer or its name, if it is not detected.
        steps: The number of training steps.
        draws: For a stochastic model, the number of samples in each gradient (EOT).
        seed: Seeds the initial weights and every sample.
        batch_size: Images in a step; by default 32, or fewer large ones on a CPU.
        progress: True for a progress bar.

    Returns:
        The `MaskModel`, on the model's device.
    """
    validation.check_images(images)
    validation.check_budget(eps, images.dtype)
    for name, count in ("the number of images", len(images)), ("k", k), ("steps", steps):
        validation.check_count(name, count)
    if not 0 < density < 1:
        raise ValueError(f"density must be a fraction between 0 and 1, not {density!r}")
    weights = {"penalty": penalty or 0, "uncertainty_weight": uncertainty_weight, "prior": prior}
    for name, weight in weights.items():
        if not 0 <= weight < math.inf:
            raise ValueError(f"{name} must be a finite number of at least 0, not {weight!r}")
    create_threat_model = get_threat_model(threat, images, grid)
    images, sample = images.detach(), to_unit_range(images[:1])
    record = record_fit(model, images.shape, images.device, describe_attack(k, eps, threat, grid))

    with open_adapter(model, sample, low_precision=True, draws=draws, seed=seed) as adapter:
        device = adapter.device
        if batch_size is None:
            batch_size = min(MAX_DEFAULT_BATCH_SIZE, get_default_batch_size(images.shape, device))
        validation.check_count("batch_size", batch_size)
        logits = Batcher(batch_size).map(
            lambda batch: adapter.predict_reference(to_unit_range(batch)),
            images if labels is None else images[:1],
        )
        validation.check_clean_logits(logits, k)
        labels = logits.argmax(1) if labels is None else labels
        labels = validation.validate_labels(labels, len(images), logits.shape[1]).to(device)

        layer, surrogate = None, None
        if not adapter.is_stochastic:
            layer = Head(adapter, model, sample, head)
            features = layer.compute_features(to_unit_range(images[:batch_size])).detach()
            scale = float(features.square().mean().sqrt()) or 1.0
            surrogate = Surrogate(layer.feature_count, record, scale)
        masks = MaskModel(images.shape[1], HOURGLASS_WIDTH, surrogate, record).to(device)
        estimator = UncertaintyEstimator(adapter, surrogate, layer)
        attack = InnerAttack(adapter, create_threat_model, k, eps)
        objective = _Objective(attack, estimator, uncertainty_weight)

        groups = [{"params": masks.hourglass.parameters(), "lr": MASK_LEARNING_RATE}]
        if surrogate:
            groups.append({"params": surrogate.parameters(), "lr": SURROGATE_LEARNING_RATE})
        optimizer = torch.optim.Adam(groups, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in tqdm(range(steps), disable=not progress, desc="masks", unit="step"):
            indices = torch.randperm(len(images))[:batch_size]
            x = to_unit_range(_load_batch(images, indices, device))
            y = _load_batch(labels, indices, device)
            log_odds = masks.hourglass(x)
            if penalty is None:
                log_odds = _match_density(_limit_scale(log_odds - log_odds.mean()), density)
            else:
                log_odds = _limit_scale(log_odds)
            mask = _sample_mask(log_odds)
            gain = objective.compute_gradient(x, y, mask)
            loss = (mask * ((penalty or 0) / x[0].numel() - gain)).sum()
            if surrogate and layer:
                with torch.no_grad():
                    features = layer.compute_features(x)
                loss = loss + surrogate.compute_loss(layer, features, y, SURROGATE_DRAWS, prior)
            optimizer.zero_grad()
            loss.backward(inputs=list(masks.parameters()))  # Not into the user's model.
            nn.utils.clip_grad_norm_(masks.hourglass.parameters(), MAX_GRADIENT_NORM)
            optimizer.step()
            schedule.step()

        if penalty is None:
            image_count = max(1, CALIBRATION_VALUE_COUNT // images[0].numel())
            values = masks.log_odds(images[torch.randperm(len(images))[:image_count]]).flatten()
            masks.threshold.copy_(values.kthvalue(math.ceil((1 - density) * len(values))).values)
    return masks.eval().requires_grad_(False)


def _load_batch(tensor: Tensor, indices: Tensor, device: torch.device) -> Tensor:
    """Return `tensor[indices]` on `device`. Only a copy to the CPU waits for a GPU."""
    batch = tensor[indices.to(tensor.device, non_blocking=True)]
    return batch.to(device, non_blocking=device.type == "cuda")


def _limit_scale(log_odds: Tensor) -> Tensor:
    return log_odds * (log_odds.square().mean() / MAX_LOG_ODDS_RMS**2).clamp(min=1).rsqrt()


def _match_density(log_odds: Tensor, density: float) -> Tensor:
    """Shift a batch's log-odds so that the mean probability is `density`.

    The gradient through the shift subtracts the gain of an average value, as the lambda of Eq. 5
    that gives this density would.
    """
    for step in range(NEWTON_STEPS):
        # At the solution, the last iteration alone has the gradient of the implicit function.
        p = (log_odds if step == NEWTON_STEPS - 1 else log_odds.detach()).sigmoid()
        shift = (density - p.mean()) / (p * (1 - p)).mean().clamp(min=1e-3)
        log_odds = log_odds + shift.clamp(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
    return log_odds


def _sample_mask(log_odds: Tensor) -> Tensor:
    """Sample a binary mask with the gradient of the relaxed Bernoulli (straight-through Gumbel)."""
    relaxed = ((log_odds + torch.rand_like(log_odds).logit(1e-6)) / TEMPERATURE).sigmoid()
    return relaxed.round().detach() + relaxed - relaxed.detach()


@dataclass(frozen=True)
class InnerAttack:
    """One signed step, which approximates the inner maximum of Eq. 5. Images are flattened."""

    adapter: ModelAdapter
    create_threat_model: Callable[[Tensor], Delta]
    k: int
    eps: float

    def compute_loss_gradient(self, x: Tensor, labels: Tensor) -> Tensor:
        logits, backpropagate = self.adapter.linearize(x)
        differences, weights = weigh_competing_classes(logits, labels, self.k, x.new_zeros(len(x)))
        return backpropagate(weights * (differences[:, -1:] < KAPPA))

    def compute_perturbation(self, x: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        """A value outside `mask` gets the perturbation that it would have inside."""
        threat_model = self.create_threat_model(x)
        gradient = self.compute_loss_gradient(x, labels) * (mask + UNMASKED_WEIGHT)
        parameters = self.eps * threat_model.backpropagate(gradient).sign()
        return (x + threat_model.compute_perturbation(parameters)).clamp(0, 1) - x


@dataclass(frozen=True)
class _Objective:
    """Eq. 5 without its penalty."""

    attack: InnerAttack
    estimator: UncertaintyEstimator
    uncertainty_weight: float

    def compute_gradient(self, images: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        """Return the gradient of each image's objective with respect to its mask."""
        x, mask, adapter = images.flatten(1), mask.detach().flatten(1), self.attack.adapter
        perturbation = self.attack.compute_perturbation(x, labels, mask)
        gain = self.attack.compute_loss_gradient(x + mask * perturbation, labels) * perturbation
        if self.uncertainty_weight:
            draws = max(2, adapter.draws) if adapter.is_stochastic else SURROGATE_DRAWS
            information = self.estimator(mask.requires_grad_() * x, draws).mutual_information
            # Reentrant checkpointing supports no `inputs`; the adapter has frozen such a model.
            (LOSS_SCALE * information.sum()).backward(inputs=None if adapter.is_reentrant else mask)
            if mask.grad is None:
                raise ValueError(NO_FEATURE_GRADIENT)
            gain += self.uncertainty_weight / LOSS_SCALE * mask.grad.nan_to_num(0.0, 0.0, 0.0)
        return gain.view_as(images)
