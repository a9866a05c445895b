from dataclasses import replace

import pytest

import topk
from topk.lab.experiments import universal
from topk.lab.paths import ROOT


@pytest.fixture
def base(tmp_path):
    (config,) = universal.build_configs("quick", "convnet", family="cifar10")
    return config.replace(directory=tmp_path)


def test_uap_and_kuap_share_one_stopping_rule():
    base = universal.build_configs("book")[0]
    uap, kuap = (universal.define_fit(base, method).parameters for method in ("uap", "kuap"))
    assert uap == kuap
    assert uap["enough"] == 1


def test_variant_keeps_the_rate_of_each_pass_and_only_the_last_perturbation(base):
    rows = universal.load_fit(base, "uap", 4, passes=2, least_gain=-1, eps=2 / 255)
    assert rows.epoch.tolist() == [1, 2] and rows.levels.isna().tolist() == [True, False]
    perturbation = topk.Perturbation(universal.get_perturbation(rows.iloc[-1]), "convnet", 1)
    result = perturbation.evaluate(
        base.load_model(), base.replace(split="train", count=4).load_data()[0]
    )
    assert rows.training_rate.iloc[-1] == result.success.float().mean()


def test_committed_perturbations_are_the_stored_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(universal, "load_on_gpu", lambda configs: None)
    exported = universal.export_perturbations(tmp_path)
    committed = sorted((ROOT / "perturbations").iterdir())
    assert [path.name for path in committed] == sorted(path.name for path in exported)
    for path in committed:
        expected, actual = map(topk.load_perturbation, (tmp_path / path.name, path))
        assert actual.values.equal(expected.values) and actual.model == expected.model


def test_export_rewrites_only_the_files_that_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(universal, "load_on_gpu", lambda configs: None)
    negated, other_k, *current = universal.export_perturbations(tmp_path)
    first, second = map(topk.load_perturbation, (negated, other_k))
    replace(first, values=-first.values).save(negated)
    replace(second, k=second.k + 1).save(other_k)
    contents = [path.read_bytes() for path in current]
    universal.export_perturbations(tmp_path)
    assert topk.load_perturbation(negated).values.equal(first.values)
    assert topk.load_perturbation(other_k).k == second.k
    assert [path.read_bytes() for path in current] == contents
