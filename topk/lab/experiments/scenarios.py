"""The uncertainty paper's models and attacks, and the settings that we tune on training images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import pandas as pd

from topk.attacks.pgd import PAPER_OPTIONS
from topk.core.metrics import Estimate
from topk.lab.data import datasets
from topk.lab.experiments.cache import find_results, load_on_gpu, load_results
from topk.lab.experiments.config import ExperimentConfig, check_notebook_parameters
from topk.lab.models import zoo
from topk.lab.paths import check_scale
from topk.lab.reporting.published import get_published
from topk.lab.reporting.statistics import estimate_rate_difference

DEFENCES = {
    "undefended": "undefended",
    "delta": "delta-defended",
    "stadv": "StAdv-defended",
    "bayesian-undefended": "Bayesian",
    "bayesian-delta": "Bayesian, defended",
}
MODELS = {  # In the order of DEFENCES.
    "mnist": ("lenet", "lenet-pgd", "lenet-stadv", "lenet-bayes", "lenet-bayes-pgd"),
    "cifar10": ("resnet32", "resnet32-delta", "resnet32-stadv", "vgg-bayes", "vgg-adv-bnn"),
    "stl10": ("stl", "stl-pgd", "", "stl-bayes", "stl-adv-bnn"),
}
THREAT_NAMES = {"delta": "delta", "recolor": "ReColor"}
REGIONS = {"": "", "unc": "learned", "adv": "learned", "sal": "saliency", "rand": "random"}
TRANSFER_DEFENCES = {"delta": "bayesian-delta", "bayesian-delta": "delta"}  # Source to target.

EPS, MNIST_EPS, RECOLOR_EPS = 8 / 255, 0.3, 0.03
RECOLOR_GRID = (8, 8, 8)  # The default of ReColorAdv's class.
DENSITY = 0.55  # That of the paper's masks on its main CIFAR-10 models.
TEST_IMAGE_COUNTS = {"quick": 4, "book": 1000, "paper": 8000}
CPU_IMAGE_COUNTS = (200, 100)  # The lengths of stored runs that a CPU computed only in part.
MASK_TRAINING = {
    "quick": {"images": 4, "steps": 2, "draws": 1},
    "book": {"images": 2000, "steps": 150},
    "paper": {"images": 5000, "steps": 2000},
}
QUICK_ATTACK: dict[str, Any] = {"steps": 2, "draws": 1}
SHORT_ATTACK: dict[str, Any] = {"steps": 25, "kappa": 1}  # For sweeps over many masks.

TUNING_IMAGE_COUNT = 300
RELATIVE_PENALTIES = (0.3, 0.5, 0.7)
PENALTY_TOLERANCE = 2  # The points of training accuracy that the selected penalty may give up.
PRIORS = (0, 0.01, 0.1, 1)

NO_ROWS = pd.DataFrame(
    columns=["rank", "rank_transfer", "changed", "pixels", "lpips"], dtype=float
).assign(attacked=False, zero_gradient=False, fooled=False, correct=False)


@dataclass(frozen=True)
class Scenario:
    """A model and its images (`base`), under one threat model and budget."""

    base: ExperimentConfig
    defence: str  # A key of DEFENCES; empty for a model that is not the paper's.
    threat: str
    eps: float

    @property
    def data_title(self) -> str:
        title = datasets.TITLES[self.base.family]
        if self.base.family != "mnist":
            return title
        return rf"{title} at $\epsilon$ = {'8/255' if self.eps == EPS else self.eps}"

    @property
    def model_title(self) -> str:
        return DEFENCES.get(self.defence, self.base.model)

    @property
    def title(self) -> str:
        return f"{self.data_title}, {self.model_title}, {THREAT_NAMES[self.threat]}"

    @property
    def budget(self) -> dict[str, Any]:
        """The arguments that `pgd`, `fit_masks` and `uncertainty_attack` share."""
        grid = {"grid": RECOLOR_GRID} if self.threat == "recolor" else {}
        return {"threat": self.threat, "eps": self.eps} | grid

    def get_attack_name(self, mask: str) -> str:
        """Return the key of METHOD_NAMES and of published.csv, such as `unc+delta`."""
        return f"{mask}+{self.threat}" if mask else self.threat

    def get_published(self, item: str, attack: str, metric: str) -> float | None:
        cell = item, self.base.family, attack, f"{self.defence}/{metric}"
        return get_published(*cell, paper="uncertainty") if self.base.k == 1 else None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other fields of `base`."""
        return replace(self, base=self.base.replace(**changes))

    def define_masks(self, **options: Any) -> ExperimentConfig:
        """Define a mask model, with the options of `compute_mask_model` and `images`."""
        options = MASK_TRAINING[self.base.scale] | self.budget | options
        training = self.base.replace(split="train", count=options.pop("images"))
        return training.define("masks", **options)

    def define_attack(
        self, mask: str = "", fit: Mapping[str, Any] | None = None, **options: Any
    ) -> ExperimentConfig:
        """Define `pgd` within `mask`, a key of REGIONS. `fit` is passed to `define_masks`."""
        fit = {"density": DENSITY, **(fit or {})}
        if REGIONS[mask] == "learned":
            options["masks"] = self.define_masks(uncertainty_weight=int(mask == "unc"), **fit)
        elif mask:
            options["density"] = fit["density"]
        return self.define_trial(
            "pgd", region=REGIONS[mask], **self.budget | PAPER_OPTIONS | options
        )

    def define_trial(self, method: str, **options: Any) -> ExperimentConfig:
        options |= QUICK_ATTACK if self.base.scale == "quick" and method != "none" else {}
        return self.base.define("trial", method, **options)

    def measure_attack(
        self, mask: str = "", fit: Mapping[str, Any] | None = None, **options: Any
    ) -> pd.DataFrame:
        return load_trial(self.define_attack(mask, fit, **options))

    def measure_sparse(self, **options: Any) -> pd.DataFrame:
        return load_trial(self.define_trial("sparse", eps=self.eps, **options))

    def define_cell(self, row: str, **options: Any) -> ExperimentConfig:
        """Define a cell of the paper's tables: "none" for clean images, or a key of REGIONS.

        Without `options`, the attack on a defended model also measures transfer, except on
        STL-10, which Table 5 omits.
        """
        if row == "none":
            return self.define_trial("none")
        is_transferred = self.defence in TRANSFER_DEFENCES and self.base.family != "stl10"
        if is_transferred and row != "rand" and not options:
            defences = [TRANSFER_DEFENCES[self.defence]]
            targets = build_scenarios(self.base.scale, self.base.family, defences=defences)
            options = {"transfer": targets[0].base.model if targets else ""}
        return self.define_attack(row, **options)

    def find_cell(self, row: str, **options: Any) -> pd.DataFrame:
        """Return the rows of `define_cell`. Without a GPU they may be fewer, or none at all."""
        config = self.define_cell(row, **options)
        prefixes = (find_results(config.limit(count)) for count in CPU_IMAGE_COUNTS)
        frame = next((f for f in load_on_gpu([config]) or prefixes if f is not None), NO_ROWS)
        return add_outcomes(frame, config.k)

    def find_penalized_cell(self) -> pd.DataFrame:
        """Return `find_cell` for the learned mask at the penalty of `select_penalty`."""
        penalty = select_penalty(sweep_penalties(self.base.scale, self.base.family))
        return self.find_cell("unc", fit={"relative_penalty": penalty}) if penalty else NO_ROWS


