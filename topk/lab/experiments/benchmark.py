"""min_norm against other libraries' minimum-norm attacks, each tuned on training images."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import topk
from topk.core.adapter import open_adapter
from topk.core.geometry import compute_norm, to_unit_range
from topk.core.metrics import Estimate
from topk.core.ranking import compute_ranks
from topk.core.verification import measure_margins
from topk.lab.baselines import peer_tuning, registry
from topk.lab.experiments.attacks import build_configs, compare_attacks, measure_attack
from topk.lab.experiments.cache import load_on_gpu, load_results
from topk.lab.experiments.config import ExperimentConfig, register_experiment
from topk.lab.models import zoo
from topk.lab.reporting.statistics import estimate_norm_ratio

L2, LINF, QUANTIZED = "$L_2$", r"$L_\infty$", "8-bit $L_2$"
OBJECTIVES: dict[str, dict[str, Any]] = {
    L2: {"norm": 2},
    LINF: {"norm": math.inf},
    QUANTIZED: {"norm": 2, "uint8": True},
}
PEERS = {
    L2: ("fmn", "ddn", "alma", "pdpgd"),
    LINF: ("fmn", "pdpgd", "minimal_apgd"),
    QUANTIZED: ("fmn", "ddn", "alma"),
}
# adv-lib is not in the default install, so the quick scale runs foolbox's FMN and DDN.
QUICK_PEERS = {2: ("ddn",), math.inf: ("fmn",)}
ROBUST_RESNET, VIT = "resnet32-delta", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SECOND_MODELS = {"cifar10": ROBUST_RESNET, "imagenet": VIT}
KS = {"mnist": (5, 9), "cifar10": (5, 9), "imagenet": (5, 20)}
STEP_BUDGETS = {"quick": (3, 6), "book": (20, 50, 150, 500), "paper": (20, 50, 100, 250, 500)}
# The training images for a peer's tuning, and its trials at the largest budget.
TUNING_SIZES = {"quick": (2, 2), "reduced": (8, 3), "book": (16, 5), "paper": (256, 10)}
TUNING_STEPS, MAX_TRIALS = 1200, 10  # A small budget gets more trials, up to either total.
REDUCED_TEST_IMAGES, REDUCED_BUDGETS = 32, (20, 50, 500)
LONG_STEPS = 250
ARCHIVE_VERSION, ARCHIVE_DEFAULT_STEPS = "0.3.0", 42
MIN_PEER_SUCCESS_RATE = 0.75  # A peer that fools fewer images is the best only if all do.


@dataclass(frozen=True)
class Run:
    """An attack's options and its per-image rows, in which `distance` is the objective's norm."""

    method: str
    options: dict[str, Any]
    rows: pd.DataFrame

    def estimate_ratio(self, other: "Run") -> Estimate:
        """Estimate this run's mean norm over `other`'s, on the images that both fooled."""
        return estimate_norm_ratio(self.rows, other.rows, "distance")


@dataclass(frozen=True)
class Outcome:
    """The runs of one comparison: min_norm's `default`, and `ours` and the `peers` by steps."""

    title: str
    default: Run
    ours: dict[int, Run]
    peers: dict[int, list[Run]]

    @property
    def final_peers(self) -> list[Run]:
        return self.peers[max(self.peers)]

    @property
    def best_peer(self) -> Run:
        return select_best_peer(self.default, self.final_peers)

    def estimate_ratio(self, steps: int | None = None, peer_steps: int | None = None) -> Estimate:
        """Estimate min_norm's mean norm at `steps` over the best peer's at `peer_steps`.

        The defaults are min_norm's default and the peers' largest budget.
        """
        ours = self.ours[steps] if steps else self.default
        peers = self.peers[peer_steps] if peer_steps else self.final_peers
        return ours.estimate_ratio(select_best_peer(ours, peers))


