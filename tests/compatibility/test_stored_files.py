"""Files that commit 5293147 (version 0.3.0) saved still open, and its checkpoints resume."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import topk

from .generate_fixtures import FITS, FIXTURES, INTERRUPTED_AFTER_VISITS, load_inputs


def test_perturbation_opens_and_gives_the_same_images():
    _, images = load_inputs()
    perturbation = topk.load_perturbation(FIXTURES / "perturbation.safetensors")
    assert (perturbation.model, perturbation.k, perturbation.eps) == ("convnet", 2, 10 / 255)
    expected = load_file(FIXTURES / "outputs.safetensors")["perturbed"]
    assert torch.equal(perturbation.apply(images), expected)


def test_mask_model_opens_and_gives_the_same_log_odds():
    network, images = load_inputs()
    masks = topk.load_masks(FIXTURES / "masks.safetensors")
    expected = load_file(FIXTURES / "outputs.safetensors")["log_odds"]
    torch.testing.assert_close(masks.log_odds(images), expected, rtol=1e-4, atol=1e-4)
    result = topk.uncertainty_attack(network, images, masks=masks, steps=2)
    assert torch.equal(result.mask, masks(images))
    uncertainty = topk.measure_uncertainty(network, images, surrogate=masks.surrogate)
    assert (uncertainty.predictive_entropy > 0).all()


@pytest.mark.parametrize("method", FITS)
def test_checkpoint_resumes_with_the_same_call(method, tmp_path):
    network, images = load_inputs()
    path, snapshots = shutil.copy(FIXTURES / f"{method}.checkpoint", tmp_path), []
    values = FITS[method](network, images, checkpoint=path, observe=snapshots.append)
    visits_per_step = 2 if method == "universal" else 1
    assert snapshots[0].images == INTERRUPTED_AFTER_VISITS + visits_per_step
    assert snapshots[-1].finished and values.any()
    # The file that the resumed fit wrote is accepted too.
    assert torch.equal(FITS[method](network, images, checkpoint=path, observe=pytest.fail), values)


@pytest.mark.parametrize("method", FITS)
def test_checkpoint_is_refused_for_another_model(method, tmp_path):
    network, images = load_inputs()
    path = shutil.copy(FIXTURES / f"{method}.checkpoint", tmp_path)
    with pytest.raises(ValueError, match="another model"):
        FITS[method](lambda batch: network(batch).flip(1), images, checkpoint=path)
