"""Loading an experiment's results, and computing those that are missing in resumable chunks."""

import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock
from torch import Tensor

from topk.core.batching import get_chunk_size, get_default_batch_size
from topk.core.distributed import ProcessGroup, get_process_group
from topk.lab import paths, store
from topk.lab.experiments.config import ExperimentConfig, get_kind
from topk.lab.models import zoo

STORED_ONLY_VARIABLE = "TOPK_STORED_ONLY"  # If set, a missing result raises MissingResult.
LONG_VARIABLE = "TOPK_LONG"  # If set, `load_on_gpu` computes untimed experiments on a CPU too.
USAGE_LOG_VARIABLE = "TOPK_USAGE_LOG"  # A file to which the key of each result used is appended.
CHECKSUM_IMAGE_COUNT = 64  # The prefix that identifies the data of a kind that is not per-image.

# True inside a compute function, where the other torchrun processes do not make the same calls.
_is_computing = ContextVar("is_computing", default=False)


class MissingResult(paths.MissingData):
    """A result is not stored, and may not or cannot be computed here."""


def load_results(config: ExperimentConfig, device_type: str | None = None) -> pd.DataFrame:
    """Return the rows of `config`, computing and storing those that are missing."""
    return load_comparison([config], device_type)[0]


def load_comparison(
    configs: Sequence[ExperimentConfig], device_type: str | None = None
) -> list[pd.DataFrame]:
    """Return the rows of each of `configs`. Those of timed experiments come from one device.

    Missing chunks are computed in round-robin order, so that a drift in the machine's speed
    affects all experiments equally. Under torchrun, the processes share each chunk's images.
    `device_type` ("cpu" or "cuda") restricts the device.
    """
    group = ProcessGroup() if _is_computing.get() else get_process_group()
    stored = None
    if group.is_main_process:
        tag = _select_device_tag(configs, device_type)
        stored = [_read_rows(config, tag) for config in configs]
    frames: list[pd.DataFrame] = group.gather(stored)[0]  # type: ignore[assignment]
    while pending := [i for i, config in enumerate(configs) if not _is_complete(config, frames[i])]:
        for index in pending:
            frames[index] = _extend_rows(configs[index], group)
    return [_select_rows(config, frame) for config, frame in zip(configs, frames, strict=True)]


def load_on_gpu(configs: Sequence[ExperimentConfig]) -> list[pd.DataFrame] | None:
    """As `load_comparison`, for experiments whose book scale costs too much on a CPU.

    Without a GPU, the book's default run gets the stored rows, or None if any are missing.
    """
    is_book_run = all(config.scale == "book" and config.tracked for config in configs)
    is_computable = all(get_kind(config.kind).compute or _find_all([config]) for config in configs)
    is_requested = os.environ.get(LONG_VARIABLE) and not any(config.timed for config in configs)
    if is_computable and (zoo.get_device().type == "cuda" or is_requested or not is_book_run):
        return load_comparison(configs)
    return _find_all(configs)


def find_results(config: ExperimentConfig, device_type: str | None = None) -> pd.DataFrame | None:
    """Return the stored rows of `config`, or None if any are missing. Nothing is computed."""
    frames = _find_all([config], device_type)
    return frames[0] if frames else None


def _find_all(
    configs: Sequence[ExperimentConfig], device_type: str | None = None
) -> list[pd.DataFrame] | None:
    with suppress(MissingResult):
        tag = _select_device_tag(configs, device_type)
        frames = [_read_rows(config, tag) for config in configs]
        if all(map(_is_complete, configs, frames)):
            return list(map(_select_rows, configs, frames))
    return None


def import_results(
    config: ExperimentConfig, rows: Any, versions: Mapping[str, str] | None = None
) -> Path:
    """Store `rows` that a script measured on this machine, with the `versions` of outside code."""
    frame = _to_frame(rows).assign(**_compute_checksums(config), **store.get_provenance())
    frame["versions"] = store.add_versions(frame["versions"].iloc[0], versions or {})
    path = _get_paths(config, _get_device_tag())[-1]
    store.write(path, config, frame)
    return path


