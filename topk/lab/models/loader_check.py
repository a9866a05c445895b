"""Running the loaders of third-party checkpoints, which the quick scale does not download."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torchvision

from topk.lab.models import perceptual, zoo
from topk.lab.models.architectures import CifarResNet


def check_loaders() -> None:
    """Load lpips's heads, and random weights in each checkpoint's layout and pre-1.6 format."""
    perceptual.build_lpips("alex", download_trunk=False)
    layouts = [
        (CifarResNet(20), "state_dict", "module.", lambda path: zoo.read_cifar_resnet(path, 20)),
        (torchvision.models.resnet18(), "model", "module.model.", zoo.read_robust_resnet18),
    ]
    with TemporaryDirectory() as directory:
        path = Path(directory) / "checkpoint.pt"
        for network, entry, prefix, read_model in layouts:
            checkpoint = {entry: network.state_dict(prefix=prefix), "epoch": 1}
            torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
            loaded = read_model(path).get_submodule("network")
            torch.testing.assert_close(loaded.state_dict(), network.state_dict())
