"""safetensors files with a kind, a format version and a checksum in their metadata."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from topk.io.files import write_atomically

FORMAT_VERSIONS = {"perturbation": 1, "checkpoint": 1, "mask model": 1}


def save_tensors(
    path: str | PathLike, kind: str, tensors: dict[str, Tensor], fields: dict[str, Any]
) -> None:
    """Write `tensors` and the JSON values `fields` atomically, as a file of `kind`."""
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = {"kind": kind, "format": str(FORMAT_VERSIONS[kind])}
    metadata |= {name: json.dumps(value) for name, value in fields.items()}
    metadata["sha256"] = _compute_digest(tensors, metadata)
    with write_atomically(Path(path)) as partial:
        partial.write_bytes(save(tensors, metadata))


def load_tensors(path: str | PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the fields of a file of `kind`, after verifying its checksum."""
    if not Path(path).is_file():
        raise ValueError(f"the {kind} file {path} does not exist")
    try:
        with safe_open(Path(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != kind:
                raise ValueError(f"{path} is not a topk {kind} file")
            if metadata.get("format") != str(FORMAT_VERSIONS[kind]):
                raise ValueError(
                    f"{path} has format version {metadata.get('format')}, and this topk reads "
                    f"version {FORMAT_VERSIONS[kind]}: upgrade topk"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a topk {kind} file ({error})") from error
    if metadata.pop("sha256", None) != _compute_digest(tensors, metadata):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    del metadata["kind"], metadata["format"]
    return tensors, {name: json.loads(text) for name, text in metadata.items()}


def _compute_digest(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
