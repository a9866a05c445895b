"""Finding images in files, directories and Parquet tables, and reading them as tensors."""

import hashlib
import math
import os
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageOps
from torch import Tensor

from topk.io.decoding import FORMATS, decode_image
from topk.io.journal import JOURNAL_DIRECTORY

Prepare = Callable[[Image.Image], Image.Image]

SAMPLES = Path(__file__).parents[1] / "samples"
# Pillow cannot decode HEIC or JPEG XL, but such a file must be reported, not skipped silently.
EXTENSIONS = {".heic", ".heif", ".jxl"} | {
    extension for extension, name in Image.registered_extensions().items() if name in FORMATS
}
MAX_PIXELS = 2048 * 2048
OUTPUT_NAMES = ("clean", "adversarial", "summary.png", "results.csv")  # Of `attack` and `apply`.


class UnreadableImageError(ValueError):
    """One image cannot be used. The message names the cause."""


@dataclass(frozen=True)
class ImageSource:
    """One encoded image: a file, or a row of a Parquet table."""

    index: int  # In the whole input.
    name: str
    stem: str  # For its output files; unique in the input.
    content: Path | bytes

    def read(self, prepare: Prepare, max_pixels: int = MAX_PIXELS) -> Tensor:
        """Return the decoded image after `prepare`, as a C x H x W uint8 tensor."""
        try:
            image = prepare(decode_image(self.content))
        except Image.UnidentifiedImageError as error:
            raise UnreadableImageError(f"not a readable image ({', '.join(FORMATS)})") from error
        except MemoryError as error:
            raise UnreadableImageError("too large for the free memory") from error
        except Exception as error:  # Pillow's decoders raise many types on a damaged file.
            raise UnreadableImageError(str(error)) from error
        if not isinstance(image, Image.Image):
            raise ValueError(
                f"prepare returned {type(image).__name__}: it must return a PIL image, and leave "
                "ToTensor and Normalize to the model"
            )
        if image.width * image.height > max_pixels:
            raise UnreadableImageError(
                f"{image.width} x {image.height} is over the limit of {max_pixels:,} pixels for "
                "an attack: resize it to the model's input size"
            )
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


class ImageSources:
    """The images at `paths`. Directories are searched recursively, and sorted by name.

    Attributes:
        files: Each image or Parquet file, with the entry of `paths` that it was found under.
    """

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.files: dict[Path, Path] = {}
        roots = list(paths)
        if not roots or "" in roots:
            raise ValueError("no images were given: the list of paths, or a path in it, is empty")
        for root in map(Path, roots):
            if not root.exists():
                raise ValueError(f"{root} does not exist")
            for file in _find_image_files(root) if root.is_dir() else [root]:
                self.files.setdefault(file, root)
        self._count = sum(map(count_images, self.files))
        if not self._count:
            raise ValueError(
                f"no images found in {', '.join(map(str, roots))} (name a Parquet file itself, "
                "and the clean/ or adversarial/ directory of an earlier output)"
            )

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[ImageSource]:
        stem_counts: Counter[str] = Counter()
        for index, (name, stem, content) in enumerate(self._iterate_contents()):
            yield ImageSource(index, name, _make_unique(stem, stem_counts), content)

    @property
    def digest(self) -> str:
        """A hash of the file names and the number of images."""
        names = b"\0".join(map(os.fsencode, self.files))
        return f"{len(self)} {hashlib.sha256(names).hexdigest()}"

    def group_files(self) -> Iterator[tuple[Path, list[Path]]]:
        """Yield each entry of `paths` with the files that were found under it, in input order."""
        return ((root, list(files)) for root, files in groupby(self.files, self.files.__getitem__))

    def _iterate_contents(self) -> Iterator[tuple[str, str, Path | bytes]]:
        for file in self.files:
            if is_parquet(file):
                for row, encoded in enumerate(read_encoded_images(file)):
                    yield f"{file}#{row}", f"{file.stem}-{row:05}", encoded
            else:
                yield file.name if file.parent == SAMPLES else str(file), file.stem, file


