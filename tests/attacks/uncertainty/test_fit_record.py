from copy import deepcopy

import pytest
import torch
from torch import nn

import topk
from topk.io import container

SETTINGS = {"k": 2, "eps": 0.1, "threat": "recolor", "grid": (4, 4, 4)}


@pytest.fixture
def path(network, images, tmp_path):
    topk.fit_masks(network, images, steps=1, **SETTINGS).save(tmp_path / "masks")
    return tmp_path / "masks"


def retrain(network):
    other = deepcopy(network)
    other[-1].reset_parameters()
    return other


@pytest.mark.parametrize(
    ("name", "value"), [("k", 1), ("eps", 0.2), ("threat", "delta"), ("grid", (4, 4, 5))]
)
def test_other_settings_are_refused(network, images, path, name, value):
    with pytest.raises(ValueError, match=f"fitted for {name}="):
        topk.uncertainty_attack(
            network, images, masks=topk.load_masks(path), **SETTINGS | {name: value}
        )


def test_only_a_model_that_computes_the_same_logits_is_accepted(network, images, path):
    masks = topk.load_masks(path)
    wrapped = nn.Sequential(deepcopy(network))
    result = topk.uncertainty_attack(wrapped, images, masks=masks, steps=1, **SETTINGS)
    assert torch.equal(result.mask, masks(images)) and masks.fit_record.shape == [6, 3, 8, 8]
    for other in retrain(network), nn.Sequential(network, nn.Linear(10, 5)), nn.Linear(5, 5):
        with pytest.raises(ValueError, match="different model"):
            topk.uncertainty_attack(other, images, masks=masks, **SETTINGS)
        with pytest.raises(ValueError, match="different model"):
            topk.measure_uncertainty(other, images, surrogate=masks.surrogate)


def test_a_stochastic_model_is_recognized_under_another_random_stream(network, images):
    model = topk.MCDropout(network.eval())
    masks = topk.fit_masks(model, images, steps=1)

    def run_with_other_samples(x):  # As on another device, whose generator differs.
        torch.rand(1)
        return model(x)

    result = topk.uncertainty_attack(run_with_other_samples, images, masks=masks, steps=1)
    assert torch.equal(result.mask, masks(images))
    with pytest.raises(ValueError, match="different model"):
        topk.uncertainty_attack(topk.MCDropout(retrain(network)), images, masks=masks)


def test_a_file_without_a_record_is_used_unchecked(network, images, path):
    expected = topk.load_masks(path)(images)
    tensors, metadata = container.load_tensors(path, "mask model")
    del metadata["fit"]
    container.save_tensors(path, "mask model", tensors, metadata)
    masks = topk.load_masks(path)
    result = topk.uncertainty_attack(network, images, masks=masks, steps=1)
    assert masks.fit_record is None and torch.equal(result.mask, expected)
    with pytest.raises(ValueError, match="fitted on 128 features"):
        other = nn.Sequential(nn.Flatten(), nn.Linear(192, 10))
        topk.measure_uncertainty(other, images, surrogate=masks.surrogate)
