from functools import partial
from math import inf

import pytest
import torch
from PIL import ImageOps
from torch import nn

import topk
from topk.lab.models import zoo


@pytest.fixture
def network():
    """A small random convnet with batch norm and dropout, left in training mode."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Dropout(),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 4 * 4, 10),
    )
    model[1].running_var.uniform_(0.01, 0.05)
    return model


@pytest.fixture
def images():
    return torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="session")
def trained():
    """Our CIFAR-10 convnet, and 20 uint8 crops of the bundled photos."""
    photos = topk.load_photos(prepare=lambda image: ImageOps.fit(image, (64, 64)))
    crops = photos.unfold(2, 32, 16).unfold(3, 32, 16).permute(2, 3, 0, 1, 4, 5).flatten(0, 2)
    return zoo.load_model("convnet").cpu(), crops[:20].contiguous()


@pytest.fixture(params=["kfool-2", "kfool-inf", "min_norm-2", "min_norm-inf"])
def attack(request):
    name, norm = request.param.split("-")
    return partial(getattr(topk, name), norm=inf if norm == "inf" else 2)
