"""The mask model: an hourglass network that selects the values to perturb, and its file format.

The names of submodules and buffers are the keys of saved files.
"""

from dataclasses import asdict
from os import PathLike

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from topk.attacks.uncertainty.fit_record import FitRecord
from topk.attacks.uncertainty.surrogate import Surrogate
from topk.core import validation
from topk.core.batching import Batcher, get_default_batch_size
from topk.core.geometry import to_unit_range
from topk.io import container

NEGATIVE_SLOPE = 0.1  # Of the leaky ReLUs.


class Hourglass(nn.Module):
    """Maps an image of any size to the log-odds that each of its values is in the mask."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [
                _build_block(channels, width),
                _build_block(width, 2 * width, stride=2),
                _build_block(2 * width, 4 * width, stride=2),
            ]
        )
        self.waist = _build_block(4 * width, 4 * width)
        self.up = nn.ModuleList(
            [_build_block(6 * width, 2 * width), _build_block(3 * width, width)]
        )
        self.out = nn.Conv2d(width, channels, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        x = (4 * images - 2).contiguous(memory_format=torch.channels_last)  # About unit variance.
        skips = []
        for layer in self.down:
            x = layer(x)
            skips.append(x)
        x = self.waist(skips.pop())
        for layer in self.up:
            skip = skips.pop()
            x = layer(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))
        return 2 * self.out(x)  # The paper's probability (1 + tanh(out)) / 2 has these log-odds.


def _build_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, padding_mode="replicate")
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.LeakyReLU(NEGATIVE_SLOPE))


class MaskModel(nn.Module):
    """The result of `fit_masks`. Call it on images to get their masks: N x C x H x W booleans.

    Args:
        channels: The number of channels of the images.
        width: The number of channels in the network's outer layers.
        surrogate: The `Surrogate` of a deterministic model; None for a stochastic model.
        fit_record: The model, attack settings and images of the fit; None if the file has none.

    Each argument is also an attribute.
    """

    threshold: Tensor

    def __init__(
        self,
        channels: int,
        width: int,
        surrogate: Surrogate | None,
        fit_record: FitRecord | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.width, self.fit_record = channels, width, fit_record
        self.hourglass, self.surrogate = Hourglass(channels, width), surrogate
        self.register_buffer("threshold", torch.tensor(0.0))

    @torch.no_grad()
    def log_odds(self, images: Tensor) -> Tensor:
        """Return the log-odds that each value is in the mask, in the shape of `images`."""
        validation.check_images(images)
        if images.shape[1] != self.channels:
            raise ValueError(
                f"the mask model was fitted on images of {self.channels} channel(s), and these "
                f"have {images.shape[1]}: fit another"
            )
        device = self.threshold.device

        def compute_batch(batch: Tensor) -> Tensor:
            return self.hourglass(to_unit_range(batch.to(device))).to(images.device)

        batcher = Batcher(get_default_batch_size(images.shape, device))
        return batcher.map(compute_batch, images) if len(images) else to_unit_range(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.log_odds(images) > self.threshold.to(images.device)

    def save(self, path: str | PathLike) -> None:
        """Write a safetensors file, which `load_masks` reads."""
        metadata = {
            "channels": self.channels,
            "width": self.width,
            "features": self.surrogate.feature_count if self.surrogate else 0,
            "fit": self.fit_record and asdict(self.fit_record),
        }
        container.save_tensors(path, "mask model", self.state_dict(), metadata)


def load_masks(path: str | PathLike) -> MaskModel:
    """Read a file that `MaskModel.save` wrote.

    Args:
        path: The safetensors file.

    Returns:
        The `MaskModel`, on the CPU.
    """
    tensors, metadata = container.load_tensors(path, "mask model")
    record = FitRecord(**metadata["fit"]) if metadata.get("fit") else None
    with torch.device("meta"):  # Consumes no random numbers, and allocates no size in the file.
        surrogate = Surrogate(metadata["features"], record) if metadata["features"] else None
        masks = MaskModel(metadata["channels"], metadata["width"], surrogate, record)
    masks.load_state_dict(tensors, assign=True)
    return masks.eval()
