"""Every attack of the book by name, behind one signature."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import topk
from topk.core.adapter import Model, ModelAdapter, open_adapter
from topk.core.batching import get_default_batch_size
from topk.core.counting import track_gradients
from topk.core.cuda_graphs import capture_model
from topk.core.geometry import from_unit_range, to_unit_range
from topk.core.ranking import compute_safety_margin
from topk.core.verification import measure_margins
from topk.lab.baselines import paper, peers
from topk.lab.baselines.reference_kfool import run_reference_kfool

LIBRARY_METHODS = ("kfool", "min_norm")
PAPER_METHODS: dict[str, Callable[..., Tensor]] = {
    "fgsm": paper.run_fgsm,
    "deepfool": paper.run_deepfool,
    "topk_pgd": paper.run_topk_pgd,
    "topk_cw": paper.run_topk_cw,
}
PEER_METHODS: dict[str, Callable[..., Tensor]] = {
    "ddn": peers.run_ddn,
    "fmn": peers.run_fmn,
    "alma": peers.run_alma,
    "pdpgd": peers.run_pdpgd,
    "minimal_apgd": peers.run_minimal_apgd,
}


def get_attack_function(method: str) -> Callable:
    functions = {name: getattr(topk, name) for name in LIBRARY_METHODS}
    functions |= {"reference_kfool": run_reference_kfool, **PAPER_METHODS, **PEER_METHODS}
    if method not in functions:
        raise ValueError(f"unknown method {method!r}: choose from {', '.join(functions)}")
    return functions[method]


def run_attack(
    method: str, model: Model, images: Tensor, labels: Tensor, k: int, norm: float, **options: Any
) -> Tensor:
    """Return the attacked images. Baselines and peers get the library's model and batch size."""
    attack = get_attack_function(method)
    if method in LIBRARY_METHODS:
        return attack(model, images, labels, k=k, norm=norm, **options).images
    if method == "reference_kfool":
        adversarial = [
            attack(lambda batch: model(track_gradients(batch)), image, label, k, norm, **options)
            for image, label in zip(images, labels.tolist(), strict=True)
        ]
        return torch.stack(adversarial)
    size = options.pop("batch_size", None) or get_default_batch_size(images.shape, images.device)
    with open_adapter(model, to_unit_range(images[:1])) as adapter:
        batches = zip(images.split(size), labels.split(size), strict=True)
        adversarial = [_attack_batch(method, adapter, *b, k, norm, options) for b in batches]
    return from_unit_range(torch.cat(adversarial).detach(), images.dtype)


def build_peer_problem(
    adapter: ModelAdapter, images: Tensor, labels: Tensor, k: int
) -> tuple[paper.Classifier, Tensor]:
    """Return a peer's first two arguments, with the safety margins of this library's attacks."""
    # adv-lib projects a flattened view in place, which has no effect on channels-last images.
    clean = to_unit_range(images).contiguous()
    model, margins = capture_model(adapter, clean), measure_margins(adapter, clean)
    return peers.build_binary_classifier(model, clean, labels, k, margins, images.dtype), clean


def _attack_batch(
    method: str,
    adapter: ModelAdapter,
    images: Tensor,
    labels: Tensor,
    k: int,
    norm: float,
    options: dict[str, Any],
) -> Tensor:
    if method in PEER_METHODS:
        problem = build_peer_problem(adapter, images, labels, k)
        return PEER_METHODS[method](*problem, norm, **options)
    clean = to_unit_range(images)
    arguments = [capture_model(adapter, clean), clean, labels, k, norm]
    if method == "topk_cw" and adapter.search_dtype == torch.float16:
        arguments.append(measure_margins(adapter, clean))
    elif method == "topk_cw":
        arguments.append(compute_safety_margin(adapter.predict(clean)))
    return PAPER_METHODS[method](*arguments, **options)
