"""Stochastic models, and seeding their draws without changing the caller's generators."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from topk.core.validation import check_seed

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device`, and restore their states afterwards."""
    check_seed(seed)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(int(seed))
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(int(seed))
        yield


class MCDropout(nn.Module):
    """`model` with its dropout left on in eval mode, which makes it stochastic.

    Gal and Ghahramani, "Dropout as a Bayesian Approximation" (ICML 2016). Batch norm keeps its
    running statistics, and `model` itself is not changed.

    Args:
        model: A module or callable that has dropout with a rate above 0.
    """

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        with _ActiveDropout() as mode:
            output = self.model(images)
        if not mode.was_applied:
            raise ValueError("MCDropout needs a model that has dropout, with a rate above 0")
        return output


class _ActiveDropout(TorchFunctionMode):
    was_applied = False

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and kwargs["p"] > 0:
            self.was_applied, kwargs = True, kwargs | {"training": True}
        return func(*args, **kwargs)
