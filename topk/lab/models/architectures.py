"""The small networks of the MNIST, CIFAR-10 and STL-10 experiments."""

import torch.nn.functional as F
from torch import Tensor, nn


def build_lenet() -> nn.Module:
    """LeNet-5 with ReLUs and max pooling."""
    return nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, 10),
    )


def build_convnet() -> nn.Module:
    """Five convolutions for CIFAR-10, small enough to train adversarially on a CPU."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (3, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2):
        layers += [_build_conv(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def build_vgg() -> nn.Module:
    """The first three stages of a VGG for CIFAR-10, at a quarter of the usual width."""
    return nn.Sequential(*_build_stages([16, 16], [32, 32], [64, 64]), nn.Linear(64 * 4 * 4, 10))


def build_stl_net(width: int = 32) -> nn.Module:
    """Six convolutions for 96 x 96 images, the first of which has `width` channels."""
    stages = [width], [2 * width], [3 * width] * 2, [4 * width], [4 * width]
    return nn.Sequential(*_build_stages(*stages), nn.Linear(4 * width * 3 * 3, 10))


def build_narrow_stl_net() -> nn.Module:
    """`build_stl_net` at half the width, for mean-field models, whose gradients take many draws."""
    return build_stl_net(width=16)


def _build_stages(*stages: list[int]) -> list[nn.Module]:
    """For each stage, convolutions of these widths and then a pooling; flattened at the end."""
    layers: list[nn.Module] = []
    inputs = 3
    for widths in stages:
        for width in widths:
            layers += [_build_conv(inputs, width), nn.BatchNorm2d(width), nn.ReLU()]
            inputs = width
        layers.insert(-2, nn.MaxPool2d(2))  # Early, which makes the next two layers cheaper.
    return [*layers, nn.Flatten()]


class CifarResNet(nn.Module):
    """The CIFAR-10 ResNet of He et al. (2016), with zero-padding shortcuts.

    Attribute names are those of the public checkpoints.
    """

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _build_conv(3, 16), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                _Block(inputs, width), *(_Block(width, width) for _ in range(depth // 6 - 1))
            )
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.bn1(self.conv1(images)).relu_()
        return self.linear(self.layer3(self.layer2(self.layer1(features))).mean((2, 3)))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = (
            _build_conv(inputs, outputs, outputs // inputs),
            nn.BatchNorm2d(outputs),
        )
        self.conv2, self.bn2 = _build_conv(outputs, outputs), nn.BatchNorm2d(outputs)
        self.padding = (outputs - inputs) // 2

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        if self.padding:
            features = F.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return residual.add_(features).relu_()


def _build_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
