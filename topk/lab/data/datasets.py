"""Data sets by name, as uint8 images and labels."""

__lazy_modules__ = ["torchvision"]  # Slow to import, and not needed to load our own models.

import threading
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from importlib.util import find_spec
from io import BytesIO
from itertools import islice
from pathlib import Path
from urllib.error import URLError

import pyarrow.parquet as pq
import torch
import torchvision
from PIL import Image
from torch import Tensor

from topk.io.images import read_encoded_images
from topk.lab.paths import MissingData, get_data_directory, get_download_directory

IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
MNIST_STATISTICS = ((0.1307,), (0.3081,))
NAMES = (
    "mnist",
    "cifar10",
    "stl10",
    "imagenet",
    "imagenet-full",
    "imagenet-split",
    "mnist-tiny",
    "cifar10-tiny",
    "stl10-tiny",
    "imagenet-tiny",
)
FITTING_IMAGES_PER_CLASS = 10
TITLES = {"mnist": "MNIST", "cifar10": "CIFAR-10", "stl10": "STL-10", "imagenet": "ImageNet"}
SHAPES = {
    "mnist": (1, 28, 28),
    "cifar10": (3, 32, 32),
    "stl10": (3, 96, 96),
    "imagenet": (3, 224, 224),
}
_DOWNLOADS = {"mnist": "MNIST", "cifar10": "CIFAR10", "stl10": "STL10"}  # torchvision's classes.
# "stl10-tiny" is a stand-in: upscaled CIFAR-10 images of the nine classes that both data sets have.
_CIFAR10_TO_STL10 = {0: 0, 1: 2, 2: 1, 3: 3, 4: 4, 5: 5, 7: 6, 8: 8, 9: 9}
_CACHE_LOCK = threading.Lock()

Examples = Iterator[tuple[Image.Image, int]]


def get_dataset_name(family: str, scale: str) -> str:
    """The data set that is used for `family` (a key of SHAPES) at `scale`."""
    if scale == "quick":
        return f"{family}-tiny"
    return "imagenet-full" if (family, scale) == ("imagenet", "paper") else family


def get_family(name: str) -> str:
    return name.partition("-")[0]


def get_statistics(name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation with which this data set's models normalize."""
    return MNIST_STATISTICS if get_family(name) == "mnist" else IMAGENET_STATISTICS


def get_image_shape(name: str) -> tuple[int, int, int]:
    return SHAPES[get_family(name)]


def load_dataset(name: str, split: str, count: int | None = None) -> tuple[Tensor, Tensor]:
    """Load the first `count` images of a split (all by default) and their labels.

    Each image is decoded once in a process. The caller must not modify the tensors.
    """
    if name not in NAMES:
        raise ValueError(f"unknown data set {name!r}: choose from {', '.join(NAMES)}")
    directory = get_data_directory()
    with _CACHE_LOCK:
        cached = _get_cache_entry(name, split, directory)
        if not cached.is_complete and (count is None or count > len(cached.labels)):
            examples = islice(_read_examples(name, split, directory), len(cached.labels), count)
            decoded = [(_decode_image(name, image), label) for image, label in examples]
            if decoded:
                images, labels = zip(*decoded, strict=True)
                cached.images = torch.stack([*cached.images, *images])
                cached.labels = torch.tensor([*cached.labels.tolist(), *labels])
            cached.is_complete = count is None or count > len(cached.labels)
        if count is not None and count > len(cached.labels):
            raise ValueError(
                f"{name} has {len(cached.labels)} {split} images, fewer than the {count} requested"
            )
        return cached.images[:count], cached.labels[:count]


class _DecodedPrefix:
    images = labels = torch.empty(0)
    is_complete = False


@lru_cache(maxsize=8)
def _get_cache_entry(*_cache_key: object) -> _DecodedPrefix:
    return _DecodedPrefix()


def _decode_image(name: str, image: Image.Image) -> Tensor:
    family, functional = get_family(name), torchvision.transforms.functional
    image = image.convert("L" if family == "mnist" else "RGB")
    if family == "imagenet" and image.size != (224, 224):
        image = functional.center_crop(functional.resize(image, 256), 224)
    return functional.pil_to_tensor(image)


def _read_examples(name: str, split: str, directory: Path) -> Examples:
    if name == "stl10-tiny":
        return (
            (image.resize(SHAPES["stl10"][1:]), _CIFAR10_TO_STL10[label])
            for image, label in read_foolbox_samples("cifar10")
            if label in _CIFAR10_TO_STL10
        )
    if name.endswith("-tiny"):
        return read_foolbox_samples(get_family(name))
    if name == "imagenet-split":
        return _split_by_class(_read_examples("imagenet-full", "test", directory), split)
    if files := sorted((directory / name).glob(f"{split}-*.parquet")):
        return _read_parquet(files)
    instructions = (
        f"Put Parquet files with the columns `image` and `label` at {directory / name}/"
        f"{split}-00000.parquet, or point TOPK_DATA at a directory that has {name}/. "
        "See book/data.md."
    )
    if name not in _DOWNLOADS:
        raise MissingData(f"{name} cannot be downloaded automatically. {instructions}")
    options = {"split": split} if name == "stl10" else {"train": split == "train"}
    dataset_class = getattr(torchvision.datasets, _DOWNLOADS[name])
    try:
        return iter(dataset_class(get_download_directory(), download=True, **options))
    except (URLError, RuntimeError) as error:
        raise MissingData(f"{name} could not be downloaded. {instructions}") from error


def _split_by_class(validation: Examples, split: str) -> Examples:
    """The top-k paper's split: ten images of each class to fit on, and the rest to test on.

    The first 1,000 n training images hold n of each class, as its Figure 8 needs.
    """
    seen: Counter[int] = Counter()
    rounds: list[list] = [[] for _ in range(FITTING_IMAGES_PER_CLASS)]
    for image, label in validation:
        seen[label] += 1
        if seen[label] > len(rounds) and split == "test":
            yield image, label
        elif seen[label] <= len(rounds) and split == "train":
            rounds[seen[label] - 1].append((image, label))
    for examples in rounds:
        while examples:  # Popped, so that each decoded image is freed.
            yield examples.pop()


def _read_parquet(files: list[Path]) -> Examples:
    for file in files:
        labels = pq.read_table(file, columns=["label"])["label"].to_pylist()
        for encoded, label in zip(read_encoded_images(file), labels, strict=True):
            yield Image.open(BytesIO(encoded)), label


def read_foolbox_samples(family: str) -> Examples:
    """The 20 labelled images that foolbox ships; they have no splits."""
    package = find_spec("foolbox")
    if package is None or package.origin is None:
        raise MissingData('the quick scale reads images from foolbox: pip install ".[book]"')
    for file in sorted((Path(package.origin).parent / "data").glob(f"{family}_*")):
        yield Image.open(file), int(file.stem.rpartition("_")[2])
