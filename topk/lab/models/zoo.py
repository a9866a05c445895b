"""The book's models by name. Each takes images in [0, 1]."""

__lazy_modules__ = ["torchvision"]  # Slow to import, and needed for one model only.

import hashlib
import threading
from functools import lru_cache
from pathlib import Path
from urllib.error import URLError

import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from topk.core.adapter import Model
from topk.io import models
from topk.io.files import compute_sha256
from topk.lab.data.datasets import IMAGENET_STATISTICS
from topk.lab.models.architectures import CifarResNet
from topk.lab.models.checkpoints import read_checkpoint
from topk.lab.models.recipes import RECIPES, get_weights_path
from topk.lab.paths import MissingData, get_data_directory, get_download_directory

_IDELBAYEV = "akamaster/pytorch_resnet_cifar10/d5489e8995e81e91ce6b1d69dcc98ad579b0b153"
_LAIDLAW = "cassidylaidlaw/ReColorAdv/c030c009fcf2842d9951ced1296b0d6578cee151"
# name: depth, GitHub repository and commit, file name, SHA-256
CHECKPOINTS = {
    "resnet20": (
        20,
        _IDELBAYEV,
        "resnet20-12fca82f.th",
        "12fca82f0bebc4135bf1f32f6e3710e61d5108578464b84fd6d7f5c1b04036c8",
    ),
    "resnet32": (
        32,
        _LAIDLAW,
        "normal.resnet32.pt",
        "d509ac1820d7f25398913559d7e81a13229b1e7adc5648e3bfa5e22dc137f850",
    ),
    "resnet32-stadv": (
        32,
        _LAIDLAW,
        "stadv.resnet32.pt",
        "7c1470cced359b490de209e86e3fac63c525185fbdd58afaf03c5e5d069f1ec1",
    ),
    "resnet32-delta": (
        32,
        _LAIDLAW,
        "delta.resnet32.pt",
        "ab473e82c38e813de88209ddc6ecf392fc488ebaf68b07589b6e04a97157c9a6",
    ),
}
# `hash_weights` of the book's timm models: a cache key needs no download, and loading verifies it.
PINNED_DIGESTS = {
    "resnet18.tv_in1k": "50f6666975862db4",
    "vgg16.tv_in1k": "6e3141a67e740262",
    "mobilenetv2_100.ra_in1k": "bf40e55f314280ec",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": "eb300310c28ba7d4",
}
TITLES = {
    "lenet": "LeNet",
    "resnet20": "ResNet-20",
    "resnet32": "ResNet-32",
    "resnet32-delta": "robust ResNet-32",
    "resnet18.tv_in1k": "ResNet-18",
    "vgg16.tv_in1k": "VGG-16",
    "mobilenetv2_100.ra_in1k": "MobileNetV2",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": "ViT-Tiny",
}
# The quick scale downloads no CIFAR-10 checkpoint: these models of weights/ replace them.
QUICK_STAND_INS = {
    "resnet20": "convnet",
    "resnet32": "convnet",
    "resnet32-delta": "convnet-linf-4",
    "resnet32-stadv": "convnet-l2-0.5",
}


def get_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_model_name(name: str, scale: str) -> str:
    """The model that is used for `name` at `scale`."""
    return QUICK_STAND_INS.get(name, name) if scale == "quick" else name


def get_weights_digest(name: str) -> str:
    """The digest of a model's weights, equal on every device. The book's models are not loaded."""
    if name in RECIPES:
        path = _get_trained_weights_path(name)
        return _hash_file(path, path.stat().st_mtime_ns)
    if name in CHECKPOINTS:
        return CHECKPOINTS[name][-1][:16]
    return PINNED_DIGESTS.get(name) or hash_weights(load_model(name), _read_source(name))


