"""Executing the notebooks at a scale, validating them with nbval, and building the book."""

__lazy_modules__ = ["topk.lab.models.loader_check", "topk.lab.reporting"]  # Slow to import.

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import nbformat
import papermill
import torch
import yaml
from traitlets.config import Config

from topk.core import distributed
from topk.io.files import write_atomically
from topk.lab import store
from topk.lab.experiments.cache import USAGE_LOG_VARIABLE
from topk.lab.maintenance import hash_code_cells
from topk.lab.models.loader_check import check_loaders
from topk.lab.paths import ROOT, get_build_directory, get_results_directory
from topk.lab.reporting import pages

NOTEBOOK_DIRECTORY = ROOT / "notebooks"
DETERMINISTIC_TAG = "deterministic"  # Marks a cell whose printed output nbval compares.
_JOIN_CELL_ID = "join-process-group"


def find_notebooks(names: Sequence[str] = ()) -> list[Path]:
    """The notebooks with these names; by default all of them, in the table of contents' order."""
    contents = map(Path, _list_files(yaml.safe_load((ROOT / "_toc.yml").read_text())))
    listed = [file.stem for file in contents if file.parent.name == NOTEBOOK_DIRECTORY.name]
    present = sorted(path.stem for path in NOTEBOOK_DIRECTORY.glob("*.ipynb"))
    known = {name: NOTEBOOK_DIRECTORY / f"{name}.ipynb" for name in [*listed, *present]}
    for name in names:
        if Path(name).stem not in known:
            raise ValueError(f"no notebook is named {name!r}: choose from {', '.join(known)}")
    return [known[Path(name).stem] for name in names] or list(known.values())


def _list_files(entry: dict[str, Any]) -> Iterator[str]:
    if "file" in entry:
        yield entry["file"]
    for level in "parts", "chapters", "sections":
        for child in entry.get(level, ()):
            yield from _list_files(child)


def get_output_path(notebook: Path, scale: str, parameters: dict[str, Any]) -> Path:
    """Only the book scale with its default parameters replaces a stored notebook."""
    if scale == "book" and not parameters:
        return notebook
    return get_build_directory(scale) / ("custom" if parameters else "notebooks") / notebook.name


def execute_notebook(notebook: Path, output_path: Path, parameters: dict[str, Any]) -> None:
    """Run `notebook` with `parameters`, and replace `output_path` only if it succeeds."""
    known = papermill.inspect_notebook(str(notebook))
    if unknown := sorted(set(parameters) - set(known)):  # papermill would only warn.
        raise ValueError(
            f"{notebook.stem} has no parameter {', '.join(unknown)}: it has {', '.join(known)}"
        )
    source, group = nbformat.read(notebook, 4), distributed.get_launched_group()
    if group.size > 1:  # Each process has its own kernel, and the kernels form the process group.
        module = "topk.core.distributed"
        code = f"import {module}\n{module}.join_process_group({notebook.stem!r})"
        source.cells.insert(0, nbformat.v4.new_code_cell(code, id=_JOIN_CELL_ID))
    # Lets glibc keep freed memory, so that no method's time depends on what ran before it.
    environment = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], str(2**32))
    start = time.monotonic()
    with TemporaryDirectory() as directory:
        (usage_log := Path(directory) / "usage.log").touch()
        environment |= {**os.environ, USAGE_LOG_VARIABLE: str(usage_log)}
        with patch.dict(os.environ, environment):
            executed = papermill.execute_notebook(
                source,
                str(Path(directory) / notebook.name),
                parameters,
                kernel_name="python3",
                # Sockets in a private directory, so that the kernel opens no network port.
                config=Config({"KernelManager": {"transport": "ipc", "ip": f"{directory}/kernel"}}),
                progress_bar={"desc": notebook.stem, "disable": not group.is_main_process or None},
            )
        used_keys = sorted(set(usage_log.read_text().splitlines()))
    if not group.is_main_process:
        return
    _strip_run_details(executed, keep_injected=output_path != notebook)
    executed.metadata["topk"] = store.get_provenance() | {
        "scale": parameters.get("scale"),
        "seconds": round(time.monotonic() - start),
        "code": hash_code_cells(executed),
        "results": used_keys,
    }
    with write_atomically(output_path) as partial_path:
        nbformat.write(executed, partial_path)


