from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.datasets import STL10

from topk.lab import training
from topk.lab.data import datasets
from topk.lab.models import bayesian, recipes, zoo
from topk.lab.models.recipes import RECIPES
from topk.lab.paths import MissingData


@pytest.mark.parametrize("name", ["lenet-bayes", "lenet-stadv", "convnet-l2-0.1", "convnet-linf-1"])
def test_recipes_learn(name, tmp_path):
    recipe = replace(RECIPES[name], epochs=60)
    recipe = replace(recipe, prior=recipe.prior / 3000)  # The book's weight for each image.
    images, labels = datasets.load_dataset(f"{recipe.data}-tiny", "train")
    model = training.train_model(recipe, images, labels, tmp_path).cpu()
    assert (model(images / 255).argmax(1) == labels).float().mean() > 0.6


def test_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    recipe = replace(RECIPES["lenet-bayes-pgd"], epochs=5, steps=1)
    examples = datasets.load_dataset("mnist-tiny", "train")
    expected = training.train_model(recipe, *examples, tmp_path).state_dict()
    augment_batch, epochs = training._augment_batch, []

    def interrupt_third_epoch(*arguments):
        epochs.append(len(epochs))
        if len(epochs) == 3:
            raise KeyboardInterrupt
        return augment_batch(*arguments)

    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(training, "_augment_batch", interrupt_third_epoch)
    with pytest.raises(KeyboardInterrupt):
        training.train_model(recipe, *examples, tmp_path)
    resumed = training.train_model(recipe, *examples, tmp_path).state_dict()
    assert len(epochs) == 3 + 3
    torch.testing.assert_close(resumed, expected, atol=1e-3, rtol=0)
    assert not list(tmp_path.iterdir())


def test_a_mean_field_layer_draws_from_its_gaussians():
    layer = bayesian.convert_to_mean_field(torch.nn.Linear(100, 100))
    weight = layer.parametrizations.weight
    assert (layer.weight - weight.original).std().item() == pytest.approx(0.01, rel=0.05)
    with torch.no_grad():
        weight.original.fill_(bayesian.PRIOR_SIGMA)
        weight[0].log_sigma.fill_(np.log(bayesian.PRIOR_SIGMA))
    assert bayesian.compute_kl_divergence(layer).item() == pytest.approx(100 * 100 / 2, rel=1e-3)


def test_stl10_from_torchvisions_files_to_a_loaded_model(tmp_path, monkeypatch):
    directory = tmp_path / "topk" / STL10.base_folder
    directory.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(4, 3, 96, 96), dtype=np.uint8)
    for split in "train", "test":  # Column-major, with classes from 1.
        pixels.swapaxes(2, 3).tofile(directory / f"{split}_X.bin")
        np.arange(1, 5, dtype=np.uint8).tofile(directory / f"{split}_y.bin")
    monkeypatch.setattr(STL10, "_check_integrity", lambda _: True)
    for variable in "XDG_CACHE_HOME", "TOPK_DATA":
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(recipes, "ROOT", tmp_path)
    images = datasets.load_dataset("stl10", "test")[0]
    assert torch.equal(images, torch.from_numpy(pixels))

    name = "stl-adv-bnn"
    with pytest.raises(MissingData, match=f"training {name}"):
        zoo.load_model(name)
    monkeypatch.setitem(RECIPES, name, replace(RECIPES[name], images=4, epochs=4, steps=1))
    assert training.retrain_model(name)["test_images"] == 4
    assert recipes.get_weights_path(name).stat().st_size < 2e6
    assert zoo.load_model(name)(images.to(zoo.get_device()) / 255).isfinite().all()
