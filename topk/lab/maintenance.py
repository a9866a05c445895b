"""Maintaining results/: re-keying files after a parameter is added, and deleting unused ones."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

import nbformat

from topk.lab import store
from topk.lab.experiments.config import ExperimentConfig
from topk.lab.paths import MissingData


def migrate_results(directory: Path) -> list[Path]:
    """Re-key each current file that lacks a parameter, with that parameter's default.

    This is correct if the default preserves the earlier behaviour; otherwise raise the revision.
    Returns the new paths.
    """
    migrated = []
    for path in list_results(directory):
        stored, frame = store.read(path)
        current = resolve_config(stored)
        if current is None or current.key == stored.key:
            continue
        suffix = path.name.removeprefix(Path(stored.key).name)  # The device and the extension.
        target = directory / f"{current.key}{suffix}"
        if not target.exists():
            store.write(target, current, frame)
            path.unlink()
            migrated.append(target)
    return migrated


def resolve_config(stored: ExperimentConfig) -> ExperimentConfig | None:
    """Add today's defaults to `stored`. None if its weights, revisions or parameters are stale."""
    parameters = dict(stored.parameters)
    for name, value in stored.parameters.items():
        if isinstance(value, ExperimentConfig):
            parameters[name] = resolve_config(value)
            if parameters[name] is None:
                return None
    try:
        current = dataclasses.replace(stored, parameters=parameters).replace()
    except (ValueError, MissingData):
        return None
    is_current = (current.weights, current.revisions) == (stored.weights, stored.revisions)
    return current if is_current else None


def list_results(directory: Path) -> list[Path]:
    return sorted(p for p in directory.rglob("*.parquet") if p.parent.name != "checkpoints")


def hash_code_cells(notebook: Any) -> str:
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()[:16]


def find_unused_results(notebooks: list[Path], directory: Path) -> list[Path]:
    """The results in `directory` whose keys are in no notebook's metadata.

    Raises ValueError unless each notebook's record is from its present code and is all stored.
    """
    used_keys: set[str] = set()
    keys = {path: _get_key(path, directory) for path in list_results(directory)}
    for path in notebooks:
        notebook = nbformat.read(path, 4)
        record = notebook.metadata.get("topk", {})
        advice = f"run `python -m topk.lab run {path.stem} --scale book` on committed code"
        if record.get("scale") != "book" or record.get("code") != hash_code_cells(notebook):
            raise ValueError(f"{path.name} has no current record of its results: {advice}")
        if missing := sorted(set(record["results"]) - set(keys.values())):
            raise ValueError(f"{path.name} uses {missing[0]}, which is not stored: {advice}")
        used_keys.update(record["results"])
    return [path for path, key in keys.items() if key not in used_keys]


def prune_results(notebooks: list[Path], directory: Path) -> tuple[list[Path], list[Path]]:
    """Delete the unused results that git can restore. Returns the deleted and the kept ones."""
    unused = find_unused_results(notebooks, directory)
    committed, modified = (
        set(store.run_git("-C", str(directory), *command.split()).split("\0"))
        for command in ("ls-tree -rz --name-only HEAD", "diff -z --name-only --relative HEAD")
    )
    restorable = {directory / name for name in committed - modified}
    deleted = [path for path in unused if path in restorable]
    for path in deleted:
        path.unlink()
    return deleted, [path for path in unused if path not in restorable]


def _get_key(path: Path, directory: Path) -> str:
    return re.sub(r"(-(cpu|cuda)_\w+)?\.parquet$", "", path.relative_to(directory).as_posix())