@dataclass(frozen=True)
class Comparison:
    """min_norm and the peers on one model, k and objective, which is a key of `OBJECTIVES`.

    The peers run for each number of steps in `budgets`. They are tuned at `tuning_k`, on float
    training images. `is_reduced` gives the tuning fewer images and trials.
    """

    base: ExperimentConfig
    objective: str
    tuning_k: int
    budgets: tuple[int, ...]
    is_reduced: bool = False

    @property
    def title(self) -> str:
        return f"{get_title(self.base)}, {self.objective}"

    def run_all(self) -> Outcome:
        """Run the peers at each budget, and min_norm with its defaults and for `LONG_STEPS`."""
        is_quick = self.base.scale == "quick"
        peers = {steps: self.run_peers(steps) for steps in self.budgets}
        budgets = [*self.budgets] if len(self.budgets) > 1 else []
        budgets += [] if is_quick else [LONG_STEPS]
        ours = {steps: self.run_method("min_norm", steps=steps) for steps in budgets}
        default = self.run_method("min_norm", **{"steps": 4} if is_quick else {})
        return Outcome(self.title, default, ours, peers)

    def run_method(self, method: str, **options: Any) -> Run:
        rows = measure_attack(self.base, method, **OBJECTIVES[self.objective], **options)
        return self._create_run(method, options, rows)

    def run_peers(self, steps: int) -> list[Run]:
        """Run each peer for `steps`, with the options that were best at that budget."""
        norm, is_quick = OBJECTIVES[self.objective]["norm"], self.base.scale == "quick"
        fixed = {"steps": steps} | ({"library": "foolbox"} if is_quick else {})
        return [
            self.run_method(method, **self.tune_peer(method, fixed), **fixed)
            for method in (QUICK_PEERS[norm] if is_quick else PEERS[self.objective])
        ]

    def tune_peer(self, method: str, fixed: dict[str, Any]) -> dict[str, Any]:
        """Return the options that fool the most training images, and then with the least norm."""
        count, min_trials = TUNING_SIZES["reduced" if self.is_reduced else self.base.scale]
        extra_trials = 0 if self.base.scale == "quick" else TUNING_STEPS // fixed["steps"]
        config = self.base.replace(split="train", k=self.tuning_k, count=count).define(
            "peer_tuning",
            method,
            norm=OBJECTIVES[self.objective]["norm"],
            max_trials=min(MAX_TRIALS, max(min_trials, extra_trials)),
            fixed=fixed,
        )
        trials = load_results(config).sort_values(["failure_rate", "distance"])
        return json.loads(trials.options.iloc[0])

    def time_runs(self, ours: Run, peer: Run) -> tuple[Run, Run]:
        """Repeat both runs with the device to themselves.

        A peer's steps cost the same at any k, so one timing at `tuning_k` serves all.
        """
        objective, base = OBJECTIVES[self.objective], self.base
        timed = [
            self._create_run(
                run.method,
                run.options,
                compare_attacks(base.replace(k=k), [(run.method, objective | run.options)])[0],
            )
            for run, k in ((ours, self.base.k), (peer, self.tuning_k))
        ]
        return timed[0], timed[1]

    def _create_run(self, method: str, options: dict[str, Any], rows: pd.DataFrame) -> Run:
        column = f"l{OBJECTIVES[self.objective]['norm']}"
        return Run(method, options, rows.assign(distance=rows[column]))


def get_title(base: ExperimentConfig) -> str:
    return f"{base.model_title}, $k$={base.k}"


def is_gpu(device: str) -> bool:
    """Return whether the `device` column of stored rows names a GPU; a CPU's has its threads."""
    return "thread" not in device


def build_comparisons(
    scale: str,
    data: str | Sequence[str],
    model: str | None = None,
    k: int | None = None,
    images: int | None = None,
) -> list[Comparison]:
    """Return the benchmark's grid at `scale`, changed by a notebook's parameters.

    Only the paper scale runs all of it. Elsewhere, the smaller budgets run on each data set's
    first model, at its first k and on float images.
    """
    comparisons = []
    for first in build_configs(scale, data, model, k, images, quick_imagenet=False):
        is_imagenet, bases = first.family == "imagenet", [first]
        if model is None and scale != "quick" and first.family in SECOND_MODELS:
            bases.append(first.replace(model=SECOND_MODELS[first.family]))
        for base in bases:
            book_count = 32 if base.model == VIT else 64 if is_imagenet else 128
            count = {"quick": 1 if is_imagenet else 4, "book": book_count, "paper": 1000}[scale]
            ks = (k,) if k else KS[base.family]
            ks = ks[:1] if scale == "quick" or (scale, base.model) == ("book", VIT) else ks
            for each_k, objective in product(ks, OBJECTIVES):
                is_main = base is first and each_k == ks[0] and objective != QUANTIZED
                budgets = STEP_BUDGETS[scale][0 if is_main or scale == "paper" else -1 :]
                config = base.replace(k=each_k, count=images or count)
                comparisons.append(Comparison(config, objective, ks[0], budgets))
    return comparisons


def is_available(comparisons: Sequence[Comparison]) -> bool:
    """Return whether `comparisons` are stored, or may be computed here; see `load_on_gpu`."""
    last = comparisons[-1]
    config = last.base.define("attack", "min_norm", steps=LONG_STEPS, **OBJECTIVES[last.objective])
    return last.base.scale == "quick" or load_on_gpu([config]) is not None


