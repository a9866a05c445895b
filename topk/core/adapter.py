"""The model adapter: the only code that calls the user's model, for logits and gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from topk.core import probe, validation
from topk.core.batching import Batcher, get_default_batch_size, is_launch_bound, is_tuned
from topk.core.counting import GradientCounter, count_gradients, track_gradients
from topk.core.fast_layers import FastLayers
from topk.core.geometry import to_unit_range
from topk.core.model_state import ModelState
from topk.core.precision import ConvolutionRounding, Float32Arithmetic
from topk.core.randomness import fork_seeded_rng

Model = Callable[[Tensor], Any]

VERIFICATION_GROUPS = 10  # A stochastic model is verified on this many times a gradient's draws.
FLOAT16_GRADIENT_SCALE = 16.0  # The largest class weight going backward; it prevents underflow.
BATCH_SIZE_STEP = 64  # On a GPU, batches are padded to a power of 2 or to a multiple of this.


class ModelAdapter:
    """A model from [0, 1] images to float32 logits. Create one with `open_adapter`.

    A stochastic model's logits are the logarithm of its probabilities, averaged over fresh draws
    (expectation over transformation). A single logit z becomes the two logits 0 and z.
    """

    def __init__(self, model: Model, sample: Tensor, draws: int) -> None:
        # A compiled model would be compiled again for each torch mode and batch size.
        self._model, self.counter = getattr(model, "_orig_mod", model), GradientCounter()
        tensors = chain.from_iterable(chain(m.parameters(), m.buffers()) for m in get_roots(model))
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), sample)
        self.device, self.dtype, self.shape = first.device, first.dtype, sample.shape[1:]
        self.draws = draws
        # `probe.configure` sets the rest.
        self.is_stochastic = self.is_reentrant = False
        self.fast_layers: FastLayers | None = None
        self.fixed_batch_size: int | None = None
        self.output_dtype, self.class_count = torch.float32, 0
        self.batch_noise = 0.0  # How far the rest of a batch moves an image's logits.

    @property
    def gradient_count(self) -> int:
        """Images that have gone backward through the model."""
        return self.counter.count

    @property
    def search_dtype(self) -> torch.dtype:
        return self.fast_layers.dtype if self.fast_layers else self.dtype

    def __call__(self, images: Tensor) -> Tensor:
        """Return differentiable logits from the search path. Images may be flattened."""
        images = track_gradients(images)
        if self.is_stochastic:
            return average_logits(self.sample_logits(images, self.draws))
        if self.fast_layers:
            return self.fast_layers.run(self.forward, images)
        return self.forward(images)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Return logits from the search path, without gradients."""
        return self(images)

    @torch.no_grad()
    def predict_reference(self, images: Tensor) -> Tensor:
        """Return logits from the model exactly as its owner calls it."""
        if self.is_stochastic:
            return average_logits(self.sample_logits(images, VERIFICATION_GROUPS * self.draws))
        return self.forward(images)

    @torch.no_grad()
    def predict_variants(self, images: Tensor) -> Iterator[Tensor]:
        """Yield the logits under each other rounding that the owner may meet, coarsest first."""
        is_half = self.dtype.itemsize == 2
        roundings = "truncate", "none" if self.device.type == "cuda" else "nearest"
        for mode in [Float32Arithmetic()] if is_half else map(ConvolutionRounding, roundings):
            with mode:
                logits = self.forward(images)
            yield logits
        if self.output_dtype.itemsize == 2:
            yield torch.cat([self.forward(image) for image in images.split(1)])

    def sample_logits(self, images: Tensor, count: int) -> Tensor:
        """Return the logits of `count` calls: count x N x classes."""
        return torch.stack([self.forward(images) for _ in range(count)])

    def linearize(self, points: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        """Return the logits at `points`, and a function from class weights to input gradients.

        An image whose gradient is not finite gets zeros.
        """
        points = points.detach().requires_grad_()
        logits = self(points)

        def backpropagate(weights: Tensor, *, retain_graph: bool = False) -> Tensor:
            scale = None
            if self.search_dtype == torch.float16:
                scale = weights.abs().amax(1, True).clamp(min=1e-20) / FLOAT16_GRADIENT_SCALE
                weights = weights / scale
            # A scalar: passing `weights` as `grad_outputs` would make torch import SymPy.
            with torch.enable_grad():
                loss = (logits * weights).sum()
            if self.is_reentrant:  # Reentrant checkpointing does not support `autograd.grad`.
                loss.backward(retain_graph=retain_graph)
                gradient, points.grad = points.grad, None
            else:
                (gradient,) = torch.autograd.grad(loss, points, retain_graph=retain_graph)
            assert gradient is not None
            gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
            return gradient if scale is None else gradient.flatten(1).mul_(scale).view_as(points)

        return logits.detach(), backpropagate

    def linearize_many(self, points: Tensor, count: int) -> tuple[Tensor, Callable[..., Iterator]]:
        """Like `linearize`, for `count` gradients: from count x N x classes weights to each one.

        A GPU that `points` would leave idle gets `count` copies of them, and one backward pass.
        """
        if is_launch_bound(count * points.numel(), self.device) and not self.is_stochastic:
            logits, backpropagate = self.linearize(torch.cat([points] * count))
            return logits[: len(points)], lambda w: iter(
                backpropagate(w.flatten(0, 1)).chunk(count)
            )
        logits, backpropagate = self.linearize(points)
        return logits, lambda weights: (
            backpropagate(w, retain_graph=index + 1 < count) for index, w in enumerate(weights)
        )

    def forward(self, images: Tensor) -> Tensor:
        """Call the model once for each batch that it accepts, under the active torch modes."""
        count, size = len(images), self.fixed_batch_size or len(images)
        if self.device.type == "cuda" and is_tuned(self.device) and not self.fixed_batch_size:
            # cuDNN builds an execution plan for each new shape, which costs more than padding.
            size = min(1 << (count - 1).bit_length(), count + -count % BATCH_SIZE_STEP)
        batch = images.reshape(-1, *self.shape).to(self.device, self.dtype)
        # Always a copy, because a model may normalize its input in place.
        batch = torch.cat([batch, batch[:1].detach().expand(-count % size, -1, -1, -1)])
        parts = [batch] if len(batch) == size else [part.clone() for part in batch.split(size)]
        return torch.cat([self._call_model(part.contiguous()) for part in parts])[:count]

    def _call_model(self, batch: Tensor) -> Tensor:
        output = self._model(batch)
        logits = validation.validate_logits(getattr(output, "logits", output), len(batch))
        if not self.class_count:  # The first call, which is a reference call.
            self.output_dtype, self.class_count = logits.dtype, max(2, logits.shape[1])
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        return logits.float()


def average_logits(draws: Tensor) -> Tensor:
    """Return the logarithm of the mean probability, from logits of shape draws x ... x classes."""
    return draws.log_softmax(-1).clamp(min=-1e6).logsumexp(0) - math.log(len(draws))


def get_roots(model: Model) -> list[nn.Module]:
    """Return the module that `model` is, or is a method of; a plain function has none."""
    owner = getattr(model, "__self__", model)
    return [owner] if isinstance(owner, nn.Module) else []


@contextmanager
def open_adapter(
    model: Model,
    sample: Tensor,
    *,
    low_precision: bool = False,
    gradients: bool = True,
    draws: int = 5,
    seed: int | None = None,
) -> Iterator[ModelAdapter]:
    """Run `model` in eval mode with gradients enabled, and restore its state afterwards.

    Args:
        model: From float images in [0, 1] to logits.
        sample: A batch of one float image.
        low_precision: Whether the search path may run in bfloat16 on a CPU.
        gradients: False if only logits are needed, which skips the search path and its checks.
        draws: For a stochastic model, the draws behind each gradient.
        seed: Seeds torch's generators for the duration of the block.
    """
    validation.check_count("draws", draws)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        adapter = ModelAdapter(model, sample, draws)
        if seed is not None:
            stack.enter_context(fork_seeded_rng(seed, adapter.device))
        stack.enter_context(torch.autocast(adapter.device.type, enabled=False))
        state = ModelState(stack)
        for root in get_roots(model):
            state.add_module(root)
        with (
            nn.modules.module.register_module_forward_pre_hook(state.add_module),
            count_gradients(isolated=True),
        ):
            sample = sample.detach().to(adapter.device, copy=True)  # Not an inference tensor.
            probe.configure(adapter, model, state, sample, gradients, low_precision)
        adapter.counter = stack.enter_context(count_gradients())
        yield adapter
        if not adapter.is_stochastic:
            state.check_buffers()


def compute_logits(
    model: Model, images: Tensor, *, batch_size: int | None = None, draws: int = 5, seed: int = 0
) -> Tensor:
    """Return the reference logits of uint8 or float `images`, computed in batches."""
    sample = to_unit_range(images[:1])
    with open_adapter(model, sample, gradients=False, draws=draws, seed=seed) as adapter:
        batcher = Batcher(batch_size or get_default_batch_size(images.shape, adapter.device))
        return batcher.map(lambda batch: adapter.predict_reference(to_unit_range(batch)), images)
