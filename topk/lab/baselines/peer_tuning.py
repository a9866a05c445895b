"""Coordinate search for a peer's options, from initial values that follow the problem's scale."""

import math
from collections.abc import Callable
from typing import Any

Options = dict[str, Any]

_SCALES = tuple(float(f"{digit}e{power}") for power in range(-4, 4) for digit in (1, 2, 5))
_SEARCH_VALUES: dict[str, tuple[float, ...]] = {
    "step_size": _SCALES,
    "initial_norm": _SCALES,
    "initial_eps": _SCALES,
    "dual_ratio": _SCALES,
    "dual_step_size": (0.03, 0.1, 0.3, 1),
    "gamma": (0.005, 0.01, 0.02, 0.05, 0.1, 0.3, 0.5, 0.7),
    "alpha": (0.1, 0.3, 0.5, 0.7, 0.9),
    "rounds": (2, 3, 4, 5, 7, 10),
}


def get_initial_options(method: str, steps: int, distance: float, l2_distance: float) -> Options:
    """Return where the search starts, with the most sensitive option first.

    `distance` is a rough mean distance to the decision boundary in the attack's norm, and
    `l2_distance` the L2 norm of such a perturbation. The factors are near the best ones for
    ResNet-20 on CIFAR-10 training images.
    """
    candidates: dict[str, Options] = {
        "ddn": {"gamma": max(0.02, 2 / steps), "initial_norm": distance},
        "fmn": {"step_size": 1.5 * l2_distance, "gamma": 0.3},
        "alma": {"initial_norm": max(0.25, 10 / steps) * distance, "alpha": 0.3 + steps / 2500},
        "pdpgd": {"dual_ratio": 0.3 / distance, "step_size": 0.1, "dual_step_size": 0.1},
        "minimal_apgd": {"initial_eps": 3 * distance, "rounds": max(2, math.log2(steps) - 2)},
    }
    return {
        name: min(_SEARCH_VALUES[name], key=lambda option: abs(math.log(option / value)))
        for name, value in candidates[method].items()
    }


def search_options(
    compute_cost: Callable[[Options], Any], initial: Options, max_trials: int
) -> Options:
    """Move each option in turn along its values while the cost falls; return the best options.

    `compute_cost` is called at most `max_trials` times.
    """
    best, best_cost, trial_count = initial, compute_cost(initial), 1
    for name, initial_value in initial.items():
        values = _SEARCH_VALUES[name]
        index = values.index(initial_value)
        for candidates in values[index + 1 :], values[:index][::-1]:
            for value in candidates:
                if trial_count == max_trials:
                    return best
                cost, trial_count = compute_cost(best | {name: value}), trial_count + 1
                if not cost < best_cost:
                    break
                best, best_cost = best | {name: value}, cost
            if best[name] != initial_value:
                break
    return best
