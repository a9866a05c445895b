"""Predictive entropy, expected entropy and mutual information (Eq. 2-4)."""

from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from topk.attacks.uncertainty.surrogate import Head, Surrogate
from topk.core import validation
from topk.core.adapter import Model, ModelAdapter, open_adapter
from topk.core.batching import Batcher, get_default_batch_size
from topk.core.geometry import to_unit_range

MIN_PROBABILITY = 1e-30  # Keeps the entropy and its gradient finite at probability 0.


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The result of `measure_uncertainty`, with one row for each image. Entropies are in nats.

    Attributes:
        probabilities: The prediction, averaged over the draws.
        predictive_entropy: The entropy of that average.
        expected_entropy: The average of the draws' entropies.
    """

    probabilities: Tensor
    predictive_entropy: Tensor
    expected_entropy: Tensor

    @property
    def mutual_information(self) -> Tensor:
        """The epistemic uncertainty, or the entropy due to disagreement between draws."""
        return (self.predictive_entropy - self.expected_entropy).relu()

    @classmethod
    def of(cls, logits: Tensor) -> "Uncertainty":
        """Compute the measures from logits of shape draws x N x classes."""
        probabilities = logits.softmax(2)
        mean = probabilities.mean(0)
        return cls(mean, _compute_entropy(mean), _compute_entropy(probabilities).mean(0))


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=MIN_PROBABILITY).log()).sum(-1)


@dataclass(frozen=True)
class UncertaintyEstimator:
    """Samples logits from a stochastic model (Eq. 3), or through a surrogate (Eq. 4)."""

    adapter: ModelAdapter
    surrogate: Surrogate | None = None
    head: Head | None = None

    def __call__(self, images: Tensor, draws: int) -> Uncertainty:
        if self.surrogate is None or self.head is None:
            return Uncertainty.of(self.adapter.sample_logits(images, draws))
        features = self.head.compute_features(images)
        return Uncertainty.of(self.head(self.surrogate.sample_features(features, draws)))


def measure_uncertainty(
    model: Model,
    images: Tensor,
    *,
    surrogate: Surrogate | None = None,
    head: str | nn.Module | None = None,
    draws: int = 50,
    seed: int = 0,
    batch_size: int | None = None,
) -> Uncertainty:
    """Estimate the model's uncertainty on each image: Eq. 3 of Dia et al., or Eq. 4.

    Args:
        model: A stochastic model, such as a mean-field network or `MCDropout(network)`; or a
            deterministic one, together with `surrogate`.
        images: N x C x H x W, float in [0, 1] or uint8.
        surrogate: The `surrogate` of a `MaskModel` that was fitted on this model; any other
            raises a ValueError.
        head: The final linear layer or its name, if it is not detected.
        draws: The number of predictions to average.
        seed: Seeds the draws.
        batch_size: By default chosen for the device. Halved if memory runs out.

    Returns:
        An `Uncertainty`, on the device of `images`.
    """
    validation.check_images(images)
    validation.check_count("the number of images", len(images))
    validation.check_count("draws", draws)
    if batch_size is not None:
        validation.check_count("batch_size", batch_size)
    if not isinstance(surrogate, Surrogate | None):
        raise ValueError(f"surrogate must be a MaskModel's .surrogate, not {type(surrogate)}")
    if surrogate and surrogate.fit_record:
        surrogate.fit_record.check_model(model, images.device, "fit a surrogate on this one")
    sample = to_unit_range(images[:1])
    with open_adapter(model, sample, gradients=False, seed=seed) as adapter, torch.no_grad():
        if surrogate:
            surrogate = deepcopy(surrogate).to(adapter.device)
            estimator = UncertaintyEstimator(adapter, surrogate, Head(adapter, model, sample, head))
        elif adapter.is_stochastic:
            estimator = UncertaintyEstimator(adapter)
        else:
            raise ValueError(
                "the model is deterministic, so its draws are identical: pass "
                "surrogate=topk.fit_masks(model, images).surrogate, or topk.MCDropout(model)"
            )

        def measure_batch(batch: Tensor) -> Tensor:
            return torch.column_stack([*vars(estimator(to_unit_range(batch), draws)).values()])

        batcher = Batcher(batch_size or get_default_batch_size(images.shape, adapter.device))
        rows = batcher.map(measure_batch, images).to(images.device)
    return Uncertainty(rows[:, :-2], rows[:, -2], rows[:, -1])