def add_outcomes(frame: pd.DataFrame, k: int) -> pd.DataFrame:
    """Add `fooled`, and `correct`: the label stayed in the top k despite a nonzero gradient."""
    fooled = frame["rank"] >= k
    return frame.assign(fooled=fooled, correct=~fooled & ~frame["zero_gradient"])


def limit_budget(frame: pd.DataFrame, column: str, budget: float) -> pd.Series:
    """Return `correct` for `sparse`, if a success whose `column` exceeds `budget` is a failure."""
    return frame.correct | (frame.fooled & (frame[column] > budget))


def pair_rows(*frames: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the rows of the images that all of `frames` have."""
    return [frame[: min(map(len, frames))] for frame in frames]


def estimate_accuracy_gap(first: pd.DataFrame, second: pd.DataFrame) -> Estimate | None:
    """Return `first`'s accuracy minus `second`'s in points, or None if either has no rows."""
    first, second = pair_rows(first, second)
    return estimate_rate_difference(first.correct, second.correct) if len(first) else None


def load_trial(config: ExperimentConfig) -> pd.DataFrame:
    return add_outcomes(load_results(config), config.k)


def build_scenarios(
    scale: str,
    data: str | Sequence[str],
    model: str | None = None,
    k: int | None = None,
    images: int | None = None,
    defences: Sequence[str] = tuple(DEFENCES),
    threats: Sequence[str] = tuple(THREAT_NAMES),
) -> list[Scenario]:
    """Return the paper's models with `defences` under `threats`, for a notebook's parameters.

    MNIST has no colours, so it has delta twice: at the paper's eps, and at the customary one.
    The quick scale omits the Bayesian models of the other data sets, which are costly.
    """
    check_scale(scale)
    scenarios = []
    for family in check_notebook_parameters(data, model, [*MODELS], k=k, images=images):
        names = dict(zip(DEFENCES, MODELS[family], strict=True))
        models = {"": model} if model else {defence: names[defence] for defence in defences}
        budgets = [("delta", EPS)]
        budgets += [("delta", MNIST_EPS) if family == "mnist" else ("recolor", RECOLOR_EPS)]
        for defence, name in models.items():
            is_costly = defence.startswith("bayesian") and family != "mnist"
            if not name or (is_costly and scale == "quick"):
                continue
            is_halved = is_costly and scale == "book"
            base = ExperimentConfig(
                model=zoo.get_model_name(name, scale),
                data=datasets.get_dataset_name(family, scale),
                k=k or 1,
                count=images or TEST_IMAGE_COUNTS[scale] // (2 if is_halved else 1),
                scale=scale,
                tracked=(model, k, images) == (None, None, None),
            )
            scenarios += [Scenario(base, defence, *pair) for pair in budgets if pair[0] in threats]
    return scenarios


@cache
def sweep_penalties(scale: str, family: str) -> dict[float, pd.DataFrame]:
    """Attack the delta-defended model's training images at each relative penalty; 0 is no mask.

    Penalties for which `find_cell` has no rows are omitted.
    """
    *_, scenario = build_scenarios(scale, family, defences=["delta"], threats=["delta"])
    scenario = scenario.replace(split="train", count=min(scenario.base.count, TUNING_IMAGE_COUNT))
    frames = {0.0: scenario.find_cell("", **SHORT_ATTACK)} | {
        penalty: scenario.find_cell("unc", fit={"relative_penalty": penalty}, **SHORT_ATTACK)
        for penalty in RELATIVE_PENALTIES[: 1 if scale == "quick" else None]
    }
    frames = {penalty: frame for penalty, frame in frames.items() if len(frame)}
    return dict(zip(frames, pair_rows(*frames.values()), strict=True))


def select_penalty(sweep: Mapping[float, pd.DataFrame]) -> float | None:
    """Return the largest penalty that costs at most PENALTY_TOLERANCE, or else the smallest."""
    costs = {
        penalty: estimate_rate_difference(frame.correct, sweep[0].correct).value
        for penalty, frame in sweep.items()
        if penalty
    }
    acceptable = [penalty for penalty, cost in costs.items() if cost <= PENALTY_TOLERANCE]
    return max(acceptable, default=min(costs, default=None))


def measure_agreement(scenario: Scenario, prior: float, attacked: bool) -> pd.DataFrame:
    """Compare a LeNet and its surrogate, fitted with `prior`, with the mean-field LeNet."""
    masks = scenario.define_masks(prior=prior, keep_surrogate=True)
    options = (
        scenario.budget | PAPER_OPTIONS | (QUICK_ATTACK if scenario.base.scale == "quick" else {})
    )
    method, options = ("pgd", options) if attacked else ("none", {})
    config = scenario.base.define(
        "agreement", method, masks=masks, bayesian="lenet-bayes", **options
    )
    return load_results(config)


def sweep_priors(scenario: Scenario, attacked: bool) -> dict[float, pd.DataFrame]:
    """Return `measure_agreement` on training images, for each prior."""
    priors = PRIORS[::2] if scenario.base.scale == "quick" else PRIORS
    training = scenario.replace(split="train", count=min(scenario.base.count, TUNING_IMAGE_COUNT))
    return {prior: measure_agreement(training, prior, attacked) for prior in priors}


def select_prior(sweep: Mapping[float, pd.DataFrame]) -> float:
    """Return the prior with the lowest ratio of the surrogate's divergence to the LeNet's."""
    totals = {prior: frame.sum(numeric_only=True) for prior, frame in sweep.items()}
    return min(
        totals, key=lambda p: totals[p].surrogate_divergence / totals[p].deterministic_divergence
    )
