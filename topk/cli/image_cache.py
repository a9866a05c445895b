"""Prepared images in a temporary file, so that a fit decodes each once and holds none in memory."""

from collections.abc import Sequence
from typing import IO

import torch
from torch import Tensor
from torch.utils.data import Dataset

from topk.attacks.universal.stream import hash_image


class ImageCache:
    """Distinct uint8 images of one shape, by their digests."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}
        self._shape = torch.Size()

    def add_image(self, name: str, image: Tensor) -> bytes:
        """Store `image` unless it is a duplicate, and return its digest."""
        self._shape = self._shape or image.shape
        if image.shape != self._shape:
            raise ValueError(
                f"{name} has size {tuple(image.shape)} and the images before it "
                f"{tuple(self._shape)}, but one perturbation needs one size: give --size"
            )
        digest = hash_image(image)
        if digest not in self._offsets:
            self._offsets[digest] = self._file.seek(0, 2)
            self._file.write(image.numpy().tobytes())
        return digest

    def __getitem__(self, digest: bytes) -> Tensor:
        self._file.seek(self._offsets[digest])
        buffer = bytearray(self._file.read(self._shape.numel()))
        return torch.frombuffer(buffer, dtype=torch.uint8).view(self._shape)


class CachedDataset(Dataset):
    """The images of `cache` that have the given `digests`, in their order."""

    def __init__(self, cache: ImageCache, digests: Sequence[bytes]) -> None:
        self._cache, self._digests = cache, digests

    def __len__(self) -> int:
        return len(self._digests)

    def __getitem__(self, index: int) -> Tensor:
        return self._cache[self._digests[index]]
