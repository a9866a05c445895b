import math
from inspect import signature

import pytest

from topk.lab.baselines.peer_tuning import get_initial_options, search_options
from topk.lab.baselines.registry import PEER_METHODS

INITIAL = {"step_size": 1.0, "gamma": 0.05}


def compute_cost(options):
    return abs(math.log(options["step_size"] / 0.1)) + abs(options["gamma"] - 0.5)


def test_the_search_moves_each_option_in_either_direction():
    assert search_options(compute_cost, INITIAL, 20) == {"step_size": 0.1, "gamma": 0.5}


def test_the_search_stops_after_max_trials_with_the_best_so_far():
    trials = []
    best = search_options(lambda o: trials.append(o) or compute_cost(o), INITIAL, 3)
    assert len(trials) == 3 and best == {"step_size": 0.5, "gamma": 0.05}


@pytest.mark.parametrize("method", PEER_METHODS)
def test_initial_options_are_parameters_of_the_peer_and_follow_the_distance(method):
    small, large = (get_initial_options(method, 500, d, d) for d in (0.01, 1))
    assert set(small) <= set(signature(PEER_METHODS[method]).parameters) and small != large
