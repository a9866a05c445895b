from itertools import pairwise
from math import inf

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

import topk
from topk.core import criteria
from topk.core.geometry import to_unit_range
from topk.lab.models import affine

LABEL_SET = torch.tensor([[True, True] + [False] * 8])
TARGETS = torch.tensor([[7, 2, 5]])
CASES = {
    "label": (criteria.LabelOutOfTopK(3), torch.tensor([0])),
    "label set": (criteria.LabelSetOutOfTopK(3), LABEL_SET),
    "targets": (criteria.TargetsInTopK(4), TARGETS),
    "ordered": (criteria.OrderedTargets(3), TARGETS),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", range(5))
def test_the_projection_solves_its_quadratic_program(name, seed):
    criterion, classes = CASES[name]
    logits = torch.randn(1, 10, generator=torch.Generator().manual_seed(seed))
    upper, is_lower = (rows[0] for rows in criterion.split_classes(logits, classes))
    upper, lower = upper.tolist(), is_lower.nonzero()[:, 0].tolist()
    pairs = [(high, low) for high in upper for low in lower]
    pairs += list(pairwise(upper)) if criterion.is_ordered else []
    normals = np.array([np.eye(10)[high] - np.eye(10)[low] for high, low in pairs])
    # The least-distance problem min |x| subject to normals @ x >= gaps (Lawson and Hanson).
    system = np.vstack([normals.T, 0.3 - normals @ logits[0].numpy()])
    residual = system @ nnls(system, np.eye(11)[10])[0] - np.eye(11)[10]
    change = criterion.project(logits, classes, torch.tensor([0.3]))
    assert change[0].tolist() == pytest.approx(-residual[:10] / residual[10], abs=1e-5)
    assert criterion.compute_difference(logits + change, classes) >= 0.3 - 1e-5


def check_request(logits, request):
    """Return, by sorting, whether each row of `logits` meets the request at k=4."""
    top = logits.topk(4).indices
    if "labels" in request:
        return ~request["labels"].gather(1, top).any(1)
    if request.get("ordered"):
        return (top[:, :3] == TARGETS).all(1)
    return (top[:, :, None] == TARGETS).any(1).all(1)


@pytest.mark.parametrize("attack", ["min_norm", "pgd"])
@pytest.mark.parametrize(("norm", "dtype"), [(2, "float"), (inf, "uint8"), (2, "uint8")])
@pytest.mark.parametrize(
    "request_",
    [
        {"labels": LABEL_SET.expand(5, -1)},
        {"targets": TARGETS},
        {"targets": TARGETS, "ordered": True},
    ],
)
def test_each_criterion_is_met_within_a_mask(trained, attack, norm, dtype, request_):
    model, images = trained[0], trained[1][:5]
    images = images if dtype == "uint8" else images / 255
    mask = torch.arange(32) < 24
    budget = {"eps": 3 if norm == 2 else 24 / 255, "kappa": 0} if attack == "pgd" else {}
    result = getattr(topk, attack)(model, images, k=4, norm=norm, mask=mask, **request_, **budget)
    assert result.success.all() and torch.equal(result.images[..., 24:], images[..., 24:])
    assert check_request(model(to_unit_range(result.images)), request_).all()


@pytest.mark.parametrize("request_", [{}, {"targets": TARGETS, "ordered": True}])
def test_the_margin_is_reached_and_not_exceeded_by_much(trained, request_):
    model, images = trained[0], trained[1][:5] / 255
    result = topk.min_norm(model, images, k=3, margin=2.0, **request_)
    logits = model(result.images)
    best = logits.topk(4).values
    gaps = -best.diff().amax(1) if request_ else best[:, 2] - logits[range(5), result.labels]
    assert result.success.all() and (gaps >= 2).all() and gaps.mean() < 2.2


def test_a_missed_margin_is_a_failure(trained):
    result = topk.pgd(trained[0], trained[1][:3], k=1, margin=1000.0, steps=10)
    assert (result.rank >= 1).all() and not result.success.any()
    assert topk.fooling_rate(result).value == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": [[1, 2, 3]]}, "3 targets do not fit"),
        ({"targets": [[1, 1]]}, "duplicates"),
        ({"targets": [[1, 10]]}, "out of range"),
        ({"targets": [1, 2]}, "must have shape"),
        ({"ordered": True}, "needs targets"),
        ({"margin": -1}, "margin must"),
        ({"labels": torch.arange(10).expand(6, -1) > 0}, "use k <= 1"),
        ({"labels": torch.zeros(6, 10, dtype=torch.bool)}, "is empty"),
        ({"labels": LABEL_SET.expand(6, -1), "targets": [[3]]}, "not both"),
    ],
)
def test_an_impossible_request_names_its_cause(network, images, options, message):
    with pytest.raises(ValueError, match=message):
        topk.min_norm(network, images, k=2, **options)


def test_a_column_of_labels_and_numpy_integers_are_accepted(network, images):
    labels = network.eval()(images).topk(2).indices[:, 1]
    expected = topk.pgd(network, images, labels, k=3, steps=5, seed=1, batch_size=4)
    options = {"k": 3, "steps": 5, "seed": 1, "batch_size": 4}
    result = topk.pgd(
        network, images, labels[:, None], **{n: np.int64(v) for n, v in options.items()}
    )
    assert torch.equal(result.images, expected.images)


@pytest.mark.parametrize("norm", [2, inf])
@pytest.mark.parametrize("name", ["label set", "targets", "ordered"])
def test_min_norm_comes_within_3_percent_of_the_affine_optimum(name, norm):
    found, optimum = [], []
    for family in affine.FAMILIES:
        model, images = affine.generate_interior_problem(family, 8, seed=5)
        options = {"targets": TARGETS.expand(8, -1)[:, : 2 + (name == "ordered")]}
        options["ordered"] = name == "ordered"
        if name == "label set":
            options = {"labels": model(images) >= model(images).topk(2).values[:, 1:]}
        found.append(topk.min_norm(model, images, k=3, norm=norm, **options).distance)
        optimum.append(model.compute_optimum(images, 3, norm, **options))
    assert 1 <= torch.cat(found).sum() / torch.cat(optimum).sum() <= 1.03
