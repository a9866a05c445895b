"""What a mask model was fitted for, and the checks that refuse another model or attack."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from topk.core.adapter import Model
from topk.core.fingerprint import compute_fingerprint, match_fingerprints

NOISE_TOLERANCE = 3.0  # Fingerprints of a stochastic model match within this times `noise`.


@dataclass(frozen=True)
class FitRecord:
    """The arguments of `fit_masks` that its result is specific to. Field names are stored in files.

    Attributes:
        settings: The attack's `k`, `eps` and `threat`, and for ReColor its `grid`.
        shape: The training images' N x C x H x W.
        fingerprint: The model's logits on fixed images.
        noise: The L2 distance between its fingerprints under two seeds; 0 if it is deterministic.
    """

    settings: dict[str, Any]
    shape: list[int]
    fingerprint: list[list[float]]
    noise: float

    def check_model(self, model: Model, device: torch.device, remedy: str) -> None:
        """Raise a ValueError that ends with `remedy`, unless `model` is the one of the fit."""
        message = f"the mask model was fitted on a different model: {remedy}"
        expected = torch.tensor(self.fingerprint)
        try:
            actual = compute_fingerprint(model, self.shape[1:], device)
        except ValueError as error:
            raise ValueError(f"{message} ({error})") from error
        if not match_fingerprints(expected, actual) and (
            expected.shape != actual.shape
            or expected.dist(actual) > NOISE_TOLERANCE * self.noise  # Devices draw differently.
        ):
            raise ValueError(message)

    def check_settings(self, settings: dict[str, Any], remedy: str) -> None:
        """Raise a ValueError that ends with `remedy`, unless `settings` are those of the fit."""
        for name, expected in self.settings.items():
            actual = settings.get(name)
            if actual != expected and not (
                name == "eps" and math.isclose(settings[name], expected, rel_tol=1e-4)
            ):
                raise ValueError(
                    f"the mask model was fitted for {name}={expected!r}, not {actual!r}: {remedy}"
                )


def describe_attack(k: int, eps: float, threat: str, grid: tuple[int, int, int]) -> dict[str, Any]:
    """Return `FitRecord.settings`, in JSON types."""
    settings: dict[str, Any] = {"k": int(k), "threat": threat, "eps": float(eps)}
    if threat == "recolor":
        settings["grid"] = [int(size) for size in grid]
    return settings


def record_fit(
    model: Model, shape: torch.Size, device: torch.device, settings: dict[str, Any]
) -> FitRecord:
    first, second = (compute_fingerprint(model, shape[1:], device, seed=seed) for seed in (0, 1))
    # Six significant digits are far within the tolerance, and halve the JSON text.
    logits = [[float(f"{logit:.6g}") for logit in row] for row in first.tolist()]
    return FitRecord(settings, list(shape), logits, float(first.dist(second)))
