"""Trial calls that find out how a model behaves, and refuse one that no attack can measure."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from topk.core.batching import is_out_of_memory, is_tuned
from topk.core.fast_layers import FastLayers
from topk.core.model_state import ModelState
from topk.core.precision import get_search_dtype
from topk.core.validation import InputShapeError, check_clean_logits

if TYPE_CHECKING:
    from topk.core.adapter import ModelAdapter

# Differences that count as rounding, relative to the largest logit.
TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.06}
FLOAT32_TOLERANCE = 1e-4
BATCH_TOLERANCE = 1e-3  # A smaller effect of the batch is added to the safety margin.
REPEAT_TOLERANCE = 1e-6  # Between two calls of a model that consumes random numbers.
REPEAT_COUNT = 60  # Such a model may give the same logits twice by chance.

NO_GRADIENT = (
    "the model gives no gradient with respect to its input, so an attack would fail whether or "
    "not it is robust: remove torch.no_grad(), .detach(), rounding, quantization, saturated "
    "activations and conversions to NumPy or PIL from its forward pass"
)


def configure(
    adapter: "ModelAdapter",
    model: Callable,
    state: ModelState,
    sample: Tensor,
    gradients: bool,
    low_precision: bool,
) -> None:
    """Set the attributes of `adapter` that depend on the model's behaviour."""
    if getattr(model, "num_classes", None) == 0:
        raise ValueError(
            "the model has num_classes=0, so it returns features: give it a classification head"
        )
    # The user's first image may be black, which hides dropout and has no gradient.
    levels = torch.randint(256, sample.shape, generator=torch.Generator().manual_seed(0))
    noise = levels.to(sample.device) / 255
    adapter.fixed_batch_size = _get_exported_batch_size(model)
    rng_state = _get_rng_state(adapter.device)
    expected = _predict_first(adapter, noise)
    uses_rng = rng_state != _get_rng_state(adapter.device)
    if not uses_rng:
        state.check_buffers()
    tolerance = REPEAT_TOLERANCE if uses_rng else _get_tolerance(adapter, adapter.output_dtype)
    adapter.is_stochastic = any(
        not _is_close(adapter.predict_reference(noise), expected, tolerance)
        for _ in range(REPEAT_COUNT if uses_rng else 1)
    )
    if adapter.is_stochastic:
        check_clean_logits(expected, 1)  # Averaging would hide a final softmax.
    _check_batch_independence(adapter, state, sample, noise, expected)
    if gradients:
        _select_search_path(adapter, noise, expected, low_precision)
        if not adapter.fast_layers:
            _check_gradient(adapter, state, torch.cat([sample, noise]))


def _predict_first(adapter: "ModelAdapter", image: Tensor) -> Tensor:
    try:
        return adapter.predict_reference(image)
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise InputShapeError(
            f"the model fails on an image of shape {tuple(adapter.shape)} on {adapter.device}: it "
            "needs the device of its weights, and the size and number of channels that it was "
            f"built for ({error})"
        ) from error


def _check_batch_independence(
    adapter: "ModelAdapter", state: ModelState, sample: Tensor, noise: Tensor, expected: Tensor
) -> None:
    try:
        with torch.no_grad():
            batched = adapter.forward(torch.cat([noise, sample]))[:1]
    except (RuntimeError, AssertionError):  # It takes one image at a time.
        adapter.fixed_batch_size = 1
        return
    if adapter.is_stochastic:
        return
    state.check_buffers()
    tolerance = max(BATCH_TOLERANCE, _get_tolerance(adapter, adapter.output_dtype))
    if not _is_close(batched, expected, tolerance):
        raise ValueError(
            "the model's logits for an image depend on the other images in its batch, so no "
            "success would be reproducible: give its batch norm running statistics, and remove "
            "dynamic quantization and any other operation across the batch"
        )
    adapter.batch_noise = float((batched - expected).nan_to_num(0.0, 0.0, 0.0).abs().max())


