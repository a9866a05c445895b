"""The image files and journal entries of `topk attack` and `topk apply`."""

import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from io import BytesIO

from PIL import Image
from torch import Tensor

from topk.attacks.universal.stream import hash_image
from topk.core.result import Result
from topk.io.files import write_atomically
from topk.io.images import ImageSource
from topk.io.journal import JOURNAL_DIRECTORY, Entry, Journal
from topk.io.loader import THREAD_COUNT


class OutputWriter:
    """Writes each image's files and then its journal entry, in threads beside the attack.

    Attributes:
        labels: The true label of each input image, or None where the prediction is attacked.
    """

    def __init__(
        self,
        journal: Journal,
        labels: Sequence[int | None],
        keep_failures: bool = False,
        extension: str = ".png",
    ) -> None:
        self.journal, self.directory, self.labels = journal, journal.directory.parent, labels
        self._keep_failures, self._extension = keep_failures, extension
        self._pool = ThreadPoolExecutor(THREAD_COUNT)
        self._pending: list[Future[None]] = []

    def is_finished(self, source: ImageSource, image: Tensor) -> bool:
        """Return whether an earlier run wrote the files for these pixels and this label."""
        entry = self.journal.read_entry(source.index)
        if entry is None or entry.get("digest") != self._compute_digest(source, image):
            return False
        return all((self.directory / entry[name]).is_file() for name in ("clean", "attempt"))

    def add_images(
        self,
        sources: Sequence[ImageSource],
        clean: Tensor,
        perturbed: Tensor | list[bytes],
        entries: Sequence[Entry],
    ) -> None:
        """Start writing a chunk, once the previous one is written. Bytes are whole files."""
        perturbed = perturbed.cpu() if isinstance(perturbed, Tensor) else perturbed
        rows = zip(sources, clean.cpu(), perturbed, entries, strict=True)
        self.flush()
        self._pending = [self._pool.submit(self._write_image, *row) for row in rows]

    def add_error(self, source: ImageSource, reason: str) -> None:
        self._delete_files(source)
        entry = {"file": source.name, "success": False, "status": "error", "error": reason}
        self.journal.write_entry(source.index, entry)

    def flush(self) -> None:
        """Wait for the pending writes, and raise the first of their errors."""
        for future in self._pending:
            future.result()

    def close(self) -> None:
        self._pool.shutdown()

    def _write_image(
        self, source: ImageSource, clean: Tensor, perturbed: Tensor | bytes, entry: Entry
    ) -> None:
        self._delete_files(source)
        is_kept = self._keep_failures or entry["success"]
        # A failed attempt is needed only for summary.png.
        directory = "adversarial" if is_kept else JOURNAL_DIRECTORY
        attempt = f"{directory}/{source.stem}{self._extension}"
        files = {"clean": f"clean/{source.stem}.png", "attempt": attempt}
        for file, image in zip(files.values(), (clean, perturbed), strict=True):
            with write_atomically(self.directory / file, self.journal.directory) as partial:
                partial.write_bytes(image if isinstance(image, bytes) else _encode_png(image))
        files["adversarial"] = files["attempt"] if is_kept else ""
        identity = {"file": source.name, "digest": self._compute_digest(source, clean)}
        self.journal.write_entry(source.index, identity | files | entry)

    def _compute_digest(self, source: ImageSource, image: Tensor) -> str:
        return f"{hash_image(image).hex()} {tuple(image.shape)} {self.labels[source.index]}"

    def _delete_files(self, source: ImageSource) -> None:
        """Delete what an earlier run wrote, before the image changed or the run was killed."""
        for directory, extension in ("clean", ".png"), ("adversarial", self._extension):
            (self.directory / directory / f"{source.stem}{extension}").unlink(missing_ok=True)


def build_entries(result: Result, label_source: str = "predicted") -> list[Entry]:
    """Return the values of results.csv that `result` holds, for each image."""
    columns = {
        "label": result.labels,
        "success": result.success,
        "rank": result.rank,
        "distance": result.distance,
        "top1": result.logits.argmax(1),
        "changed": result.changed,
        "zero_gradient": result.zero_gradient,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    entries = [dict(zip(columns, row, strict=True)) for row in rows]
    for entry in entries:
        failure = "zero_gradient" if entry.pop("zero_gradient") else "failure"
        entry |= {name: float(f"{entry[name]:.6g}") for name in ("distance", "changed")}
        entry |= {"status": "success" if entry["success"] else failure}
        entry |= {"label_source": label_source, "norm": result.norm}
    return entries


def _encode_png(image: Tensor) -> bytes:
    buffer = BytesIO()
    pixels = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    pixels.save(buffer, "png", compress_level=1, compress_type=zlib.Z_RLE)
    return buffer.getvalue()
