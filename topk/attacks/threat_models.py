"""The uncertainty paper's two threat models. Images and parameters are flattened."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from topk.core.batching import Rows
from topk.core.validation import check_count

DEFAULT_GRID = (16, 32, 32)  # ReColorAdv's nodes along red, green and blue.
MAX_GRID_NODES = 2**15  # Node indices are sorted as 16-bit integers.
CORNER_COUNT = 8  # The nodes around a colour.


@dataclass
class Delta(Rows):
    """Each value moves on its own."""

    def initialize_parameters(self, clean: Tensor) -> Tensor:
        return torch.zeros_like(clean)

    def compute_perturbation(self, parameters: Tensor) -> Tensor:
        return parameters

    def backpropagate(self, gradient: Tensor) -> Tensor:
        """Return the gradient of the parameters, given that of the perturbation."""
        return gradient


@dataclass
class ReColor(Delta):
    """Pixels of one colour move together: a trilinear field of shifts over the RGB cube.

    Laidlaw and Feizi, "Functional Adversarial Attacks" (NeurIPS 2019), without the smoothness term.
    An image has parameters only for the nodes next to its colours: about a tenth of them.
    """

    nodes: Tensor  # The eight nodes around each pixel's colour.
    node_weights: Tensor
    pixels: Tensor  # The same pixel-node pairs, sorted by node.
    pixel_weights: Tensor
    counts: Tensor  # The number of pairs for each node.

    @classmethod
    def create(cls, clean: Tensor, grid: Sequence[int]) -> Self:
        nodes = clean.new_zeros(len(clean), clean.shape[1] // 3, 1)
        weights = torch.ones_like(nodes)
        for channel, size in zip(clean.chunk(3, 1), grid, strict=True):
            position = channel[..., None] * (size - 1)
            below = position.floor().clamp(max=size - 2)
            nodes, upper = nodes * size + below, weights * (position - below)
            nodes, weights = (
                torch.cat([nodes, nodes + 1], 2),
                torch.cat([weights - upper, upper], 2),
            )
        nodes, weights = nodes.flatten(1).long(), weights.flatten(1)

        ones = nodes.new_ones(()).expand_as(nodes)
        counts = nodes.new_zeros(len(clean), math.prod(grid)).scatter_add_(1, nodes, ones)
        renumbered = (counts > 0).cumsum(1)
        width = max(renumbered[:, -1].tolist(), default=0)
        counts = counts.new_zeros(len(clean), width + 1).scatter_add_(1, renumbered, counts)[:, 1:]
        nodes = renumbered.gather(1, nodes).int() - 1
        order = nodes.short().argsort(dim=1, stable=True)
        return cls(
            nodes, weights, order.int() // CORNER_COUNT, weights.gather(1, order), counts.int()
        )

    def initialize_parameters(self, clean: Tensor) -> Tensor:
        return clean.new_zeros(len(clean), 3 * self.counts.shape[1])

    def compute_perturbation(self, parameters: Tensor) -> Tensor:
        starts = torch.arange(
            0, self.nodes.numel(), CORNER_COUNT, dtype=torch.int32, device=parameters.device
        )
        shifts = parameters.unflatten(1, (-1, 3))
        return _sum_segments(shifts, self.nodes, self.node_weights, starts).mT.flatten(1)

    def backpropagate(self, gradient: Tensor) -> Tensor:
        counts = self.counts.flatten()
        starts = counts.cumsum(0, dtype=torch.int32) - counts
        colours = gradient.unflatten(1, (3, -1)).mT
        return _sum_segments(colours, self.pixels, self.pixel_weights, starts).flatten(1)


def _sum_segments(table: Tensor, rows: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    """Return weighted sums of `rows` of each image's `table`, in segments from `starts`."""
    first = table.shape[1] * torch.arange(len(table), dtype=rows.dtype, device=rows.device)
    sums = F.embedding_bag(
        (rows + first[:, None]).flatten(),
        table.flatten(0, 1).contiguous(),
        starts,
        mode="sum",
        per_sample_weights=weights.flatten(),
    )
    return sums.unflatten(0, (len(table), -1))


def get_threat_model(
    name: str, images: Tensor, grid: Sequence[int] = DEFAULT_GRID
) -> Callable[[Tensor], Delta]:
    """Return a function from flattened clean images to their threat model."""
    if name == "delta":
        return lambda _: Delta()
    if name != "recolor":
        raise ValueError(f'threat must be "delta" or "recolor", not {name!r}')
    if images.shape[1] != 3:
        raise ValueError(
            f'recolor needs RGB images, not {images.shape[1]} channel(s): use threat="delta"'
        )
    sizes = list(grid) if isinstance(grid, Sequence) else []
    for size in sizes:
        check_count("each size of grid", size)
    if len(sizes) != 3 or min(sizes) < 2 or math.prod(sizes) > MAX_GRID_NODES:
        raise ValueError(
            f"grid must be 3 sizes of at least 2, with at most {MAX_GRID_NODES} nodes in all, "
            f"such as (8, 8, 8), not {grid!r}"
        )
    return partial(ReColor.create, grid=sizes)
