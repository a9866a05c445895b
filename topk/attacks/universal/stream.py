"""Training images of a universal fit: read in a seeded order, and labelled by the model."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import batched, islice
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from topk.core.adapter import ModelAdapter
from topk.core.batching import Batcher, get_default_batch_size
from topk.core.distributed import ProcessGroup
from topk.core.geometry import to_unit_range
from topk.core.randomness import fork_seeded_rng
from topk.core.validation import check_clean_logits, check_images, check_seed

Images = Tensor | Dataset | Iterable

MAX_CACHED_LABELS = 2**16  # Bounds the cache when a random transform makes every image new.
READ_BATCH_SIZE = 16  # Images that `read_batches` holds at a time, by default.


def derive_seed(*keys: int) -> int:
    """Return a seed that is independent of that of any other `keys`."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def hash_image(image: Tensor) -> bytes:
    raw = image.cpu().contiguous().view(torch.uint8).numpy()
    return hashlib.sha256(raw.data).digest()[:12]


class Sample(NamedTuple):
    image: Tensor  # C x H x W, in its original dtype and on its original device.
    digest: bytes


class ImageStream:
    """Epochs over a tensor, Dataset or DataLoader. Indexed data is reshuffled for each epoch."""

    def __init__(self, images: Images, seed: int) -> None:
        check_seed(seed)
        is_iterable = isinstance(images, Dataset | Iterable)
        if not is_iterable or isinstance(images, Tensor | np.ndarray | str | PathLike):
            check_images(images)
        if isinstance(images, Iterator) and not isinstance(images, IterableDataset):
            raise ValueError(
                "an iterator can be read only once: pass a tensor, a Dataset or a DataLoader"
            )
        self._images: Any = images
        self._seed = seed
        self.is_tensor = isinstance(images, Tensor)
        self._indexed = hasattr(images, "__getitem__") and not isinstance(images, IterableDataset)
        if self._indexed and not isinstance(images, Sized):
            raise ValueError("a Dataset that is read by index needs __len__")
        source = images.dataset if isinstance(images, DataLoader) else images
        self.size = len(source) if isinstance(source, Sized) else None
        self._shape: torch.Size | None = None
        self._tensor_samples: dict[int, Sample] = {}
        # A running checksum of the images of epoch 0 that have been read so far.
        self.checksum, self.checksum_count = hashlib.sha256(), 0
        self.first = next(self.read(0))

    def read(self, epoch: int, skip: int = 0) -> Iterator[Sample]:
        """Yield the samples of one epoch, after the first `skip`."""
        if self.is_tensor:
            samples: Iterable = map(self._get_tensor_sample, self._shuffle(epoch)[skip:])
        else:
            items = self._read_indexed(epoch, skip) if self._indexed else self._read_iterable(epoch)
            images = (image for item in items for image in self._unpack_item(item))
            remaining = islice(images, 0 if self._indexed else skip, None)
            samples = (Sample(image, hash_image(image)) for image in remaining)
        position = -1
        for position, sample in enumerate(samples, skip):
            if (epoch, position) == (0, self.checksum_count):
                self.checksum.update(sample.digest)
                self.checksum_count += 1
            yield sample
        if position < 0 and not skip:
            raise ValueError("there are no images to fit on")

    def _shuffle(self, epoch: int) -> list[int]:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._images)).tolist()

    def _get_tensor_sample(self, index: int) -> Sample:
        """A tensor has no random transform, so each of its images is hashed only once."""
        if index not in self._tensor_samples:
            image = self._images[index].detach()
            self._tensor_samples[index] = Sample(image, hash_image(image))
        return self._tensor_samples[index]

    def _read_indexed(self, epoch: int, skip: int) -> Iterator[Any]:
        for position, index in enumerate(self._shuffle(epoch)[skip:], skip):
            # Seeds the Dataset's random transforms.
            with fork_seeded_rng(derive_seed(self._seed, epoch, position), torch.device("cpu")):
                item = self._images[index]
            yield item

    def _read_iterable(self, epoch: int) -> Iterator[Any]:
        rng_state = torch.Generator().manual_seed(derive_seed(self._seed, epoch)).get_state()
        items, sentinel = None, object()
        while True:
            with torch.random.fork_rng(devices=[]):  # Seeds a DataLoader's shuffling.
                torch.set_rng_state(rng_state)
                items = iter(self._images) if items is None else items
                item = next(items, sentinel)
                rng_state = torch.get_rng_state()
            if item is sentinel:
                return
            yield item

    def _unpack_item(self, item: Any) -> Tensor:
        batch = item[0] if isinstance(item, tuple | list) else item
        if not isinstance(batch, Tensor):
            raise ValueError(
                f"the data yields {type(batch).__name__}: make it yield image tensors, or tuples "
                "that start with one (for PIL images, add transforms.PILToTensor)"
            )
        if self._indexed and batch.ndim != 3:
            raise ValueError(
                f"a Dataset must yield one C x H x W image at a time, not {tuple(batch.shape)}"
            )
        batch = batch[None] if batch.ndim == 3 else batch
        check_images(batch)
        self._shape = self._shape or batch.shape[1:]
        if batch.shape[1:] != self._shape:
            raise ValueError(
                f"the images differ in shape, {tuple(self._shape)} and {tuple(batch.shape[1:])}: "
                "resize and crop them to the model's input size"
            )
        return batch.detach()


class TrainingData:
    """A stream as float32 batches on the model's device, labelled with the model's top-1 class."""

    def __init__(self, stream: ImageStream, adapter: ModelAdapter, group: ProcessGroup) -> None:
        self.stream, self.adapter, self.process_group = stream, adapter, group
        self.size = stream.size
        self.batcher = Batcher(2 * get_default_batch_size(stream.first.image.shape, adapter.device))
        self._labels: dict[bytes, int] = {}  # By digest, since a DataLoader has no indices.

    def collate(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Return the images and their labels. Cached labels need no host synchronization."""
        images, digests = zip(*samples, strict=True)
        device = self.adapter.device
        is_upload = device.type == "cuda"  # A non-blocking copy to the host would be unsafe.
        batch = to_unit_range(torch.stack(images).to(device, non_blocking=is_upload))
        if all(digest in self._labels for digest in digests):
            cached = torch.tensor([self._labels[digest] for digest in digests])
            return batch, cached.to(device, non_blocking=is_upload)
        logits = self.compute_logits(batch)
        check_clean_logits(logits, 1)
        labels = logits.argmax(1)
        if len(self._labels) < MAX_CACHED_LABELS:
            self._labels.update(zip(digests, labels.tolist(), strict=True))
        return batch, labels

    def prefetch_labels(self, count: int) -> None:
        """Label the first `count` images in large batches, which a GPU runs more efficiently."""
        samples = islice(self.stream.read(0), min(count, MAX_CACHED_LABELS))
        for batch in batched(samples, self.batcher.size // 4 or 1):
            self.collate(batch)

    def read_batches(
        self, epoch: int, skip: int = 0, batch_size: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the images and labels of one epoch, after the first `skip`."""
        batch_size = batch_size or READ_BATCH_SIZE
        overlap = skip % batch_size  # A resumed fit labels the same batches as an unbroken one.
        for samples in batched(self.stream.read(epoch, skip - overlap), batch_size):
            if len(samples) > overlap:
                images, labels = self.collate(samples)
                yield images[overlap:], labels[overlap:]
            overlap = 0

    def compute_logits(self, batch: Tensor) -> Tensor:
        return self.batcher.map(self.adapter.predict, batch)
