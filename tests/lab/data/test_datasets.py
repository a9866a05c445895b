import pytest
import torch
from PIL import Image

from topk.lab.data import datasets


def test_the_papers_split_is_balanced_and_disjoint():
    examples = [(Image.new("L", (1, 1), i), i // 12) for i in range(36)]
    train, test = (list(datasets._split_by_class(iter(examples), s)) for s in ("train", "test"))
    assert (len(train), len(test)) == (30, 6)
    assert sorted(label for _, label in train[:6]) == [0, 0, 1, 1, 2, 2]
    assert len({image.getpixel((0, 0)) for image, _ in train + test}) == 36


def test_each_image_is_decoded_once_and_in_order(tmp_path, monkeypatch):
    expected = datasets.load_dataset("mnist-tiny", "test")
    monkeypatch.setenv("TOPK_DATA", str(tmp_path))  # Starts a new cache entry.
    decode_image, calls = datasets._decode_image, []
    monkeypatch.setattr(datasets, "_decode_image", lambda *a: calls.append(a) or decode_image(*a))
    for count in 3, 7, 5, None:
        loaded = datasets.load_dataset("mnist-tiny", "test", count)
        assert all(map(torch.equal, loaded, (tensor[:count] for tensor in expected)))
    assert len(calls) == 20
    with pytest.raises(ValueError, match="has 20 test images, fewer than the 21"):
        datasets.load_dataset("mnist-tiny", "test", 21)


def test_the_stl10_stand_in_has_its_shape_and_class_indices():
    images, labels = datasets.load_dataset("stl10-tiny", "test", 5)
    assert images.shape[1:] == datasets.get_image_shape("stl10")
    assert labels.tolist() == [3, 8, 8, 0, 2]  # Cat, ship, ship, airplane, car; no frogs.
