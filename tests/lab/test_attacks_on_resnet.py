"""Behaviour of the attacks that appears on a deep network, but not on the bundled convnet."""

from importlib import import_module
from math import inf

import topk
from topk.lab.data import datasets
from topk.lab.models import zoo


def test_sparse_changes_fewer_values_with_longer_averaging_at_a_large_eps(
    require_data, monkeypatch
):
    require_data("cifar10")
    model = zoo.load_model("resnet20")
    images = datasets.load_dataset("cifar10", "train", 40)[0].to(zoo.get_device())
    result = topk.sparse(model, images, eps=1)
    monkeypatch.setattr(import_module("topk.attacks.sparse"), "LARGE_EPS", inf)
    control = topk.sparse(model, images, eps=1)
    assert result.success.all() and result.changed.mean() < control.changed.mean()
