import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from topk.lab.data import datasets
from topk.lab.models import perceptual, zoo
from topk.lab.models.checkpoints import read_checkpoint
from topk.lab.models.loader_check import check_loaders


def test_every_loader_reads_its_format():
    check_loaders()


@pytest.mark.parametrize("is_zip_archive", [False, True])
def test_a_checkpoint_cannot_execute_code(tmp_path, is_zip_archive):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    path = tmp_path / "checkpoint.pt"
    torch.save({"model": CreatesDirectory()}, path, _use_new_zipfile_serialization=is_zip_archive)
    with pytest.raises(ValueError, match="not a checkpoint of plain tensors"):
        read_checkpoint(path)
    assert not (tmp_path / "executed").exists()


def test_a_corrupt_checkpoint_is_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPK_DATA", str(tmp_path))
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "resnet20-12fca82f.th").write_bytes(b"truncated")
    with pytest.raises(ValueError, match="wrong SHA-256"):
        zoo.load_model("resnet20")


@pytest.mark.parametrize(
    ("name", "data", "min_accuracy"),
    [
        ("lenet", "mnist", 0.97),
        ("resnet20", "cifar10", 0.88),
        ("resnet32", "cifar10", 0.88),
        ("resnet32-delta", "cifar10", 0.8),
        ("resnet32-stadv", "cifar10", 0.8),
        ("stl", "stl10", 0.7),
        ("stl-pgd", "stl10", 0.45),
    ],
)
def test_models_reach_their_accuracy(name, data, min_accuracy, require_data):
    require_data(data)
    images, labels = datasets.load_dataset(data, "test", 200)
    predictions = zoo.load_model(name)(images.to(zoo.get_device()) / 255).argmax(1).cpu()
    assert (predictions == labels).float().mean() >= min_accuracy


def test_pinned_weights_need_no_download_and_other_weights_are_refused(monkeypatch, network):
    name = "vgg16.tv_in1k"
    monkeypatch.setattr(zoo.models, "load_model", lambda _: zoo.models.NamedModel(network, None))
    assert zoo.get_weights_digest(name) == zoo.PINNED_DIGESTS[name]
    with pytest.raises(ValueError, match="stored results are from"):
        zoo._build_model(name)


def test_each_thread_has_its_own_cached_model():
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(zoo.load_model, "lenet").result()
    assert zoo.load_model("lenet") is zoo.load_model("lenet") is not other


def test_lpips_has_the_shipped_heads_and_the_pretrained_trunk(trained, require_data):
    require_data("imagenet")  # A proxy for a machine on which VGG-16 is worth its download.
    images = trained[1][:2].to(zoo.get_device()) / 255
    assert perceptual.compute_lpips(images, images, "vgg").tolist() == [0, 0]
    metric = perceptual.load_lpips("vgg")
    assert torch.equal(metric.net.slice1[0].weight, perceptual.read_vgg_features()["0.weight"])
    assert all((head.model[1].weight >= 0).all() for head in metric.lins)  # Unlike random heads.
