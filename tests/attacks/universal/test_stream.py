from unittest.mock import Mock

import pytest
import torch

from topk.attacks.universal import stream
from topk.core.adapter import open_adapter
from topk.core.distributed import ProcessGroup


@pytest.fixture
def data(network, images):
    with open_adapter(network, images[:1]) as adapter:
        yield stream.TrainingData(stream.ImageStream(images, 0), adapter, ProcessGroup())


def test_prefetched_tensor_is_neither_hashed_nor_labelled_again(data, network, monkeypatch):
    data.prefetch_labels(100)
    monkeypatch.setattr(stream, "hash_image", Mock(side_effect=AssertionError))
    monkeypatch.setattr(data, "compute_logits", Mock(side_effect=AssertionError))
    ((images, labels),) = data.read_batches(epoch=1)
    assert torch.equal(labels, network(images).argmax(1))


@pytest.mark.parametrize(("skip", "sizes"), [(1, [3, 2]), (4, [2]), (5, [1]), (6, [])])
def test_skipping_keeps_the_batch_boundaries(data, skip, sizes):
    ((expected, _),) = data.read_batches(0)
    batches = [images for images, _ in data.read_batches(0, skip, batch_size=4)]
    assert [len(batch) for batch in batches] == sizes
    assert torch.equal(torch.cat([expected[:skip], *batches]), expected)
