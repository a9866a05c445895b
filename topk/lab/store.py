"""The file format of stored results: one Parquet file for each experiment, with its provenance."""

import json
import platform
import subprocess
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import distributions
from os import PathLike
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from topk.core.batching import is_tuned
from topk.core.precision import has_native_bfloat16
from topk.io.files import write_atomically
from topk.lab.experiments.config import ExperimentConfig
from topk.lab.experiments.format_1 import convert_experiment
from topk.lab.models import zoo
from topk.lab.paths import ROOT

FORMAT = 2
_PACKAGES = ("torch", "torchvision", "timm", "numpy", "pillow", "foolbox", "adv-lib", "lpips")


def read(path: str | PathLike) -> tuple[ExperimentConfig, pd.DataFrame]:
    """Return the experiment and the rows of a file of format 1 or 2."""
    metadata, frame = read_table(Path(path))
    version, text = int(metadata[b"topk.format"]), metadata[b"topk.experiment"]
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}; this topk reads {FORMAT}: upgrade topk")
    return (convert_experiment if version == 1 else ExperimentConfig.from_json)(text), frame


def read_table(path: Path) -> tuple[dict[bytes, bytes], pd.DataFrame]:
    """Return the key-value metadata and the rows of a results file."""
    with path.open("rb") as file:
        try:
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            metadata = {
                name: (parquet.metadata.metadata or {})[name]
                for name in (b"topk.format", b"topk.experiment")
            }
            return metadata, parquet.read(use_threads=False).to_pandas(use_threads=False)
        except (pa.ArrowException, OSError, KeyError) as error:
            raise ValueError(f"{path} is corrupt: delete it to compute it again") from error


def write(path: Path, config: ExperimentConfig, frame: pd.DataFrame) -> None:
    """Replace `path` atomically. Statistics and the Arrow schema would double a small file."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    floats = [name for name in frame if frame[name].dtype == "float32"]
    with (
        write_atomically(path) as partial_path,
        pq.ParquetWriter(
            partial_path,
            table.schema,
            compression="zstd",
            compression_level=9,
            use_byte_stream_split=floats,
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
            store_schema=False,
        ) as writer,
    ):
        writer.write_table(table)
        metadata = {"topk.format": str(FORMAT), "topk.experiment": config.to_json()}
        writer.add_key_value_metadata(metadata)


@cache
def get_provenance() -> dict[str, str]:
    """The device, library versions, commit and date that are stored with each row."""
    versions = {name: d.version for name in _PACKAGES for d in distributions(name=name)}
    return {
        "device": describe_device(zoo.get_device()),
        "versions": json.dumps({"python": platform.python_version(), **versions}),
        "commit": get_commit(),
        "date": datetime.now(UTC).date().isoformat(),
    }


def describe_device(device: torch.device) -> str:
    """Return the name of `device`, with each feature that changes the code path of an attack."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device) + ", tuned" * is_tuned(device)
    name = torch.cpu.get_capabilities()["cpu_name"] + " with bfloat16" * has_native_bfloat16(device)
    return f"{name}, {torch.get_num_threads()} thread(s)"


def get_commit() -> str:
    """The checked-out commit, with "-dirty" if topk/ or weights/ differ from it, or "unknown"."""
    try:
        commit = run_git("rev-parse", "--short", "HEAD").strip()
        return commit + ("-dirty" if run_git("status", "--porcelain", "topk", "weights") else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def is_code_committed() -> bool:
    return not get_provenance()["commit"].endswith(("-dirty", "unknown"))


def add_versions(versions: str, additional: Mapping[str, str]) -> str:
    return json.dumps(json.loads(versions) | dict(additional))


def run_git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
