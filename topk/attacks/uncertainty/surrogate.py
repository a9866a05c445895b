"""Amortized uncertainty for a deterministic model: noise on its penultimate features (Eq. 4)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from topk.attacks.uncertainty.fit_record import FitRecord
from topk.core.adapter import Model, ModelAdapter

HIDDEN_WIDTH = 128  # Of the surrogate's hidden layer. Saved files depend on it.
DROPOUT_RATE = 0.1  # After that layer, during training.
MIN_SIGMA = 1e-6  # Keeps the logarithm in the prior finite.


class Head:
    """The model's final linear layer, and access to the features that enter it."""

    def __init__(
        self, adapter: ModelAdapter, model: Model, sample: Tensor, head: str | nn.Module | None
    ) -> None:
        self._adapter = adapter
        if isinstance(head, str):
            try:
                head = model.get_submodule(head)  # type: ignore[attr-defined]
            except AttributeError as error:
                raise ValueError(f"the model has no layer named {head!r}: {error}") from error
        calls: list[tuple[nn.Module, Any, Any]] = []
        with nn.modules.module.register_module_forward_hook(lambda *call: calls.append(call)):
            expected = adapter.predict_reference(sample).softmax(1)

        def is_head(layer: nn.Module, output: Any) -> bool:
            if not isinstance(output, Tensor) or output.ndim < 1:
                return False
            actual = _to_logits(output[:1]).softmax(1)  # A fixed-size batch has more rows.
            if actual.shape != expected.shape:
                return False
            if head is not None:
                return layer is head
            return isinstance(layer, nn.Linear | nn.Conv2d) and torch.allclose(actual, expected)

        candidates = [(layer, inputs) for layer, inputs, output in calls if is_head(layer, output)]
        if not candidates:
            subject = "no linear layer" if head is None else "the layer given as head is not what"
            raise ValueError(
                f"{subject} produces the model's logits: pass the final linear layer, or its "
                "name, as head"
            )
        self._layer, (features, *_) = candidates[-1]
        self._shape, self._dtype = features.shape[1:], features.dtype
        self._calls_per_pass = sum(layer is self._layer for layer, _, _ in calls)
        self.feature_count = self._shape.numel()

    def compute_features(self, images: Tensor) -> Tensor:
        """Return the layer's input for `images`: N x `feature_count`."""
        calls: list[Tensor] = []
        with self._layer.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0])):
            self._adapter(images)
        # The adapter splits and pads the batch for a model with a fixed batch size.
        passes = calls[self._calls_per_pass - 1 :: self._calls_per_pass]
        return torch.cat(passes)[: len(images)].flatten(1).float()

    def __call__(self, features: Tensor) -> Tensor:
        """Return the logits for `features`, which may have any leading dimensions."""
        output = self._layer(features.reshape(-1, *self._shape).to(self._dtype))
        return _to_logits(output).unflatten(0, features.shape[:-1])


def _to_logits(output: Tensor) -> Tensor:
    """Flatten a layer's output to N x classes. One logit z stands for the two logits (0, z)."""
    logits = output.reshape(len(output), -1).float()
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


class Surrogate(nn.Module):
    """Two layers from features to the standard deviation of a Gaussian around them."""

    scale: Tensor

    def __init__(self, feature_count: int, fit_record: FitRecord | None, scale: float = 1) -> None:
        super().__init__()
        self.feature_count, self.fit_record = feature_count, fit_record
        self.layers = nn.Sequential(
            nn.Linear(feature_count, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Dropout(DROPOUT_RATE),
            nn.Linear(HIDDEN_WIDTH, feature_count),
        )
        self.register_buffer("scale", torch.tensor(float(scale)))  # The features' root mean square.

    def forward(self, features: Tensor) -> Tensor:
        """Return sigma, in units of `scale`."""
        if features.shape[1] != self.feature_count:
            raise ValueError(
                f"the surrogate was fitted on {self.feature_count} features and this model has "
                f"{features.shape[1]}: fit it on this model"
            )
        return F.softplus(self.layers(features / self.scale)) + MIN_SIGMA

    def sample_features(self, features: Tensor, draws: int) -> Tensor:
        noise = torch.randn(draws, *features.shape, device=features.device)
        return features + self.scale * self(features) * noise

    def compute_loss(
        self, head: Head, features: Tensor, labels: Tensor, draws: int, prior: float
    ) -> Tensor:
        """The paper's cross-entropy, minimal at sigma = 0, plus a KL term, minimal at sigma = 1."""
        logits = head(self.sample_features(features, draws))
        sigma = self(features)
        divergence = (sigma.square() / 2 - sigma.log()).mean()
        return F.cross_entropy(logits.flatten(0, 1), labels.repeat(draws)) + prior * divergence