def compute_rows(config: ExperimentConfig, indices: slice = slice(None)) -> pd.DataFrame:
    """Run the compute function of `config`; a per-image one on the images at `indices`.

    All computation passes through here, and nothing is stored.
    """
    kind, inputs = get_kind(config.kind), []
    assert kind.compute is not None
    if kind.per_image:
        examples = (tensor[indices].to(zoo.get_device()) for tensor in config.load_data())
        inputs = [config.load_model(), *examples]
    token = _is_computing.set(True)
    try:
        frame = _to_frame(kind.compute(config, *inputs, **config.parameters))
    finally:
        _is_computing.reset(token)
    if not len(frame) or (kind.per_image and len(frame) != len(inputs[1])):  # type: ignore[arg-type]
        raise ValueError(f"the compute function of {config.kind} returned {len(frame)} rows")
    return frame


def get_checkpoint_path(config: ExperimentConfig) -> Path:
    """Where a long computation keeps its state until its results are stored."""
    path = _get_paths(config, _get_device_tag())[-1]
    return path.parents[1] / "checkpoints" / f"{path.stem}.safetensors"


def _extend_rows(config: ExperimentConfig, group: ProcessGroup) -> pd.DataFrame:
    """Compute and store the next chunk of `config`, and return all of its rows."""
    kind = get_kind(config.kind)
    if kind.compute is None or os.environ.get(STORED_ONLY_VARIABLE):
        reason = "--stored-only is set" if kind.compute else "a script outside topk measures it"
        raise MissingResult(f"{config.key} is not stored, and {reason}: {config.to_json()}")
    checksums = _compute_checksums(config)
    for dependency in config.dependencies:
        load_results(dependency)
    path = _get_paths(config, _get_device_tag())[-1]
    lock = FileLock(paths.ROOT / "build" / "locks" / f"{path.stem}.lock")
    with lock if group.is_main_process else nullcontext():
        # Another process or thread may have extended the file while this one waited for the lock.
        stored = _read_rows(config, _get_device_tag()) if group.is_main_process else None
        frame: pd.DataFrame = group.gather(stored)[0]  # type: ignore[assignment]
        if _is_complete(config, frame):
            return frame
        rows = None
        if kind.per_image:
            size = min(group.size * _get_chunk_size(config), config.count - len(frame))
            shard = group.get_shard(size, len(frame))
            if shard.stop > shard.start:
                rows = compute_rows(config, shard).assign(image=checksums["image"][shard])
        elif group.is_main_process:
            rows = compute_rows(config).assign(**checksums)
        parts = group.gather(None if rows is None else _add_provenance(rows))
        frame = pd.concat([frame if len(frame) else None, *parts], ignore_index=True)
        if group.is_main_process:
            store.write(path, config, frame)
        group.barrier()
    return frame


