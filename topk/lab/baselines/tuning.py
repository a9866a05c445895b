"""The budget and the best options of each of the paper's baselines, chosen on training images."""

from typing import Any

from topk.lab.experiments import attacks
from topk.lab.experiments.config import ExperimentConfig

Options = dict[str, Any]


def tune_fgsm(base: ExperimentConfig) -> Options:
    """The paper's rule: the eps that changes 90% of top-1 predictions."""
    training = base.replace(k=1).limit(128 if base.family == "imagenet" else 1000)
    low, high = {"mnist": (0.05, 1), "cifar10": (0.005, 1), "imagenet": (0.0005, 0.03)}[base.family]
    return {"eps": attacks.search_eps(training, "fgsm", 0.9, low, high)}


def get_deepfool_options(base: ExperimentConfig) -> Options:
    # foolbox takes a forward and a backward pass for each candidate class.
    return {"candidates": 5 if base.family == "imagenet" and base.scale != "paper" else 10}


def tune_topk_pgd(base: ExperimentConfig) -> Options:
    """The paper gives no budget. We take ten steps, at the eps that fools 99%."""
    training = base.limit(32 if base.family == "imagenet" else 300)
    low, high = {"mnist": (0.05, 1), "cifar10": (0.003, 0.1), "imagenet": (0.0007, 0.01)}[
        base.family
    ]
    return {"eps": attacks.search_eps(training, "topk_pgd", 0.99, low, high, steps=10), "steps": 10}


def tune_topk_cw(base: ExperimentConfig) -> Options:
    rates = {
        "mnist": (0.1, 0.3, 1),
        "cifar10": (0.001, 0.003, 0.01),
        "imagenet": (0.0003, 0.001, 0.003),
    }
    grid = [{"learning_rate": rate} for rate in rates[base.family]]
    steps = {"quick": 4, "book": 60, "paper": 300}[base.scale]
    count = 256 if base.scale == "paper" else 2 if base.family == "imagenet" else 32
    training = base.limit(count)
    return attacks.tune_attack(training, "topk_cw", grid, steps=steps, initial_weight=0.01)


def format_options(options: Options) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in options.items())
