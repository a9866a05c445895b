"""Top-k adversarial attacks: how little must an image change before its class leaves the top k?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from topk.attacks.files import FileResult, min_norm_files
    from topk.attacks.kfool import kfool
    from topk.attacks.min_norm import min_norm
    from topk.attacks.pgd import pgd
    from topk.attacks.sparse import sparse
    from topk.attacks.uncertainty.attack import uncertainty_attack
    from topk.attacks.uncertainty.masks import MaskModel, load_masks
    from topk.attacks.uncertainty.measures import Uncertainty, measure_uncertainty
    from topk.attacks.uncertainty.training import fit_masks
    from topk.attacks.universal.fit_loop import Snapshot
    from topk.attacks.universal.kuap import kuap, uap
    from topk.attacks.universal.perturbation import Perturbation, load_perturbation
    from topk.attacks.universal.tiled import universal
    from topk.core.metrics import Estimate, fooling_rate, relative_norm
    from topk.core.randomness import MCDropout
    from topk.core.result import Result
    from topk.evaluation import RobustnessReport, evaluate_robustness
    from topk.io.images import load_photos
    from topk.io.models import load_model

__all__ = [
    "Estimate",
    "FileResult",
    "MCDropout",
    "MaskModel",
    "Perturbation",
    "Result",
    "RobustnessReport",
    "Snapshot",
    "Uncertainty",
    "evaluate_robustness",
    "fit_masks",
    "fooling_rate",
    "kfool",
    "kuap",
    "load_masks",
    "load_model",
    "load_perturbation",
    "load_photos",
    "measure_uncertainty",
    "min_norm",
    "min_norm_files",
    "pgd",
    "relative_norm",
    "sparse",
    "uap",
    "uncertainty_attack",
    "universal",
]

# Imported on first use, so that `topk --help` does not wait for torch.
_MODULES = {
    "Estimate": "core.metrics",
    "FileResult": "attacks.files",
    "MCDropout": "core.randomness",
    "MaskModel": "attacks.uncertainty.masks",
    "Perturbation": "attacks.universal.perturbation",
    "Result": "core.result",
    "RobustnessReport": "evaluation",
    "Snapshot": "attacks.universal.fit_loop",
    "Uncertainty": "attacks.uncertainty.measures",
    "evaluate_robustness": "evaluation",
    "fit_masks": "attacks.uncertainty.training",
    "fooling_rate": "core.metrics",
    "kfool": "attacks.kfool",
    "kuap": "attacks.universal.kuap",
    "load_masks": "attacks.uncertainty.masks",
    "load_model": "io.models",
    "load_perturbation": "attacks.universal.perturbation",
    "load_photos": "io.images",
    "measure_uncertainty": "attacks.uncertainty.measures",
    "min_norm": "attacks.min_norm",
    "min_norm_files": "attacks.files",
    "pgd": "attacks.pgd",
    "relative_norm": "core.metrics",
    "sparse": "attacks.sparse",
    "uap": "attacks.universal.kuap",
    "uncertainty_attack": "attacks.uncertainty.attack",
    "universal": "attacks.universal.tiled",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'topk' has no attribute {name!r}")
    return getattr(import_module(f"topk.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