def execute_notebooks(notebooks: Sequence[Path], scale: str, parameters: dict[str, Any]) -> None:
    """At the quick scale, whose times are not reported, two notebooks run concurrently."""
    output_paths = [get_output_path(notebook, scale, parameters) for notebook in notebooks]
    group = distributed.get_launched_group()
    is_concurrent = scale == "quick" and len(notebooks) > 1 and group.size == 1
    if scale == "quick" and group.is_main_process:  # The other kernels wait for this one's.
        _prepare_quick_run()
    if is_concurrent:
        _halve_thread_count()
    with ProcessPoolExecutor(2) if is_concurrent else nullcontext() as pool:
        arguments = notebooks, output_paths, repeat({"scale": scale, **parameters})
        runs = (pool.map if pool else map)(execute_notebook, *arguments)
        for _, output_path in zip(runs, output_paths, strict=True):
            if group.is_main_process:
                print(f"Wrote {output_path}", flush=True)


def _halve_thread_count() -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def _strip_run_details(notebook: Any, keep_injected: bool) -> None:
    """Remove timings, paths and progress bars, which differ on every machine."""
    notebook.metadata.pop("papermill", None)
    notebook.metadata.pop("widgets", None)
    # A stored notebook keeps one parameters cell, so that editing it in JupyterLab takes effect.
    notebook.cells = [
        cell
        for cell in notebook.cells
        if cell.get("id") != _JOIN_CELL_ID
        and (keep_injected or "injected-parameters" not in cell.metadata.get("tags", ()))
    ]
    for cell in notebook.cells:
        cell.metadata.pop("papermill", None)
        cell.metadata.pop("execution", None)
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def _prepare_quick_run() -> None:
    """A quick run exercises the current code, so it reuses no results and runs every loader."""
    check_loaders()
    shutil.rmtree(get_results_directory("quick"), ignore_errors=True)


def check_notebooks(notebooks: Sequence[Path]) -> int:
    """Run `notebooks` under nbval at the quick scale, and return pytest's exit code.

    The output of each cell tagged `deterministic` must equal the stored notebook's.
    """
    _prepare_quick_run()
    with TemporaryDirectory() as directory:
        for path in notebooks:
            nbformat.write(_prepare_for_nbval(path), Path(directory) / path.name)
        options = ["--nbval-lax", "--nbval-current-env", "-q", f"--rootdir={directory}"]
        if len(notebooks) > 1:
            _halve_thread_count()
            options += ["-n", "2", "--dist", "loadfile", "--no-loadscope-reorder"]
        # nbval compares stderr too, and tqdm warns there on import if ipywidgets is absent.
        environment = os.environ | {"PYTHONWARNINGS": "ignore:IProgress not found"}
        command = [sys.executable, "-m", "pytest", *options, directory]
        return subprocess.run(command, env=environment).returncode


def _prepare_for_nbval(path: Path) -> Any:
    """Set the quick scale, and mark the deterministic cells for comparison."""
    notebook = nbformat.read(path, 4)
    compared_count = 0
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "parameters" in tags:
            cell.source += '\nscale = "quick"'
        if DETERMINISTIC_TAG in tags:
            tags.append("nbval-check-output")
            compared_count += any(output.get("name") == "stdout" for output in cell.outputs)
    if not compared_count:
        raise ValueError(f"{path.name} has no cell tagged {DETERMINISTIC_TAG!r} that prints")
    return notebook


def build_book(scale: str) -> Path:
    """Render the notebooks of `scale`, with warnings as errors, and return the front page."""
    output_directory = get_build_directory(scale)
    source = output_directory / "source"
    for directory in source, output_directory / "_build":
        shutil.rmtree(directory, ignore_errors=True)
    for name in "book", "topk":  # Some pages quote the code.
        shutil.copytree(ROOT / name, source / name)
    (source / "notebooks").mkdir()
    for name in "_config.yml", "_toc.yml":
        shutil.copy(ROOT / name, source)
    executed = [get_output_path(notebook, scale, {}) for notebook in find_notebooks()]
    notebooks = {p.stem: nbformat.read(shutil.copy(p, source / "notebooks"), 4) for p in executed}
    pages.write_pages(notebooks, scale, get_results_directory(scale), source / "book" / "generated")
    executable = Path(sys.executable).with_name("jupyter-book")
    options = ["-W", "--keep-going", "-q", "--path-output", str(output_directory)]
    subprocess.run([executable, "build", source, *options], check=True)
    return output_directory / "_build" / "html" / "index.html"