def build_reduced_comparisons() -> list[Comparison]:
    """Return the part of the book's grid that a CPU can afford: CIFAR-10, on fewer images."""
    return [
        replace(
            comparison,
            base=comparison.base.limit(REDUCED_TEST_IMAGES),
            budgets=tuple(steps for steps in comparison.budgets if steps in REDUCED_BUDGETS),
            is_reduced=True,
        )
        for comparison in build_comparisons("book", "cifar10")
    ]


def load_archive(name: str) -> pd.DataFrame:
    """Return what version 0.3.0 measured on a CPU: "benchmark" or "reference"."""
    return load_results(ExperimentConfig().define("external", name, version=ARCHIVE_VERSION))


def load_archived_outcomes() -> list[Outcome]:
    """Return the comparisons of `load_archive`. All their runs were timed, in alternation."""
    outcomes = []
    for (model, k, objective), frame in load_archive("benchmark").groupby(
        ["model", "k", "objective"], sort=False
    ):
        runs = defaultdict(list)
        for (method, steps, options), rows in frame.groupby(["method", "steps", "options"]):
            run = Run(method, json.loads(options), rows.reset_index(drop=True))
            runs[method == "min_norm", steps].append(run)
        ours = {steps: group[0] for (is_ours, steps), group in runs.items() if is_ours}
        peers = {steps: group for (is_ours, steps), group in runs.items() if not is_ours}
        title = f"{get_title(ExperimentConfig(model=model, k=int(k)))}, {objective}"
        outcomes.append(Outcome(title, ours.pop(ARCHIVE_DEFAULT_STEPS), ours, peers))
    return outcomes


def select_best_peer(ours: Run, peers: list[Run]) -> Run:
    """Return the peer whose mean norm is smallest beside `ours`, of those that mostly succeed."""

    def compute_score(peer: Run) -> tuple[float, float]:
        ratio = ours.estimate_ratio(peer)
        return min(MIN_PEER_SUCCESS_RATE, peer.rows.fooled.mean()), ratio.value if ratio.n else 0

    return max(peers, key=compute_score)


@register_experiment("peer_tuning", per_image=False)
def compute_tuning_rows(
    config: ExperimentConfig, *, norm: float, max_trials: int, fixed: dict[str, Any]
) -> pd.DataFrame:
    """One row for each trial: its `options`, `failure_rate` and its successes' mean `distance`."""
    attack, images, trials = registry.PEER_METHODS[config.method], config.load_data()[0], []
    with open_adapter(config.load_model(), to_unit_range(images[:1])) as adapter:
        images = to_unit_range(images.to(adapter.device))
        labels = adapter.predict_reference(images).argmax(1)
        classifier, clean = registry.build_peer_problem(adapter, images, labels, config.k)

        def compute_cost(options: dict[str, Any]) -> tuple[float, float]:
            torch.manual_seed(0)
            adversarial = attack(classifier, clean, norm, **fixed, **options).detach()
            fooled = compute_ranks(adapter.predict_reference(adversarial), labels) >= config.k
            distance = compute_norm(adversarial - clean, norm)[fooled].mean().nan_to_num(math.inf)
            cost = (~fooled).float().mean().item(), distance.item()
            trials.append((json.dumps(options), *cost))
            return cost

        # The classifier's logit is -1 on a clean image, so this is the linearized distance.
        points = clean.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(classifier(points)[:, 1].sum(), points)
        distance = compute_norm(gradient, 2 if norm == 2 else 1).reciprocal().median().item()
        l2_distance = distance if norm == 2 else distance * math.sqrt(clean[0].numel())
        initial = peer_tuning.get_initial_options(
            config.method, fixed["steps"], distance, l2_distance
        )
        peer_tuning.search_options(compute_cost, initial, max_trials)
    return pd.DataFrame(trials, columns=["options", "failure_rate", "distance"])


@register_experiment("safety_margin", per_image=False, revisions=["min_norm"])
def compute_margin_rows(config: ExperimentConfig) -> dict[str, Tensor]:
    """Each image's safety `margin`, and min_norm's distance without and with as much again."""
    model, clean = config.load_model(), to_unit_range(config.load_data()[0].to(zoo.get_device()))
    with open_adapter(model, clean[:1]) as adapter:
        margins = measure_margins(adapter, clean)
    extra_margins = {"default": 0.0, "doubled": margins.mean().item()}
    return {"margin": margins} | {
        name: topk.min_norm(model, clean, k=config.k, margin=margin).distance
        for name, margin in extra_margins.items()
    }
