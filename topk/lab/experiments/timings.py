"""Timings of the library's functions, and of a model's forward and backward passes alone."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from operator import attrgetter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

import topk
from topk.core.adapter import Model, compute_logits, open_adapter
from topk.core.batching import get_default_batch_size
from topk.core.counting import count_gradients
from topk.core.cuda_graphs import capture_model
from topk.core.geometry import to_unit_range
from topk.lab.experiments import commands
from topk.lab.experiments.cache import find_results, load_on_gpu, load_results
from topk.lab.experiments.config import ExperimentConfig, register_experiment
from topk.lab.experiments.timer import ModelTimer, read_device_clock
from topk.lab.models import zoo

PASS_REPEATS = 7
WARMUP_OPTIONS = {"steps": 3, "passes": 1, "inner_steps": 1}

_register_timing = partial(register_experiment, per_image=False, timed=True)


def measure_timing(
    base: ExperimentConfig,
    kind: str,
    method: str = "",
    device_type: str | None = None,
    **options: Any,
) -> pd.DataFrame | None:
    """Return the rows of a timing, or None if it is not stored and needs another device type.

    "cuda" follows `load_on_gpu`, so only the book's default run insists on a GPU.
    """
    config = base.define(kind, method, timed=True, **options)
    if device_type == "cuda":
        frames = load_on_gpu([config])
        return frames[0] if frames else None
    if device_type == "cpu" and zoo.get_device().type != "cpu":
        return find_results(config, device_type)
    return load_results(config, device_type)


def _time_call(function: Callable[[], Any]) -> float:
    start = read_device_clock()
    function()
    return read_device_clock() - start


@_register_timing("pass_timing")
def time_passes(config: ExperimentConfig) -> dict[str, float]:
    """Median seconds for each image's gradient: by the `plain` model, and by the `tuned` one."""
    model, images = config.load_model(), to_unit_range(config.load_data()[0].to(zoo.get_device()))
    batch = images[: get_default_batch_size(images.shape, images.device)].contiguous()

    def compute_gradient(forward: Model) -> None:
        points = batch.detach().requires_grad_()
        output = forward(points)
        logits: Any = getattr(output, "logits", output)
        torch.autograd.grad(logits[:, 0].sum(), points)

    def time_gradient(forward: Model) -> float:
        call = partial(compute_gradient, forward)
        return median(_time_call(call) for _ in range(PASS_REPEATS)) / len(batch)

    with open_adapter(model, batch[:1]) as adapter:
        tuned = time_gradient(capture_model(adapter, batch))
    return {"plain": time_gradient(model), "tuned": tuned}


def _get_function(name: str) -> Callable:
    return attrgetter(name)(topk)


@_register_timing("function_timing", get_method=_get_function, revisions=["min_norm", "pgd"])
def time_function(
    config: ExperimentConfig,
    *,
    repeats: int = 1,
    uint8: bool = False,
    criterion: str = "label",
    **options: Any,
) -> pd.DataFrame:
    """One row for each of `repeats` calls of `topk.<method>`, after a short call to warm up.

    `criterion` is "label", "label set" (the top 2 classes) or "targets" (k random classes).
    `model_seconds` is measured only on a CPU, since on a GPU its hooks would synchronize.
    """
    model, images = config.load_model(), config.load_data()[0].to(zoo.get_device())
    images = images if uint8 else to_unit_range(images)
    function, is_cpu = _get_function(config.method), images.device.type == "cpu"
    if config.method == "Perturbation.evaluate":
        function = partial(function, commands.create_perturbation(config))
    accepted = signature(function).parameters
    options |= {"k": config.k} if "k" in accepted else {}
    if fitted := {"masks", "surrogate"} & set(accepted):  # Their fit is timed as `fit_masks`.
        masks = topk.fit_masks(model, images[:8], k=config.k, steps=1)
        options |= {"masks": masks} if "masks" in fitted else {"surrogate": masks.surrogate}
    classes = _build_classes(compute_logits(model, images), criterion, config.k)
    if config.method == "evaluate_robustness":
        classes = {"labels": config.load_data()[1]}
    classes = {name: value for name, value in classes.items() if name in accepted}

    is_batched = not is_cpu and "passes" not in accepted  # UAP and kUAP take single images.
    count = get_default_batch_size(images.shape, images.device) if is_batched else 1
    warmup = {name: value for name, value in WARMUP_OPTIONS.items() if name in accepted}
    warmup_classes = {name: value[:count] for name, value in classes.items()}
    function(model, images[:count], **options | warmup | warmup_classes)
    rows = []
    for _ in range(repeats):
        timer = ModelTimer(model)
        call = partial(function, timer if is_cpu else model, images, **options | classes)
        with count_gradients() as counter:
            seconds = _time_call(call)
        rows.append((seconds, timer.seconds if is_cpu else torch.nan, counter.count))
    return pd.DataFrame(rows, columns=["seconds", "model_seconds", "gradients"])


def _build_classes(logits: Tensor, criterion: str, k: int) -> dict[str, Tensor]:
    """Return the `labels` or `targets` argument that `criterion` names."""
    if criterion == "label":
        return {"labels": logits.argmax(1)}
    if criterion == "label set":
        return {"labels": F.one_hot(logits.topk(2).indices, logits.shape[1]).any(1)}
    if criterion == "targets":
        scores = torch.rand(logits.shape, generator=torch.Generator().manual_seed(0))
        return {"targets": scores.topk(k).indices.to(logits.device)}
    raise ValueError(f"criterion must be 'label', 'label set' or 'targets', not {criterion!r}")


@_register_timing("helper_timing")
def time_helpers(config: ExperimentConfig) -> dict[str, list]:
    """One row for each `function` that loads, applies or summarizes."""
    model, images = config.load_model(), config.load_data()[0]
    perturbation = commands.create_perturbation(config)
    result = perturbation.evaluate(model, images)
    with TemporaryDirectory() as name:
        directory = Path(name)
        commands.write_inputs(config, directory)
        topk.fit_masks(model, images[:8], steps=1).save(directory / "masks")
        calls = {
            "load_photos": (directory / "images",),
            "load_model": (f"{directory}/model.py:build",),
            "load_masks": (directory / "masks",),
            "load_perturbation": (directory / "perturbation",),
            "Perturbation.apply": (perturbation, images),
            "fooling_rate": (result,),
            "relative_norm": (result,),
        }
        functions = {name: partial(_get_function(name), *calls[name]) for name in calls}
        functions["load_photos"] = partial(functions["load_photos"], prepare=lambda image: image)
        seconds = [_time_call(function) for function in functions.values()]
    return {"function": list(calls), "seconds": seconds}


@_register_timing("universal_timing", get_method=_get_function)
def time_universal_fit(
    config: ExperimentConfig, *, test_count: int, **options: Any
) -> dict[str, Any]:
    """One row for each test image: whether the fit `fooled` it, and the whole fit's `seconds`."""
    model, images, fitted = config.load_model(), config.load_data()[0], []
    fit = partial(_get_function(config.method), model, images, k=config.k, **options)
    seconds = _time_call(lambda: fitted.append(fit()))
    test_images = config.replace(split="test", count=test_count).load_data()[0]
    result = topk.Perturbation(fitted[0], config.model, config.k).evaluate(model, test_images)
    return {"fooled": result.success, "seconds": seconds}
