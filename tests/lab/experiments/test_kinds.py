"""Each built-in kind of experiment computes what the library computes."""

from math import inf
from unittest.mock import Mock

import pytest
import torch

import topk
from topk.core.ranking import compute_ranks
from topk.lab import store
from topk.lab.experiments import attacks, universal
from topk.lab.experiments.cache import load_results
from topk.lab.experiments.config import ExperimentConfig


@pytest.fixture
def base(tmp_path):
    return ExperimentConfig(
        model="convnet", data="cifar10-tiny", k=3, count=4, scale="quick", directory=tmp_path
    )


def test_attack_rows_hold_the_distances_of_the_library_call(base, trained):
    model, images = trained
    rows = attacks.measure_attack(base, "kfool")
    expected = topk.kfool(model, images[:4] / 255, k=3).distance
    assert rows.l2.tolist() == pytest.approx(expected.tolist(), rel=0.02)
    assert rows.fooled.all() and not rows.robust.any()


def test_a_perturbation_below_half_a_level_does_not_survive_quantization(base):
    rows = attacks.measure_attack(base.replace(k=1, count=20), "fgsm", inf, eps=0.4 / 255)
    assert rows["rank"].any() and not rows.rank_png.any()


def test_an_interrupted_fit_resumes_with_all_of_its_snapshots(base, trained, monkeypatch):
    options = {"passes": 3, "least_gain": -1, "inner_steps": 1}
    config = universal.define_fit(base, "kuap", 6, **options)
    is_kept = universal._is_snapshot_kept
    provenance = store.get_provenance() | {"device": "first device"}

    def interrupt_second_pass(method, snapshot):
        if snapshot.images == 9:
            raise KeyboardInterrupt
        return is_kept(method, snapshot)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(universal, "_is_snapshot_kept", interrupt_second_pass)
        patch.setattr(store, "get_provenance", lambda: provenance)
        load_results(config)
    assert len(list(base.directory.glob("checkpoints/*"))) == 2
    rows = load_results(config)
    expected = topk.kuap(trained[0], trained[1][:6], k=3, **options)
    assert rows.images.tolist() == [6, 12, 18]
    assert (rows.device == "first device").tolist() == [True, False, False]
    assert torch.equal(universal.get_perturbation(rows.iloc[-1]), expected)
    assert not list(base.directory.glob("checkpoints/*"))
    limited = universal.define_fit(base, "kuap", 6, max_visits=8, **options)
    assert load_results(limited).images.tolist() == [6, 8]


def test_a_resumed_fit_measures_only_the_missing_training_rates(base, monkeypatch):
    config = universal.define_fit(base, "kuap", 6, passes=3, least_gain=-1, inner_steps=1)
    measure_rate = Mock(side_effect=[0.1, KeyboardInterrupt, 0.2, 0.3])
    monkeypatch.setattr(universal, "_measure_rate", measure_rate)
    with pytest.raises(KeyboardInterrupt):
        load_results(config)
    assert load_results(config).training_rate.tolist() == [0.1, 0.2, 0.3]


def test_ranks_are_of_the_clean_top_1_on_8_bit_images(base, trained):
    model, images = trained
    levels = 20 * torch.randint(2, (3, 32, 32), generator=torch.Generator().manual_seed(0)) - 10
    rows = universal.measure_ranks(base.replace(count=20), levels / 255)
    perturbed = (images + levels).clamp(0, 255)
    expected = compute_ranks(model(perturbed / 255), model(images / 255).argmax(1))
    assert rows["rank"].tolist() == expected.tolist() and expected.any()
