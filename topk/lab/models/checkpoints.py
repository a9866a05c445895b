"""Reading third-party PyTorch checkpoints without executing code from them."""

import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

_ALLOWED_GLOBALS = {
    ("collections", "OrderedDict"),
    ("torch", "FloatStorage"),
    ("torch", "LongStorage"),
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")
        return super().find_class(module, name)


_RESTRICTED_PICKLE = SimpleNamespace(
    __name__="restricted_pickle",
    Unpickler=_TensorUnpickler,
    load=lambda file, **options: _TensorUnpickler(file, **options).load(),
)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint that holds only tensors and built-in values onto the CPU.

    `weights_only=True` rejects the format from before PyTorch 1.6, which is not a ZIP archive.
    That format goes through an unpickler that resolves only `_ALLOWED_GLOBALS`.
    """
    with path.open("rb") as file:
        is_zip_archive = file.read(2) == b"PK"  # The test that torch.load applies.
    try:
        if is_zip_archive:
            return torch.load(path, map_location="cpu", weights_only=True)
        return torch.load(
            path, map_location="cpu", pickle_module=_RESTRICTED_PICKLE, weights_only=False
        )
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is not a checkpoint of plain tensors: {error}") from error
