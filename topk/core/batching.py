"""Splitting work into batches that suit the device and shrink when memory runs out."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

IMAGENET_PIXELS = 224 * 224
CPU_BATCHES_PER_CHUNK, GPU_BATCHES_PER_CHUNK = 16, 4
TUNED_CUDA_VARIABLE = "TOPK_TUNED_CUDA"
LAUNCH_BOUND_VALUES = 128 * 3 * IMAGENET_PIXELS  # Below this, a GPU waits for Python's launches.


@dataclass
class Rows:
    """Tensors, or other `Rows`, with a row for each image. They are selected and joined as one."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(**{name: field[rows] for name, field in vars(self).items()})

    def join(self, other: Self) -> Self:
        if vars(other) and not len(other):
            return self
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(_concatenate(*pair) for pair in pairs))

    def flatten(self) -> Iterator[Tensor]:
        for field in vars(self).values():
            yield from field.flatten() if isinstance(field, Rows) else [field]

    def unflatten(self, tensors: Iterator[Tensor]) -> Self:
        """Return rows of the same structure that hold `tensors`, in the order of `flatten`."""
        fields = vars(self).values()
        values = [f.unflatten(tensors) if isinstance(f, Rows) else next(tensors) for f in fields]
        return type(self)(*values)


def _concatenate(first: Any, second: Any) -> Any:
    """Rows of unequal width are padded with zeros."""
    if isinstance(first, Rows):
        return first.join(second)
    if first.shape[1:] != second.shape[1:]:
        width = max(first.shape[1], second.shape[1])
        first, second = (F.pad(rows, (0, width - rows.shape[1])) for rows in (first, second))
    return torch.cat([first, second])


def get_default_batch_size(shape: torch.Size, device: torch.device) -> int:
    """Return a batch size that fills an accelerator, or that suits a CPU's allocator.

    A CPU is fastest while activations are small enough for malloc to reuse their memory: at
    twice this size every step of a ResNet-18 incurs page faults.
    """
    imagenet_size, max_size = (4, 64) if device.type == "cpu" else (256, 4096)
    return max(1, min(max_size, imagenet_size * IMAGENET_PIXELS // (shape[-2] * shape[-1])))


def get_chunk_size(shape: torch.Size, device: torch.device) -> int:
    """Return the images for one call of an attack: many batches, but few enough to save often."""
    batch_count = CPU_BATCHES_PER_CHUNK if device.type == "cpu" else GPU_BATCHES_PER_CHUNK
    return batch_count * get_default_batch_size(shape, device)


def is_tuned(device: torch.device) -> bool:
    """Return whether to use the optimizations for `device`.

    TOPK_TUNED_CUDA=0 turns off those for CUDA: float16, layer overrides and CUDA graphs.
    """
    is_enabled = device.type == "cuda" and os.environ.get(TUNED_CUDA_VARIABLE) != "0"
    return is_enabled or device.type == "cpu"


def is_launch_bound(value_count: int, device: torch.device) -> bool:
    """Return whether kernel launches limit the speed of a batch with `value_count` values."""
    return device.type == "cuda" and is_tuned(device) and value_count <= LAUNCH_BOUND_VALUES


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or "can't allocate memory" in str(error)


class Batcher:
    def __init__(self, size: int) -> None:
        self.size = int(size)

    def run[T](self, process: Callable[[int], T], available: int) -> T:
        """Return `process(size)` for the largest size that fits; later calls start from it."""
        while True:
            size = min(self.size, available)
            try:
                return process(size)
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            self.size = size // 2

    def map(self, function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Return `function(rows)`, computed a batch at a time."""
        parts: list[Tensor] = []
        while len(rows):
            parts.append(self.run(lambda size, rows=rows: function(rows[:size]), len(rows)))  # type: ignore[misc]
            rows = rows[len(parts[-1]) :]
        return torch.cat(parts)
