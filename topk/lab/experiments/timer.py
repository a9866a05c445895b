"""Clocks, and the time that an attack spends inside its model."""

import time
from typing import Any

import torch
from torch import Tensor, nn

from topk.core.adapter import Model


def read_clock() -> float:
    """Return the wall-clock time, after the GPU has finished its queued work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def read_device_clock() -> float:
    """Return `read_clock`, or on a single CPU thread the CPU time, which excludes waiting."""
    is_one_thread = not torch.cuda.is_available() and torch.get_num_threads() == 1
    return time.process_time() if is_one_thread else read_clock()


class ModelTimer(nn.Module):
    """Sums the `seconds` of a model's forward and backward passes. It disables CUDA graphs."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.seconds, self._backward_start = model, 0.0, 0.0

    def forward(self, images: Tensor) -> Tensor:
        start = read_device_clock()
        images = images.view_as(images)  # A node of this call alone, should `images` be reused.
        output: Any = self.model(images)
        logits: Tensor = getattr(output, "logits", output)
        self.seconds += read_device_clock() - start
        if images.requires_grad:
            logits.register_hook(self._start_backward)
            images.register_hook(self._stop_backward)
        return logits

    def _start_backward(self, _: Tensor) -> None:
        self._backward_start = read_device_clock()

    def _stop_backward(self, _: Tensor) -> None:
        self.seconds += read_device_clock() - self._backward_start
