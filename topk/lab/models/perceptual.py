"""LPIPS (Zhang et al., 2018), through its authors' package."""

import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from topk.core.batching import Batcher, get_default_batch_size
from topk.lab.models import zoo
from topk.lab.models.checkpoints import read_checkpoint

VGG_TRUNK_MODEL = "vgg16.tv_in1k"


def compute_lpips(clean: Tensor, adversarial: Tensor, trunk: str) -> Tensor:
    """The distance of each pair of [0, 1] images. `trunk` is "alex" or "vgg"."""

    @torch.no_grad()
    def compute_batch(indices: Tensor) -> Tensor:
        return load_lpips(trunk)(clean[indices], adversarial[indices], normalize=True).flatten()

    batcher = Batcher(get_default_batch_size(clean.shape, clean.device))
    return batcher.map(compute_batch, torch.arange(len(clean)))


@cache
def load_lpips(trunk: str) -> nn.Module:
    metric = build_lpips(trunk, download_trunk=trunk != "vgg")
    if trunk == "vgg":
        weights = read_vgg_features()
        keys = metric.net.state_dict()  # Such as slice2.5.weight, for 5.weight.
        metric.net.load_state_dict({key: weights[key.partition(".")[2]] for key in keys})
    return metric.to(zoo.get_device())


def build_lpips(trunk: str, download_trunk: bool) -> Any:
    """Build the metric with the heads that lpips ships, which its own `torch.load` rejects."""
    import lpips

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # lpips passes torchvision `pretrained=`.
        metric = lpips.LPIPS(False, trunk, pnet_rand=not download_trunk, verbose=False)
    heads = read_checkpoint(Path(lpips.__file__).parent / "weights" / "v0.1" / f"{trunk}.pth")
    for key, weight in heads.items():
        metric.get_parameter(key).data.copy_(weight)
    return metric


def read_vgg_features() -> dict[str, Tensor]:
    """The convolutions of torchvision's VGG-16, from the model that the book already uses."""
    return zoo.load_model(VGG_TRUNK_MODEL).network.features.state_dict()  # type: ignore[attr-defined]
