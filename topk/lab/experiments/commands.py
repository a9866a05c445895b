"""The time and peak memory of a `topk` command, from the start of Python to its exit."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torchvision.transforms.functional import to_pil_image

import topk
from topk.attacks.universal.perturbation import generate_random_signs
from topk.io.models import is_timm_name
from topk.lab.data import datasets
from topk.lab.experiments.config import ExperimentConfig, register_experiment
from topk.lab.models import zoo
from topk.lab.paths import ROOT

JPEG_QUALITY = 95
# A process inherits its parent's peak memory, so a small process runs and measures the command.
_MONITOR_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""
_RSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10
_MODEL_SCRIPT = "from topk.lab.models import zoo\n\ndef build():\n    return zoo.load_model({!r})\n"


@register_experiment("command", per_image=False, revisions=["min_norm", "pgd", "universal"])
def measure_command(config: ExperimentConfig, *, arguments: Sequence[str] = ()) -> dict[str, float]:
    """Run `topk <method> <arguments>` on JPEG files. On a CPU, `seconds` is CPU time."""
    # Without torchrun's variable, the command does not look for other processes.
    environment = {n: v for n, v in os.environ.items() if n != "TORCHELASTIC_RUN_ID"}
    import_paths = filter(None, [str(ROOT), environment.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join(import_paths)
    with TemporaryDirectory() as name:
        words = ["--help"] if config.method == "help" else prepare_command(config, Path(name))
        command = [sys.executable, "-m", "topk", *words, *arguments]
        output = subprocess.check_output(
            [sys.executable, "-c", _MONITOR_SCRIPT, *command], env=environment
        )
    wall_seconds, cpu_seconds, peak_rss = map(float, output.split()[-3:])
    return {
        "seconds": cpu_seconds if zoo.get_device().type == "cpu" else wall_seconds,
        "megabytes": peak_rss / _RSS_UNITS_PER_MEGABYTE,
    }


def prepare_command(config: ExperimentConfig, directory: Path) -> list[str]:
    """Write the inputs of `topk <method>` under `directory`, and return its arguments."""
    write_inputs(config, directory, has_labels=config.method == "evaluate")
    model = config.model if is_timm_name(config.model) else f"{directory}/model.py:build"
    inputs = [f"{directory}/images", "-k", str(config.k)]
    if config.method == "apply":
        inputs = [f"{directory}/perturbation", inputs[0]]
    channels, size, _ = datasets.get_image_shape(config.data)
    options = ["--model", model, "--size", str(size), *["--grey"] * (channels == 1)]
    return [config.method, *inputs, *options, "--out", f"{directory}/output", "--quiet"]


def write_inputs(config: ExperimentConfig, directory: Path, has_labels: bool = False) -> None:
    """Write images/ (in class directories if `has_labels`), model.py and a perturbation."""
    images, labels = config.load_data()

    def write_image(index: int) -> None:
        parent = directory / "images" / (str(int(labels[index])) if has_labels else "")
        parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(images[index]).save(parent / f"{index}.jpg", quality=JPEG_QUALITY)

    with ThreadPoolExecutor() as executor:
        list(executor.map(write_image, range(len(images))))
    (directory / "model.py").write_text(_MODEL_SCRIPT.format(config.model))
    create_perturbation(config).save(directory / "perturbation")


def create_perturbation(config: ExperimentConfig) -> topk.Perturbation:
    values = generate_random_signs(torch.Size(datasets.get_image_shape(config.data)), 10 / 255)
    return topk.Perturbation(values, config.model, config.k)