def _add_provenance(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the provenance that rows already have, such as a fit's from before it was resumed."""
    provenance = store.get_provenance()
    missing = {name: value for name, value in provenance.items() if name not in rows}
    return rows.assign(**missing).fillna(provenance)


def _get_chunk_size(config: ExperimentConfig) -> int:
    """On a CPU, timed experiments alternate after each batch."""
    shape, device = config.load_data()[0].shape, zoo.get_device()
    if config.timed and device.type == "cpu":
        return get_default_batch_size(shape, device)
    return get_chunk_size(shape, device)


def _is_complete(config: ExperimentConfig, frame: pd.DataFrame) -> bool:
    return len(frame) >= (config.count if get_kind(config.kind).per_image else 1)


def _select_rows(config: ExperimentConfig, frame: pd.DataFrame) -> pd.DataFrame:
    _log_usage(config)
    return frame[: config.count].copy() if get_kind(config.kind).per_image else frame


def _log_usage(config: ExperimentConfig) -> None:
    if log_path := os.environ.get(USAGE_LOG_VARIABLE):
        with open(log_path, "a") as log:
            print(config.key, file=log)
        for dependency in config.dependencies:
            _log_usage(dependency)


def _read_rows(config: ExperimentConfig, device_tag: str) -> pd.DataFrame:
    """Read the stored rows, if any, and verify that they are of the images in TOPK_DATA."""
    frames = {p: store.read(p)[1] for p in _get_paths(config, device_tag) if p.exists()}
    if not frames:
        return pd.DataFrame()
    path, frame = max(frames.items(), key=lambda item: len(item[1]))
    with suppress(paths.MissingData):  # Stored results can be rendered without the data.
        for name, expected in _compute_checksums(config).items():
            if name in frame and (frame[name][: config.count] != _align(expected, frame)).any():
                raise ValueError(
                    f"{path.name} was computed on other {config.data} images than those in "
                    f"TOPK_DATA: delete it from {path.parent} to compute it on these"
                )
    return frame


def _align(checksums: list[int] | int, frame: pd.DataFrame) -> list[int] | int:
    return checksums[: len(frame)] if isinstance(checksums, list) else checksums


def _compute_checksums(config: ExperimentConfig) -> dict[str, Any]:
    """The column that identifies the data: 16 bits for each image, or 32 for the first ones."""
    if not config.data:
        return {}
    if get_kind(config.kind).per_image:
        return {"image": [zlib.crc32(row) & 0xFFFF for row in config.load_data()[0].numpy()]}
    return {"data_checksum": zlib.crc32(config.limit(CHECKSUM_IMAGE_COUNT).load_data()[0].numpy())}


def _get_paths(config: ExperimentConfig, device_tag: str) -> list[Path]:
    """The files that may hold the results. New rows are written to the last one."""
    name = f"{config.key}-{device_tag}.parquet" if config.timed else f"{config.key}.parquet"
    directory = config.directory or paths.get_results_directory(config.scale, config.tracked)
    if directory == paths.get_results_directory("book") and not store.is_code_committed():
        return [directory / name, paths.get_results_directory("book", tracked=False) / name]
    return [directory / name]


def _get_device_tag() -> str:
    name = store.get_provenance()["device"]
    return f"{zoo.get_device().type}_{zlib.crc32(name.encode()):08x}"


def _select_device_tag(configs: Sequence[ExperimentConfig], device_type: str | None) -> str:
    """Select the local GPU, or else a device with every result stored, or else the local CPU."""
    local_tag, timed = _get_device_tag(), [config for config in configs if config.timed]
    if not timed:
        return local_tag
    stored_tags = [_find_device_tags(config) for config in timed]
    can_compute = local_tag.startswith(device_type or "") and all(
        get_kind(config.kind).compute or local_tag in tags
        for config, tags in zip(timed, stored_tags, strict=True)
    )
    common = [tag for tag in set.intersection(*stored_tags) if tag.startswith(device_type or "")]
    if can_compute and (local_tag.startswith("cuda") or not common):
        return local_tag
    if not common:
        keys = ", ".join(config.key for config in timed)
        raise MissingResult(f"no single {device_type or 'known'} device has results for {keys}")
    return min(common, key=lambda tag: (tag.startswith("cpu"), tag != local_tag, tag))


def _find_device_tags(config: ExperimentConfig) -> set[str]:
    """The devices on which all rows of a timed experiment are stored."""
    return {
        path.stem.rpartition("-")[2]
        for pattern in _get_paths(config, "*")
        for path in pattern.parent.glob(pattern.name)
        if _is_complete(config, store.read(path)[1])
    }


def _to_frame(rows: Any) -> pd.DataFrame:
    if isinstance(rows, pd.DataFrame):
        return rows.reset_index(drop=True)
    columns = {
        name: value.detach().cpu().numpy()[()] if isinstance(value, Tensor) else value
        for name, value in rows.items()
    }
    is_one_row = all(pd.api.types.is_scalar(value) for value in columns.values())
    return pd.DataFrame([columns] if is_one_row else columns)
