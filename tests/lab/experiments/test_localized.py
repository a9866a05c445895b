"""The experiments on localized attacks, and the rules that select their settings."""

import pandas as pd
import pytest
import torch
from torch import nn

from topk.lab.experiments import localized, localized_peers, regions, revisions, scenarios
from topk.lab.experiments.cache import load_results


def build_scenario(family, directory, threat="delta"):
    *_, last = scenarios.build_scenarios("quick", family, defences=["undefended"], threats=[threat])
    return last.replace(directory=directory)


def test_baseline_masks_have_their_density_and_do_not_depend_on_the_batch(trained):
    model, images = trained
    scores = regions.compute_random_scores(images)
    assert regions.select_highest(scores, 0.25).sum((1, 2, 3)).tolist() == [768] * len(images)
    assert torch.equal(regions.compute_random_scores(images[5:]), scores[5:])

    inputs = (images / 255).requires_grad_()
    values, classes = model(inputs).topk(2)
    expected = torch.autograd.grad(values.diff().sum(), inputs)[0].abs()
    mask = regions.select_highest(
        regions.compute_saliency_scores(model, images / 255, classes[:, 0], 1), 0.3
    )
    assert expected[mask].mean() > 3 * expected[~mask].mean()


@pytest.mark.parametrize("threat", ["delta", "recolor"])
def test_a_trial_fits_its_mask_model_once_and_stays_within_it(tmp_path, threat):
    scenario, fit = build_scenario("cifar10", tmp_path, threat), {"density": 0.4}
    learned = scenario.measure_attack("unc", fit, transfer="convnet-linf-4")
    random = scenario.measure_attack("rand", fit)
    scenario.measure_attack("unc", fit, kappa=1)
    assert learned.changed[learned.attacked].mean() == pytest.approx(0.4, abs=0.2)
    assert random.changed.max() == pytest.approx(0.4, abs=0.01)
    assert learned.rank_transfer.between(0, 9).all()
    assert len(list(tmp_path.glob("masks/*"))) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the values are from the CPU's generator")
def test_the_mask_fit_has_not_drifted(tmp_path):
    """The densities on strokes and on the background, at a set density and at a fixed penalty."""
    expected = {1: [0.88, 0.15, 1.0, 0.24]}.get(revisions.get_revision("masks"))
    scenario, actual = build_scenario("mnist", tmp_path), []
    images = scenario.base.load_data()[0]
    for fit in {"density": 0.3}, {"relative_penalty": 0.5}:
        masks = localized.load_mask_model(scenario.define_masks(images=16, steps=10, **fit))
        actual += [masks(images)[part].float().mean().item() for part in (images > 0, images == 0)]
    assert actual == pytest.approx(expected, abs=0.05), (
        'raise REVISIONS["masks"] in topk/lab/experiments/revisions.py, and add the new values'
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU computes every cell")
def test_without_a_gpu_a_cell_has_the_stored_rows_or_none(tmp_path, monkeypatch):
    scenario = build_scenario("mnist", tmp_path).replace(scale="book", count=8)
    monkeypatch.setattr(scenarios, "CPU_IMAGE_COUNTS", (4, 2))
    empty = scenario.find_cell("none")
    load_results(scenario.define_cell("none").limit(3))
    partial = scenario.find_cell("none")
    assert (len(empty), len(partial)) == (0, 2)
    assert scenarios.estimate_accuracy_gap(partial, empty) is None


def test_the_attack_gain_of_a_linear_model_is_exact():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torch.full((3, 3, 2, 2), 0.5)
    options = {"threat": "delta", "eps": 0.1, "grid": (8, 8, 8), "draws": 1}
    actual = localized.estimate_attack_gain(model, images, torch.zeros(3).long(), 1, options)
    assert actual == pytest.approx(0.1 * model[1].weight.diff(dim=0).abs().sum().item(), rel=1e-4)


def test_the_relative_penalty_scales_the_penalty_and_sets_no_density(tmp_path):
    scenario = build_scenario("cifar10", tmp_path)
    low, high = ({"relative_penalty": value, "steps": 15} for value in (0.01, 10))
    penalties = [load_results(scenario.define_masks(**fit)).penalty[0] for fit in (low, high)]
    assert penalties[1] == pytest.approx(1000 * penalties[0]) and penalties[0] > 0
    dense, sparse = (scenario.measure_attack("unc", fit).changed.max() for fit in (low, high))
    assert dense > 0.6 and sparse < 0.1


@pytest.mark.parametrize(
    ("counts", "expected"), [((50, 51, 60), 0.5), ((50, 52, 53), 0.5), ((55, 56, 60), 0.3)]
)
def test_the_selected_penalty_is_the_largest_within_the_tolerance(counts, expected):
    sweep = {
        penalty: pd.DataFrame({"correct": [True] * count + [False] * (100 - count)})
        for penalty, count in zip((0, 0.3, 0.5, 0.7), (50, *counts), strict=True)
    }
    assert scenarios.select_penalty(sweep) == expected
    assert scenarios.select_penalty({0: sweep[0]}) is None


def test_the_selected_prior_has_the_lowest_ratio_of_divergences():
    sweep = {
        prior: pd.DataFrame({"surrogate_divergence": [ours], "deterministic_divergence": [plain]})
        for prior, ours, plain in [(0, 1, 1), (0.1, 2, 4), (1, 3, 4)]
    }
    assert scenarios.select_prior(sweep) == 0.1


def test_a_zero_gradient_is_correct_at_no_budget():
    columns = {"rank": [0, 0, 1, 1], "zero_gradient": [False, True, False, False]}
    frame = scenarios.add_outcomes(pd.DataFrame(columns | {"pixels": [1, 1, 0.25, 0.5]}), k=1)
    assert frame.correct.tolist() == [True, False, False, False]
    assert scenarios.limit_budget(frame, "pixels", 0.25).tolist() == [True, False, False, True]


def test_only_the_surrogate_and_the_mean_field_model_have_uncertainty(tmp_path):
    scenario = build_scenario("mnist", tmp_path)
    clean, attacked = (scenarios.measure_agreement(scenario, 0.1, flag) for flag in (False, True))
    assert (clean.deterministic_information == 0).all()
    assert clean.surrogate_information.sum() > 0 and clean.mean_field_information.sum() > 0
    assert attacked.deterministic_divergence.mean() > clean.deterministic_divergence.mean()


def test_apgd_fools_an_undefended_model(tmp_path):
    base = localized_peers.build_benchmark_scenarios("quick")[0].base.replace(directory=tmp_path)
    rows = load_results(base.define("apgd_trial", steps=10))
    assert (rows["rank"] > 0).all() and (rows.seconds > 0).all()


def test_the_book_scale_has_every_published_column():
    actual = scenarios.build_scenarios("quick", "mnist") + scenarios.build_scenarios(
        "book", "cifar10"
    )
    assert len(actual) == 20
    assert all(s.get_published("table-1", s.threat, "accuracy_percent") is not None for s in actual)