def _make_unique(stem: str, stem_counts: Counter[str]) -> str:
    """Return a stem that is new even on a file system that ignores case and Unicode form."""

    def get_key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    name = stem = stem.encode(errors="replace")[:200].decode(errors="ignore")
    while stem_counts[get_key(name)]:
        stem_counts[get_key(stem)] += 1
        name = f"{stem}-{stem_counts[get_key(stem)]}"
    stem_counts[get_key(name)] = 1
    return name


def _find_image_files(root: Path) -> list[Path]:
    """Follow symbolic links, and visit each directory once: by its real path if there is one.

    A broken link or an unreadable directory is returned, so that reading it reports the cause.
    """
    files, pending, visited = [], deque([root]), set()
    while pending:
        directory = pending.popleft()
        if (real_path := directory.resolve()) in visited:
            continue
        visited.add(real_path)
        try:
            children = sorted(directory.iterdir())
        except PermissionError:
            files.append(directory)
            continue
        for path in children:
            if path.name.startswith(".") or _is_earlier_output(path):
                continue
            if path.is_dir():
                (pending.append if path.is_symlink() else pending.appendleft)(path)
            elif path.suffix.lower() in EXTENSIONS or not path.exists():
                files.append(path)
    return sorted(files)


def _is_earlier_output(path: Path) -> bool:
    if path.name not in OUTPUT_NAMES:
        return False
    if (table := path.with_name("results.csv")).is_file():
        with table.open("rb") as file:
            return bool(re.search(rb"file\W+clean\W+adversarial", file.readline(100)))
    return path.with_name(JOURNAL_DIRECTORY).is_dir()


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def count_images(file: Path) -> int:
    return _open_parquet(file).metadata.num_rows if is_parquet(file) else 1


def read_encoded_images(file: Path) -> Iterator[bytes]:
    """Yield the `image` column of a Parquet file: bytes, or Hugging Face's struct with `bytes`."""
    try:
        for batch in _open_parquet(file).iter_batches(8, columns=["image"], use_threads=False):
            for cell in batch["image"].to_pylist():
                encoded = cell.get("bytes") if isinstance(cell, dict) else cell
                yield encoded if isinstance(encoded, bytes) else b""
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file} is damaged: {error}") from error


def _open_parquet(file: Path) -> pq.ParquetFile:
    try:
        # Without `buffer_size`, a whole row group would be held in memory.
        table = pq.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file} is not a readable Parquet file: {error}") from error
    if "image" not in table.schema_arrow.names:
        raise ValueError(
            f"{file} has no `image` column, only {', '.join(table.schema_arrow.names)}"
        )
    return table


def keep_image(image: Image.Image) -> Image.Image:
    """The identity `prepare` function."""
    return image


def override_prepare(prepare: Prepare, size: int | None = None, grey: bool = False) -> Prepare:
    """Replace `prepare` by a resize and crop to `size` x `size`, and convert to `grey`, if set."""
    if (size or 0) ** 2 > MAX_PIXELS:
        raise ValueError(f"--size {size} is over the limit of {math.isqrt(MAX_PIXELS)}")

    def prepare_image(image: Image.Image) -> Image.Image:
        image = ImageOps.fit(image, (size, size)) if size else prepare(image)
        return image.convert("L") if grey else image

    return prepare_image


def load_photos(*paths: str | Path | Iterable[str | Path], prepare: Prepare) -> Tensor:
    """Read images into one batch.

    Args:
        *paths: Image files, directories or Parquet files, or lists of them. With no argument,
            the three bundled photos. An empty list is an error.
        prepare: The model's resize and crop, such as `load_model(name).prepare`.

    Returns:
        An N x C x H x W uint8 tensor.
    """
    groups = ([p] if isinstance(p, str | os.PathLike) else p for p in paths or [SAMPLES])
    images = []
    for source in ImageSources(path for group in groups for path in group):
        try:
            images.append(source.read(prepare))
        except UnreadableImageError as error:
            raise UnreadableImageError(f"{source.name}: {error}") from error
    if len({image.shape for image in images}) > 1:
        raise ValueError("the images differ in size after `prepare`: make it resize and crop them")
    return torch.stack(images)