def _select_search_path(
    adapter: "ModelAdapter", image: Tensor, expected: Tensor, low_precision: bool
) -> None:
    """Use the fastest `FastLayers` that reproduces `expected` and has a gradient, if any does."""
    # `FastLayers` keeps copies of the weights, which a stochastic model may replace.
    if adapter.is_stochastic or adapter.dtype != torch.float32 or not is_tuned(adapter.device):
        return
    for dtype in dict.fromkeys([get_search_dtype(adapter.device, low_precision), torch.float32]):
        for fold in True, False:
            adapter.fast_layers = FastLayers(adapter.device, dtype, fold)
            with suppress(RuntimeError):  # Such as `.view` on a channels-last activation.
                adapter.predict(image)
                if dtype == torch.bfloat16 and adapter.fast_layers.has_grouped_convolution:
                    break  # float32 is then as fast, and more accurate.
                logits, gradient = compute_probe_gradient(adapter, image)
                if _is_close(logits, expected, _get_tolerance(adapter, dtype)) and gradient.any():
                    _check_single_logit(adapter, image, logits)
                    return
    adapter.fast_layers = None


def _check_gradient(adapter: "ModelAdapter", state: ModelState, images: Tensor) -> None:
    try:
        logits, gradient = compute_probe_gradient(adapter, images)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        if "use_reentrant" not in str(error) or adapter.is_reentrant:
            raise ValueError(f"{NO_GRADIENT} ({error})") from error
        adapter.is_reentrant = True
        state.freeze_parameters()
        return _check_gradient(adapter, state, images)
    if not gradient.any():
        check_clean_logits(logits, 1)
        raise ValueError(NO_GRADIENT)
    _check_single_logit(adapter, images, logits)


def compute_probe_gradient(adapter: "ModelAdapter", images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the gradient of the difference between the two largest."""
    logits, backpropagate = adapter.linearize(images)
    first, second = logits.topk(2).indices.split(1, 1)
    weights = torch.zeros_like(logits).scatter_(1, first, 1.0).scatter_(1, second, -1.0)
    return logits, backpropagate(weights)


def _check_single_logit(adapter: "ModelAdapter", images: Tensor, logits: Tensor) -> None:
    """Refuse a binary classifier that ends in a sigmoid, whose output can never fall below 0."""
    if logits.shape[1] != 2 or logits[:, 0].any():
        return
    node: Any = adapter.forward(images.detach().requires_grad_()).grad_fn
    while node and any(name in node.name() for name in ("Slice", "Cat", "View", "queeze", "Copy")):
        node = next((parent for parent, _ in node.next_functions if parent), None)
    if node and "Sigmoid" in node.name():
        raise ValueError("the model returns a probability, not a logit: remove its final sigmoid")


def _get_exported_batch_size(model: Callable) -> int | None:
    """Return the batch size that `torch.export` fixed in `model`, if it did."""
    if not isinstance(model, torch.fx.GraphModule):
        return None
    examples = [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]
    size = examples[0].shape[0] if examples and isinstance(examples[0], Tensor) else None
    return size if isinstance(size, int) else None


def _get_rng_state(device: torch.device) -> list:
    generators = [torch.get_rng_state()]
    generators += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    numpy_state: Any = np.random.get_state()
    states = [state.numpy().tobytes() for state in generators]
    return [*states, random.getstate(), numpy_state[1].tobytes(), numpy_state[2]]


def _get_tolerance(adapter: "ModelAdapter", dtype: torch.dtype) -> float:
    default = TOLERANCES[torch.float16] if adapter.device.type == "cuda" else FLOAT32_TOLERANCE
    return TOLERANCES.get(dtype, default)


def _is_close(logits: Tensor, expected: Tensor, tolerance: float) -> bool:
    scale = float(expected.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return torch.allclose(logits, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
