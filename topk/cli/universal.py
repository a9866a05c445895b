"""`topk universal`: fits and saves one perturbation, and tests it on held-out images."""

import math
import random
import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import topk
from topk.attacks.universal.perturbation import Perturbation, generate_random_signs
from topk.cli import inputs
from topk.cli.image_cache import CachedDataset, ImageCache
from topk.core.batching import get_chunk_size
from topk.core.distributed import get_process_group
from topk.core.metrics import estimate_rate
from topk.io.files import discard_partials, lock_output
from topk.io.images import ImageSource, ImageSources
from topk.io.loader import read_images
from topk.io.models import NamedModel


def run_command(arguments: Namespace) -> int:
    """Return the exit status: 1 if some image was skipped, otherwise 0."""
    path: Path = arguments.out
    options = _collect_options(arguments)
    if path.is_dir():
        raise ValueError(f"{path} is a directory: --out must be a file, like {path}/p.safetensors")
    group = get_process_group()
    lock = lock_output(path, path.with_name(f".{path.name}.lock"))
    with lock if group.is_main_process else nullcontext():
        if path.exists():
            raise ValueError(f"{path} already exists: choose another --out, or move it away")
        group.barrier()
        return _fit_and_test(arguments, options)


def _fit_and_test(arguments: Namespace, options: dict[str, Any]) -> int:
    path, quiet = arguments.out, arguments.quiet
    inputs_and_test = [ImageSources(paths) for paths in (arguments.images, arguments.test) if paths]
    device = inputs.open_device(arguments.device)
    named = inputs.open_model(arguments.model, device, arguments.size, arguments.grey)
    checkpoint = path.with_name(f"{path.name}.checkpoint")
    with TemporaryFile(dir=path.parent) as file:  # The system's temporary directory may be in RAM.
        cache = ImageCache(file)
        digests = [_cache_images(sources, named, cache, quiet) for sources in inputs_and_test]
        training, test = (CachedDataset(cache, part) for part in _split_images(digests, arguments))
        values = getattr(topk, arguments.method)(
            named.model, training, checkpoint=checkpoint, progress=not quiet, **options
        )
        fitted = Perturbation(values, arguments.model, arguments.k, options["eps"], options["norm"])
        noise = replace(fitted, values=generate_random_signs(values.shape, fitted.eps, fitted.norm))
        ranks = [_compute_ranks(each, named, test, device, quiet) for each in (fitted, noise)]
    if not get_process_group().is_main_process:
        return 0
    discard_partials(path)
    fitted.save(path)
    checkpoint.unlink()

    eps = f"{255 * fitted.eps:g}/255" if fitted.norm == math.inf else f"{fitted.eps:g}"
    print(f"Fitted on {len(training)} images with L{fitted.norm:g} eps={eps}, and saved as {path}.")
    print(f"Fooling rates on {len(test)} held-out images (8-bit), with 95% intervals:")
    for k in range(1, arguments.k + 1):
        rate, control = (estimate_rate(each >= k) for each in ranks)
        print(f"  top-{k}: {rate:.1%}   random signs: {control:.1%}")
    return int(sum(map(len, digests)) < sum(map(len, inputs_and_test)))


def _collect_options(arguments: Namespace) -> dict[str, Any]:
    norm = float(arguments.norm)
    if arguments.eps is None and norm == 2:
        raise ValueError("--norm 2 needs --eps: the L2 norm of the whole perturbation, such as 8")
    eps = inputs.quantize_eps(10 / 255 if arguments.eps is None else arguments.eps, norm)
    if not 0 < arguments.holdout < 1:
        raise ValueError(f"--holdout is a fraction between 0 and 1, not {arguments.holdout:g}")
    options: dict[str, Any] = {"eps": eps, "norm": norm, "seed": arguments.seed}
    if get_process_group().size > 1:
        if arguments.method != "universal":
            raise ValueError(
                f"{arguments.method} visits one image at a time: run it without torchrun"
            )
        options["distributed"] = True
    accepted = ("steps", "batch_size") if arguments.method == "universal" else ("passes",)
    for name in "steps", "batch_size", "passes":
        if (value := getattr(arguments, name)) is None:
            continue
        if name not in accepted:
            raise ValueError(f"--method {arguments.method} has no --{name.replace('_', '-')}")
        options[name] = value
    return options if arguments.method == "uap" else options | {"k": arguments.k}


def _cache_images(
    sources: ImageSources, named: NamedModel, cache: ImageCache, quiet: bool
) -> list[bytes]:
    """Return the digest of each readable image."""
    bar = tqdm(sources, desc="reading", unit="image", disable=quiet)

    def report_error(source: ImageSource, reason: str) -> None:
        if get_process_group().is_main_process:
            bar.write(f"topk: skipped {source.name}: unreadable: {reason}", file=sys.stderr)

    with bar:
        images = read_images(bar, named.prepare, report_error)
        return [cache.add_image(source.name, image) for source, image in images]


def _split_images(
    digests: list[list[bytes]], arguments: Namespace
) -> tuple[list[bytes], list[bytes]]:
    """Split by content, so that a copy of a test image is never trained on."""
    distinct = set(digests[0])
    if arguments.test:
        test = set(digests[1])
    else:
        test_count = math.ceil(round(arguments.holdout * len(distinct), 6))
        test = set(random.Random(arguments.seed).sample(sorted(distinct), test_count))
    training = distinct - test
    if not training or not test:
        raise ValueError(
            f"the split leaves {len(training)} distinct image(s) to fit on and {len(test)} to test "
            "on: give more images"
        )
    return sorted(training), sorted(test)


def _compute_ranks(
    perturbation: Perturbation,
    named: NamedModel,
    test: CachedDataset,
    device: torch.device,
    quiet: bool,
) -> Tensor:
    """Return the rank of each clean prediction on the uint8 image that `topk apply` would write."""
    group = get_process_group()
    shard = range(len(test))[group.get_shard(len(test))]
    loader = DataLoader(test, get_chunk_size(perturbation.values.shape, device), sampler=shard)
    with tqdm(total=len(shard), desc="testing", unit="image", disable=quiet) as bar:
        results = (
            perturbation.evaluate(named.model, images.to(device), progress=bar.update)
            for images in loader
        )
        ranks = [rank for result in results for rank in result.rank.tolist()]
    return torch.tensor([rank for part in group.gather(ranks) for rank in part])