def hash_weights(model: Model, source: bytes = b"") -> str:
    """Hash `source` and the tensors of `model.state_dict()`."""
    digest = hashlib.sha256(source)
    for tensor in model.state_dict().values() if isinstance(model, nn.Module) else ():
        if isinstance(tensor, Tensor):
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def load_model(name: str) -> Model:
    """Load a model of weights/, a CIFAR-10 ResNet, `madry:FILE`, a timm name or `file.py:function`.

    Each thread has its own cached instance, which the caller must not modify.
    """
    if ".py:" in name:  # Not cached: the function may read weights that have changed.
        return _build_model(name)
    digest = get_weights_digest(name) if name in RECIPES else ""
    return _load_cached_model(name, digest, get_data_directory(), threading.get_ident())


@lru_cache(maxsize=16)
def _load_cached_model(name: str, *_cache_key: object) -> Model:
    with torch.random.fork_rng(devices=()):  # A cache miss must not change the caller's RNG.
        return _build_model(name)


def _build_model(name: str) -> Model:
    if name in RECIPES:
        model: Model = RECIPES[name].build_model()
        model.load_state_dict(load_file(_get_trained_weights_path(name)))  # type: ignore[attr-defined]
    elif name in CHECKPOINTS:
        depth, *location = CHECKPOINTS[name]
        model = read_cifar_resnet(_fetch_cifar_checkpoint(*location), depth)
    elif name.startswith("madry:"):
        model = read_robust_resnet18(_fetch_robust_checkpoint(name.removeprefix("madry:")))
    else:
        model = models.load_model(name).model
    if name in PINNED_DIGESTS and (digest := hash_weights(model)) != PINNED_DIGESTS[name]:
        raise ValueError(
            f"the weights of {name} have the digest {digest}, but the stored results are from "
            f"{PINNED_DIGESTS[name]}: update zoo.PINNED_DIGESTS to compute new ones"
        )
    if isinstance(model, nn.Module):
        model.eval().requires_grad_(False).to(get_device())
    return model


def _read_source(name: str) -> bytes:
    return Path(name.rpartition(":")[0]).read_bytes() if ".py:" in name else b""


def _get_trained_weights_path(name: str) -> Path:
    if not get_weights_path(name).exists():
        raise MissingData(f"{name} has no weights: run python -m topk.lab.training {name}")
    return get_weights_path(name)


@lru_cache
def _hash_file(path: Path, _modification_time: int) -> str:
    return compute_sha256(path)[:16]


def _fetch_cifar_checkpoint(source: str, file_name: str, sha256: str) -> Path:
    path = local_path = get_data_directory() / "weights" / file_name
    if not local_path.exists():
        url = f"https://raw.githubusercontent.com/{source}/pretrained_models/{file_name}"
        path = get_download_directory() / "weights" / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if not path.exists():
                torch.hub.download_url_to_file(url, str(path), sha256)
        except URLError as error:
            raise MissingData(f"Download {url} and put it at {local_path}.") from error
        except RuntimeError as error:
            raise ValueError(f"the download of {url} is corrupt: try again") from error
    if compute_sha256(path) != sha256:
        raise ValueError(f"{path} is corrupt (wrong SHA-256): delete it and download it again")
    return path


def read_cifar_resnet(path: Path, depth: int) -> nn.Module:
    state = read_checkpoint(path)
    network = CifarResNet(depth)
    network.load_state_dict(
        _select_prefixed("module.", state["state_dict"]) if "state_dict" in state else state
    )
    return models.Normalized(network, *IMAGENET_STATISTICS)


def _fetch_robust_checkpoint(file_name: str) -> Path:
    path = get_data_directory() / "weights" / file_name
    if not path.exists():
        repository = "madrylab/robust-imagenet-models"
        try:
            path = Path(hf_hub_download(repository, file_name))
        except OSError as error:
            raise MissingData(
                f"Download {file_name} from {repository} and put it at {path}."
            ) from error
    models.check_download(path)
    return path


def read_robust_resnet18(path: Path) -> nn.Module:
    """Read an adversarially trained ResNet-18 of Salman et al. (2020)."""
    network = torchvision.models.resnet18()
    network.load_state_dict(_select_prefixed("module.model.", read_checkpoint(path)["model"]))
    return models.Normalized(network, *IMAGENET_STATISTICS)


def _select_prefixed(prefix: str, state: dict) -> dict:
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }
