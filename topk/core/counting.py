"""Counting backward passes, also those that a CUDA graph replays without running Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor


@dataclass
class GradientCounter:
    count: int = 0  # Images that have gone backward through a model.


_COUNTERS: ContextVar[tuple[GradientCounter, ...]] = ContextVar("counters", default=())


@contextmanager
def count_gradients(isolated: bool = False) -> Iterator[GradientCounter]:
    """Count this thread's gradients. Enclosing counters count them too, unless `isolated`."""
    counter = GradientCounter()
    token = _COUNTERS.set((counter,) if isolated else (*_COUNTERS.get(), counter))
    try:
        yield counter
    finally:
        _COUNTERS.reset(token)


def record_gradients(count: int, counters: tuple[GradientCounter, ...] | None = None) -> None:
    for counter in _COUNTERS.get() if counters is None else counters:
        counter.count += count


def track_gradients(images: Tensor) -> Tensor:
    """Return a view of `images` whose backward passes are counted."""
    view, counters = images.view_as(images), _COUNTERS.get()  # Hooks run in autograd's thread.
    if view.requires_grad:
        count = len(view)
        view.register_hook(lambda _: record_gradients(count, counters))
    return view
