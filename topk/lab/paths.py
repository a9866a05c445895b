"""Where the lab reads and writes."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SCALES = ("quick", "book", "paper")


class MissingData(FileNotFoundError):
    """A data set or checkpoint is absent; the message says what to put where."""


def check_scale(scale: str) -> None:
    if scale not in SCALES:
        raise ValueError(f"scale must be one of {', '.join(SCALES)}, not {scale!r}")


def get_download_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "topk"


def get_data_directory() -> Path:
    """`TOPK_DATA`; a relative path counts from the repository's root, wherever a notebook runs."""
    return ROOT / Path(os.environ.get("TOPK_DATA") or get_download_directory()).expanduser()


def get_build_directory(scale: str) -> Path:
    return ROOT / "build" / scale


def get_results_directory(scale: str, tracked: bool = True) -> Path:
    """Only the book scale with its default parameters uses the results in the repository."""
    is_tracked = tracked and scale == "book"
    return (ROOT if is_tracked else get_build_directory(scale)) / "results"
