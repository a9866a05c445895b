"""Putting the user's modules in eval mode, and returning them in the state they came in."""

from contextlib import ExitStack, suppress
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn


class ModelState:
    """The modules that a model calls. `stack` restores their modes and buffers when it closes."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._thread = stack, get_ident()
        self._modules: set[nn.Module] = set()
        self._buffers: list[tuple[str, Tensor, Tensor]] = []

    def add_module(self, root: nn.Module, _inputs: Any = None) -> None:
        """Put `root` in eval mode. It is also a forward pre-hook, for models that are functions."""
        if root in self._modules or get_ident() != self._thread:
            return
        modes = {module: module.training for module in root.modules()}
        self._modules.update(modes)
        if any(modes.values()):
            self._stack.callback(_set_modes, modes)
            with suppress(NotImplementedError):  # An exported module has no modes.
                root.eval()
        self._stack.callback(self._restore_buffers)  # Before the modes, which may change buffers.
        for name, buffer in root.named_buffers():
            if buffer.is_floating_point() and buffer.layout == torch.strided:
                self._buffers.append((name, buffer, buffer.detach().clone()))

    def freeze_parameters(self) -> None:
        """Turn `requires_grad` off, so that `Tensor.backward` leaves the weights' `grad` alone."""
        for module in self._modules:
            for parameter in module.parameters(recurse=False):
                self._stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)

    def check_buffers(self) -> None:
        """Raise if calling the model has changed its state."""
        if changed := self._find_changed_buffers():
            raise ValueError(
                f"the model is stateful: each call changes its buffer {changed[0][0]!r}, so its "
                "logits depend on other images. Freeze that state first; for quantization "
                "observers, call model.apply(torch.ao.quantization.disable_observer)"
            )

    def _find_changed_buffers(self) -> list[tuple[str, Tensor, Tensor]]:
        # A buffer that changes its shape is a cache, such as a table of positions.
        return [
            (name, buffer, saved)
            for name, buffer, saved in self._buffers
            if buffer.shape == saved.shape
            and not torch.equal(buffer, saved)
            and not buffer.allclose(saved, 0, 0, equal_nan=True)
        ]

    def _restore_buffers(self) -> None:
        for _, buffer, saved in self._find_changed_buffers():
            buffer.data.copy_(saved)
        self._buffers.clear()


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    """Call `train` from the root down, since a module may override it."""
    for module, is_training in modes.items():
        if module.training != is_training:
            module.train(is_training)
