"""The checkpoint of a universal fit, and the checks that it belongs to the call that resumes it."""

import time
from collections import deque
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from topk.attacks.universal.stream import ImageStream
from topk.core.fingerprint import match_fingerprints
from topk.io import container
from topk.io.files import discard_partials

SAVE_INTERVAL_SECONDS = 20.0


class Checkpoint:
    """Stores a dataclass of tensors and JSON values. Its field names are part of the file format.

    Args:
        path: The file.
        settings: The arguments that decide the result, as strings.
        fingerprints: Named logits that identify the model.
        stream: The training images.
        is_writer: False in every process of a distributed fit but one.
    """

    def __init__(
        self,
        path: Path,
        settings: dict[str, str],
        fingerprints: dict[str, Tensor],
        stream: ImageStream,
        is_writer: bool,
    ) -> None:
        self._path, self._settings, self._fingerprints = path, settings, fingerprints
        self._stream, self._is_writer, self._saved_at = stream, is_writer, time.monotonic()
        if is_writer:
            discard_partials(path)

    def resume(self, initial: Any) -> Any:
        """Return the stored state, or `initial` if there is no file yet."""
        if not self._path.exists():
            self.save(initial)  # An unwritable path should fail before the work starts.
            return initial
        tensors, fields = container.load_tensors(self._path, "checkpoint")
        if mismatches := self._find_mismatches(tensors, fields):
            raise ValueError(
                f"the checkpoint {self._path} is from a fit with another {', '.join(mismatches)}: "
                "repeat that fit to resume it, or delete the file to start again"
            )
        fields |= {name: value.to(initial.perturbation.device) for name, value in tensors.items()}
        return replace(initial, **{name: fields[name] for name in vars(initial) if name in fields})

    def save(self, state: Any, *, if_due: bool = False) -> None:
        is_early = if_due and time.monotonic() - self._saved_at < SAVE_INTERVAL_SECONDS
        if is_early or not self._is_writer:
            return
        tensors = {name: value for name, value in vars(state).items() if isinstance(value, Tensor)}
        fields = {name: value for name, value in vars(state).items() if name not in tensors}
        fields["settings"] = self._settings
        fields["checksum"] = self._stream.checksum_count, self._stream.checksum.hexdigest()
        container.save_tensors(self._path, "checkpoint", tensors | self._fingerprints, fields)
        self._saved_at = time.monotonic()

    def _find_mismatches(self, tensors: dict[str, Tensor], fields: dict[str, Any]) -> list[str]:
        stored = fields["settings"]
        if "checksum" not in fields:  # Up to version 0.3.0, where uap had enough=1.0.
            if (stored["method"], stored.get("enough")) == ("UAP", "1.0"):
                stored["enough"] = self._settings.get("enough")
            fields["checksum"] = None if fields["epoch"] else fields["offset"], None
        if names := [name for name, value in self._settings.items() if stored.get(name) != value]:
            return names
        for name, logits in self._fingerprints.items():
            if not match_fingerprints(tensors.get(name, logits), logits):
                return ["model"]
        # Images that the fit has not read yet cannot have influenced it.
        count, expected = fields["checksum"]
        deque(islice(self._stream.read(0), count), maxlen=0)
        return [] if expected in (None, self._stream.checksum.hexdigest()) else ["set of images"]
