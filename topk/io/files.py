"""File utilities: atomic writes, locks, checksums and CSV tables."""

import csv
import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a hidden path that is renamed to `path` if the block succeeds.

    It lies in `temporary_directory`, by default beside `path`.
    """
    partial = (temporary_directory or path.parent) / f"{_get_prefix(path)}{uuid4().hex}.partial"
    try:
        for directory in partial.parent, path.parent:
            directory.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error


def discard_partials(path: Path) -> None:
    """Delete the temporary files that a killed writer of `path` left beside it."""
    for partial in path.parent.glob(f"{_get_prefix(path)}*.partial"):
        partial.unlink(missing_ok=True)


def _get_prefix(path: Path) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-"


@contextmanager
def lock_output(output: Path, lock_path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, or raise a ValueError that says `output` is in use.

    The operating system releases the lock of a killed process. On exit the lock file is deleted,
    and so are the directories that were created for it if they are empty.
    """
    created = [directory for directory in lock_path.parents if not directory.exists()]
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_path, blocking=False))
        except Timeout:
            raise ValueError(
                f"{output} is in use by another running command: wait, or choose another --out"
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()
                for directory in created:
                    directory.rmdir()


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def escape_formula(cell: str, prefix: str) -> str:
    """Return `cell`, after `prefix` if a spreadsheet would evaluate it as a formula."""
    return prefix + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_csv(
    path: Path,
    rows: Iterable[Mapping[str, object]],
    columns: Sequence[str],
    temporary_directory: Path | None = None,
) -> None:
    """Write the `columns` of `rows` atomically. Text stays text in a spreadsheet."""
    with (
        write_atomically(path, temporary_directory) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        prefixes = ["./" if name in ("file", "model") else "'" for name in columns]
        writer = csv.writer(file)
        writer.writerow(columns)
        for row in rows:
            writer.writerow(
                escape_formula(cell, prefix) if isinstance(cell, str) else cell
                for cell, prefix in zip(map(row.get, columns), prefixes, strict=True)
            )
