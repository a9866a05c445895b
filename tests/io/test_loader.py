from contextlib import closing
from threading import Event

import pytest
import torch

from topk.io import loader
from topk.io.images import SAMPLES, ImageSource

CPU = torch.device("cpu")
TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def limit_chunk_size(monkeypatch):
    monkeypatch.setattr(loader, "get_chunk_size", lambda *_: 3)


def generate_pairs(sizes):
    for index, size in enumerate(sizes):
        yield ImageSource(index, "", "", b""), torch.full((3, size, size), index, dtype=torch.uint8)


def test_images_keep_their_order_and_errors_are_reported():
    encoded, errors = (SAMPLES / "cat.jpg").read_bytes(), []
    sources = (ImageSource(i, "", "", encoded if i % 7 else b"text") for i in range(20))
    images = loader.read_images(sources, lambda i: i.reduce(8), lambda s, _: errors.append(s.index))
    assert [source.index for source, _ in images] == [i for i in range(20) if i % 7]
    assert errors == [0, 7, 14]


def test_chunks_are_limited_by_shape_count_and_bytes(monkeypatch):
    monkeypatch.setattr(loader, "MAX_CHUNK_BYTES", 200)
    chunks = list(loader.group_chunks(generate_pairs([2, 2, 2, 2, 3, 8, 8, 9]), CPU))
    expected = [[0, 1, 2], [3], [4], [5], [6], [7]]
    assert [[source.index for source in sources] for sources, _ in chunks] == expected
    assert [images[:, 0, 0, 0].tolist() for _, images in chunks] == expected


def test_exactly_one_chunk_is_read_ahead():
    indices, is_prefetched = [], Event()

    def record_pairs():
        for source, image in generate_pairs([2] * 100):
            indices.append(source.index)
            if source.index == 6:  # The image that ends the second chunk.
                is_prefetched.set()
            yield source, image

    with closing(loader.group_chunks(record_pairs(), CPU)) as chunks:
        next(chunks)
        assert is_prefetched.wait(TIMEOUT_SECONDS)
    assert indices == list(range(7))
