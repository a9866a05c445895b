"""Safety margins and verification: a success must hold wherever the model's owner runs it."""

import torch
from torch import Tensor

from topk.core.adapter import VERIFICATION_GROUPS, ModelAdapter, average_logits
from topk.core.criteria import Criterion
from topk.core.ranking import compute_safety_margin

NOISE_CLASS_COUNT = 10  # The noise is measured on this many of the largest logits.
NOISE_FACTOR = 1.5  # The noise at an adversarial example is larger than at the clean image.
OUTPUT_ULPS = 2  # For half-precision logits, the margin's floor in units in the last place.
REQUIRED_FRACTION = 0.15  # Of the safety margin, which must be left under the worst rounding.
# Other roundings are tried unless the slack exceeds these multiples of the two margins together.
CERTAIN_MARGINS, CERTAIN_FLOAT32_MARGINS = 10, 200
CONFIDENCE_DEVIATIONS = 3  # For a stochastic model, between verification and the final draws.
DOUBT_FACTOR = 4  # A failure within this many times the noise is worth another attempt.


def measure_margins(adapter: ModelAdapter, images: Tensor, logits: Tensor | None = None) -> Tensor:
    """Return the logit difference that each image needs to survive the model's rounding noise.

    `images` are clean and in [0, 1]. `logits` are their reference logits, if the caller has them.
    """
    logits = adapter.predict_reference(images) if logits is None else logits
    margins = compute_safety_margin(logits)
    if adapter.is_stochastic:
        return margins
    variants = [next(adapter.predict_variants(images))]
    variants += [adapter.predict(images)] if adapter.search_dtype == torch.float16 else []
    largest, indices = logits.topk(min(NOISE_CLASS_COUNT, logits.shape[1]))
    errors = (torch.stack([v.gather(1, indices) for v in variants]) - largest).nan_to_num(0, 0, 0)
    noise = (errors - errors[..., :1]).abs().amax((0, 2)) + adapter.batch_noise
    ulp = torch.finfo(adapter.output_dtype).eps * largest[:, 0].abs()
    return margins + NOISE_FACTOR * noise + OUTPUT_ULPS * ulp


@torch.no_grad()
def verify_images(
    adapter: ModelAdapter, criterion: Criterion, images: Tensor, classes: Tensor, margins: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logits to report, and how much to raise the margin where a success is in doubt.

    The logits are the reference's, unless another rounding undoes the success: then they are that
    rounding's, so that the image is reported as a failure. `margins` are the safety margins.
    """
    logits = adapter.predict_reference(images)
    slack = criterion.compute_difference(logits, classes) - criterion.margin
    required, noise = REQUIRED_FRACTION * margins, margins.clone()
    certain = CERTAIN_MARGINS * margins + CERTAIN_FLOAT32_MARGINS * compute_safety_margin(logits)
    rows = ((slack > -DOUBT_FACTOR * margins) & (slack < certain)).nonzero()[:, 0]
    for variant in adapter.predict_variants(images[rows]) if len(rows) else ():
        other = criterion.compute_difference(variant, classes[rows]) - criterion.margin
        is_undone = (slack[rows] > 0) & (other <= 0)
        logits[rows] = torch.where(is_undone[:, None], variant, logits[rows])
        noise[rows] = torch.fmax(noise[rows], (other - slack[rows]).abs())
        slack[rows] = torch.minimum(slack[rows], other)
    return logits, _compute_increase(slack, required, noise, required)


@torch.no_grad()
def measure_sampling_doubt(
    adapter: ModelAdapter, criterion: Criterion, images: Tensor, classes: Tensor
) -> Tensor:
    """Return how much to raise the margin where fresh draws leave a success in doubt.

    An attack that stops at its first or smallest success stops on a favourable draw.
    """
    draws = adapter.sample_logits(images, VERIFICATION_GROUPS * adapter.draws)
    groups = average_logits(draws.unflatten(0, (adapter.draws, VERIFICATION_GROUPS)))
    noise = torch.stack([criterion.compute_difference(g, classes) for g in groups]).std(0)
    slack = criterion.compute_difference(average_logits(draws), classes) - criterion.margin
    required = CONFIDENCE_DEVIATIONS * (2 / VERIFICATION_GROUPS) ** 0.5 * noise
    return _compute_increase(slack, required, noise, noise / 2)


def _compute_increase(slack: Tensor, required: Tensor, noise: Tensor, extra: Tensor) -> Tensor:
    is_doubtful = (slack <= required) & (slack > -DOUBT_FACTOR * noise)
    return torch.where(is_doubtful, required - slack + extra, 0)
