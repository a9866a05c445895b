"""How each model in weights/ is built and trained."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from topk.io.models import Normalized
from topk.lab.data import datasets
from topk.lab.models.architectures import (
    build_convnet,
    build_lenet,
    build_narrow_stl_net,
    build_stl_net,
    build_vgg,
)
from topk.lab.models.bayesian import convert_to_mean_field
from topk.lab.paths import ROOT


@dataclass(frozen=True)
class Recipe:
    architecture: Callable[[], nn.Module]
    data: str
    images: int
    epochs: int
    norm: float = 2
    eps: float = 0  # The radius of adversarial training; 0 for none.
    steps: int = 1  # The adversary's.
    spatial: bool = False  # The adversary moves pixels (StAdv) instead of adding to them.
    ramp: float = 0  # The fraction of the training over which eps grows from 0.
    prior: float = 0  # For a mean-field network, the weight of its KL divergence.
    max_shift: int = 2  # The largest translation of the augmentation, in pixels.
    storage_dtype: torch.dtype = torch.float32  # Of the parameters in the weights file.

    def build_model(self) -> nn.Module:
        network = convert_to_mean_field(self.architecture()) if self.prior else self.architecture()
        return Normalized(network, *datasets.get_statistics(self.data))


_LENET = Recipe(build_lenet, "mnist", 60_000, epochs=6)
_LENET_PGD = replace(_LENET, epochs=4, norm=math.inf, eps=0.3, steps=5, ramp=0.5)
_CONVNET = Recipe(build_convnet, "cifar10", 30_000, epochs=8)
_VGG = Recipe(build_vgg, "cifar10", 30_000, epochs=7, prior=0.1)
_STL = Recipe(build_stl_net, "stl10", 5_000, epochs=36, max_shift=12, storage_dtype=torch.float16)
_STL_PGD = replace(_STL, epochs=20, norm=math.inf, eps=8 / 255, ramp=0.3)

RECIPES = {
    "lenet": _LENET,
    "lenet-pgd": _LENET_PGD,
    "lenet-stadv": replace(_LENET, epochs=2, eps=0.05, steps=3, spatial=True),
    "lenet-bayes": replace(_LENET, epochs=4, prior=1),
    "lenet-bayes-pgd": replace(_LENET_PGD, prior=0.1),
    "convnet": _CONVNET,
    **{f"convnet-l2-{eps}": replace(_CONVNET, eps=eps) for eps in (0.1, 0.25, 0.5)},
    **{f"convnet-linf-{eps}": replace(_CONVNET, norm=math.inf, eps=eps / 255) for eps in (1, 2, 4)},
    "vgg-bayes": _VGG,
    "vgg-adv-bnn": replace(_VGG, norm=math.inf, eps=8 / 255, ramp=0.3),
    "stl": _STL,
    "stl-pgd": _STL_PGD,
    "stl-bayes": replace(_STL, architecture=build_narrow_stl_net, prior=0.02),
    "stl-adv-bnn": replace(_STL_PGD, architecture=build_narrow_stl_net, prior=0.02),
}


def get_weights_path(name: str) -> Path:
    return ROOT / "weights" / f"{name}.safetensors"
