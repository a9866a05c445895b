"""The loop that universal fits share: validation, optimization, checkpoints and quantization."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from topk.attacks.universal.checkpoint import Checkpoint
from topk.attacks.universal.stream import Images, ImageStream, TrainingData
from topk.core import validation
from topk.core.adapter import Model, open_adapter
from topk.core.distributed import ProcessGroup
from topk.core.fingerprint import compute_fingerprint
from topk.core.geometry import eps_to_levels, to_unit_range
from topk.core.loop import Progress


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The progress of a universal fit. Counts include the runs that it was resumed from.

    Attributes:
        perturbation: C x H x W. An observer gets what the fit would return if it ended here.
        images: Visits to training images so far.
        gradients: Backward passes so far, counted for each image.
        seconds: Time so far, without the observer's.
        epoch: Completed passes over the images.
        offset: Images read in the current pass.
        finished: Whether the fit has ended.
    """

    perturbation: Tensor
    images: int = 0
    gradients: int = 0
    seconds: float = 0.0
    epoch: int = 0
    offset: int = 0
    finished: bool = False


State = TypeVar("State", bound=Snapshot)
Observer = Callable[[Snapshot], object]


class Method(Protocol[State]):
    """A dataclass whose fields, with the seed, decide the perturbation.

    Checkpoints store its class name and field names.
    """

    @property
    def k(self) -> int: ...

    @property
    def eps(self) -> float: ...

    @property
    def norm(self) -> float: ...

    def count_visits(self, size: int | None) -> int | None:
        """Return the most visits that a fit on `size` images makes, if that is known."""

    def start(self, zeros: Tensor) -> State: ...

    def run(self, data: TrainingData, state: State, seed: int) -> Iterator[State]:
        """Yield a new, immutable state after each step. The last one is `finished`."""


def fit(
    method: Method,
    model: Model,
    images: Images,
    *,
    seed: int,
    checkpoint: str | PathLike | None,
    progress: Progress,
    observe: Observer | None,
    process_group: ProcessGroup = ProcessGroup(),  # noqa: B008 (frozen)
) -> Tensor:
    validation.check_count("k", method.k)
    validation.check_norm(method.norm)
    validation.check_eps(method.eps, method.norm)
    if method.norm == torch.inf:
        validation.check_budget(method.eps, torch.uint8)
        method = replace(method, eps=eps_to_levels(method.eps) / 255)  # type: ignore[type-var]
    stream = ImageStream(images, seed)
    sample = to_unit_range(stream.first.image[None])
    arguments = {"method": type(method).__name__, **asdict(method), "seed": seed}  # type: ignore[call-overload]
    arguments |= {"number of images": stream.size, "first image": stream.first.digest.hex()}
    settings = {name: str(value) for name, value in arguments.items()}

    def make_snapshot(state: Snapshot) -> Snapshot:
        values = state.perturbation
        if method.norm == torch.inf:
            # On a GPU the quotient can exceed eps in its last bit.
            values = ((255 * values).round() / 255).clamp(-method.eps, method.eps)
        counts = {field.name: getattr(state, field.name) for field in fields(Snapshot)}
        return replace(Snapshot(**counts), perturbation=values.to(sample.device, copy=True))

    fingerprints = {}
    if checkpoint is not None:
        fingerprints["fingerprint"] = compute_fingerprint(model, sample.shape[1:], sample.device)
    with open_adapter(model, sample, low_precision=True, seed=seed) as adapter:
        logits = adapter.predict_reference(sample)
        validation.check_clean_logits(logits, method.k)
        fingerprints["logits"] = logits.nan_to_num(0.0, 0.0, 0.0).cpu()
        state, store = method.start(torch.zeros(sample.shape[1:], device=adapter.device)), None
        if checkpoint is not None:
            is_writer = process_group.is_main_process
            store = Checkpoint(Path(checkpoint), settings, fingerprints, stream, is_writer)
            state = store.resume(state)
        # Also a barrier: every process reads the checkpoint before the main one replaces it.
        if len(set(process_group.gather((state.images, *settings.values())))) > 1:
            raise ValueError("the processes differ in their arguments, images or checkpoint")
        if state.finished:
            return make_snapshot(state).perturbation

        data = TrainingData(stream, adapter, process_group)
        total = method.count_visits(stream.size)
        with tqdm(
            total=total, initial=state.images, disable=progress is not True, unit="image"
        ) as bar:
            report_progress = progress if callable(progress) else bar.update
            try:
                started_at = time.perf_counter()
                if total and stream.is_tensor and adapter.device.type != "cpu":
                    data.prefetch_labels(total)
                for latest in method.run(data, state, seed):
                    seconds = state.seconds + time.perf_counter() - started_at
                    timed = replace(latest, seconds=seconds)
                    visit_count = latest.images - state.images
                    if observe:  # Before the save, so that a resumed observer misses no step.
                        observe(make_snapshot(timed))
                    state = timed
                    if store:
                        store.save(state, if_due=True)
                    report_progress(visit_count)
                    started_at = time.perf_counter()
            finally:
                if store:
                    store.save(state)
    return make_snapshot(state).perturbation
