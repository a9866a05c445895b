"""The progress of a resumable command: one small file for each image, in a locked directory."""

import gzip
import json
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from topk.core.adapter import Model
from topk.core.distributed import get_process_group
from topk.core.fingerprint import compute_fingerprint, match_fingerprints
from topk.io.files import lock_output, write_atomically

FORMAT_VERSION = 2
JOURNAL_DIRECTORY = ".unfinished"

Entry = dict[str, Any]


class Journal:
    """JSON entries by image index. An entry with the key `error` holds no result.

    `job` names every option that determines an entry. Reading another job's entry is an error.
    """

    def __init__(self, directory: Path, job: Mapping[str, object]) -> None:
        self.directory = directory
        self._job = {name: str(value) for name, value in job.items()}
        self._job["version of topk's journal"] = str(FORMAT_VERSION)

    def write_entry(self, index: int | str, entry: Entry) -> None:
        with write_atomically(self._get_path(index)) as partial:  # gzip adds a checksum.
            partial.write_bytes(gzip.compress(json.dumps([self._job, entry]).encode(), 1))

    def read_entry(self, index: int | str) -> Entry | None:
        path = self._get_path(index)
        try:
            job, entry = json.loads(gzip.decompress(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
            raise ValueError(f"{path} is damaged: delete it to compute it again") from error
        if differing := [name for name in job | self._job if job.get(name) != self._job.get(name)]:
            raise self._build_mismatch_error(", ".join(differing))
        return entry

    def list_indices(self) -> list[int]:
        return sorted(int(path.stem) for path in self.directory.glob("[0-9]*.gz"))

    def read_entries(self) -> Iterator[Entry]:
        """Yield all entries, in the order of their indices."""
        return (entry for index in self.list_indices() if (entry := self.read_entry(index)))

    def record_model(
        self, key: int | str, model: Model, shape: Sequence[int], device: torch.device
    ) -> int:
        """Store the fingerprint of `model` on C x H x W inputs, unless `key` already has one.

        Returns the model's number of classes.
        """
        if not (entry := self.read_entry(name := _get_entry_name("model", key))):
            logits = compute_fingerprint(model, shape, device)
            self.write_entry(name, entry := {"shape": list(shape), "logits": logits.tolist()})
        return len(entry["logits"][0])

    def check_model(self, key: int | str, model: Model, device: torch.device) -> None:
        """Raise a ValueError if `model` computes other logits than the one recorded as `key`."""
        if entry := self.read_entry(_get_entry_name("model", key)):
            logits = compute_fingerprint(model, entry["shape"], device)
            if not match_fingerprints(torch.tensor(entry["logits"]), logits):
                raise self._build_mismatch_error("model (its logits differ)")

    def get_model_shape(self, key: int | str) -> list[int]:
        """Return the input shape with which the model `key` was recorded."""
        return (self.read_entry(_get_entry_name("model", key)) or {})["shape"]

    def check_value(self, name: str, value: object) -> None:
        """Add to the job a JSON `value` that was not known when the journal was opened."""
        entry = self.read_entry(entry_name := _get_entry_name("value", name))
        if entry is None:
            self.write_entry(entry_name, {name: value})
        elif entry != {name: value}:
            raise self._build_mismatch_error(name)

    def _build_mismatch_error(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.directory.parent} holds an unfinished run with another {difference}: repeat "
            "that command to resume it, or choose another --out"
        )

    def _get_path(self, index: int | str) -> Path:
        return self.directory / f"{index}.gz"


def _get_entry_name(kind: str, key: int | str) -> str:
    return f"{kind}-{zlib.crc32(repr(key).encode()):08x}"


@contextmanager
def open_journal(
    output_directory: Path, job: Mapping[str, object], outputs: Sequence[str]
) -> Iterator[Journal]:
    """Lock `output_directory`, and yield the journal of a new or an unfinished run of `job`.

    A directory in use, another job's journal, and any of the files `outputs` from a finished run
    are refused. The journal is deleted when the block ends normally, or fails without a result.
    Under torchrun all processes call this, and the main process must leave the block last.
    """
    group, journal = get_process_group(), Journal(output_directory / JOURNAL_DIRECTORY, job)
    if not group.is_main_process:
        group.barrier()
        yield journal
        return
    if output_directory.exists() and not output_directory.is_dir():
        raise ValueError(f"{output_directory} is a file: --out must be a directory")
    with lock_output(output_directory, output_directory / ".topk.lock"):
        existing = [name for name in outputs if (output_directory / name).exists()]
        if existing and not journal.directory.is_dir():
            raise ValueError(
                f"{output_directory} already holds {', '.join(existing)}: choose another --out, "
                "or move the earlier output away"
            )
        for path in journal.directory.glob("*.gz"):
            journal.read_entry(path.stem)
        group.barrier()
        try:
            yield journal
        except BaseException:
            with suppress(OSError, ValueError):  # The first error is the one to report.
                has_output = any((output_directory / name).exists() for name in outputs)
                is_empty = not has_output and all("error" in e for e in journal.read_entries())
                if is_empty and group.size == 1:
                    shutil.rmtree(journal.directory)
            raise
        if journal.directory.exists():
            shutil.rmtree(journal.directory)
