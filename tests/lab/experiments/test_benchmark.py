import json

import pandas as pd
import pytest

from topk.lab import store
from topk.lab.experiments import benchmark
from topk.lab.experiments.config import ExperimentConfig


def create_run(fooled, distance):
    return benchmark.Run("", {}, pd.DataFrame({"fooled": fooled, "distance": distance}, range(4)))


def test_the_best_peer_has_the_smallest_norm_of_those_that_mostly_succeed():
    peers = [
        create_run([True, False, False, False], 0.5),
        create_run(False, 0.0),
        create_run(True, 3.0),
        create_run([True, True, True, False], 2.0),
    ]
    assert benchmark.select_best_peer(create_run(True, 1.0), peers) is peers[3]


def test_a_peer_runs_with_its_best_trial_on_training_images(tmp_path):
    base = ExperimentConfig(
        model="convnet", data="cifar10-tiny", k=4, count=2, scale="quick", directory=tmp_path
    )
    (peer,) = benchmark.Comparison(base, benchmark.L2, 3, (30,)).run_peers(30)
    config, trials = store.read(next(tmp_path.glob("peer_tuning/*")))
    assert (config.split, config.k, len(trials)) == ("train", 3, 2)
    _, _, best = min(zip(trials.failure_rate, trials.distance, trials.options, strict=True))
    assert peer.options == json.loads(best) | {"steps": 30, "library": "foolbox"}
    assert peer.rows.gradients.tolist() == [30, 30]


@pytest.mark.parametrize(("scale", "count", "curve_count"), [("book", 21, 4), ("paper", 24, 24)])
def test_the_grid_has_enough_images_and_every_budget(scale, count, curve_count):
    comparisons = benchmark.build_comparisons(scale, ["cifar10", "imagenet"])
    assert len({comparison.title for comparison in comparisons}) == count
    assert all(c.base.count >= 32 and c.budgets[-1] == 500 for c in comparisons)
    assert sum(comparison.budgets[0] == 20 for comparison in comparisons) == curve_count


def test_the_archive_gives_the_ratios_that_version_0_3_0_reported():
    ratios = {o.title: o.estimate_ratio().value for o in benchmark.load_archived_outcomes()}
    assert len(ratios) == 21 and sum(ratio <= 1 for ratio in ratios.values()) == 5
    assert ratios["ResNet-18, $k$=20, $L_2$"] == pytest.approx(1.082, abs=5e-4)
