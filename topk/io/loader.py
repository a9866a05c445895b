"""Streaming images in bounded memory, decoded by background threads while the attack runs."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from threading import Event

import numpy as np
import torch
from torch import Tensor

from topk.core.batching import get_chunk_size
from topk.io.images import MAX_PIXELS, ImageSource, Prepare, UnreadableImageError

THREAD_COUNT = min(8, os.cpu_count() or 1)  # For decoding, and again for encoding.
MAX_CHUNK_BYTES = 2**28

Chunk = tuple[list[ImageSource], Tensor]


def read_images(
    sources: Iterable[ImageSource],
    prepare: Prepare,
    on_error: Callable[[ImageSource, str], object],
    max_pixels: int = MAX_PIXELS,
) -> Iterator[tuple[ImageSource, Tensor]]:
    """Yield the readable images in order, and call `on_error(source, reason)` for the others."""
    pending: deque[tuple[ImageSource, Future[Tensor]]] = deque()
    remaining = iter(sources)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        while True:
            for source in islice(remaining, 2 * THREAD_COUNT - len(pending)):
                # A chunk must not keep the encoded bytes, which can be larger than the tensor.
                future = pool.submit(source.read, prepare, max_pixels)
                pending.append((replace(source, content=b""), future))
            if not pending:
                return
            source, future = pending.popleft()
            try:
                yield source, future.result()
            except UnreadableImageError as error:
                on_error(source, str(error))


def group_chunks(
    images: Iterable[tuple[ImageSource, Tensor]], device: torch.device
) -> Generator[Chunk]:
    """Yield consecutive images of one shape as batches on `device`, of at most the chunk size.

    A background thread consumes `images` one chunk ahead. It makes no CUDA call, which would
    invalidate the capture of a CUDA graph.
    """
    is_closed = Event()

    def collect_chunks() -> Iterator[Chunk]:
        sources: list[ImageSource] = []
        arrays: list[np.ndarray] = []
        for source, image in images:
            if is_closed.is_set():
                return
            limit = min(get_chunk_size(image.shape, device), MAX_CHUNK_BYTES // image.nbytes)
            is_full = len(arrays) >= limit
            if arrays and (is_full or image.shape != arrays[0].shape):
                yield take_chunk(sources, arrays)
            sources.append(source)
            arrays.append(image.numpy())
        if arrays:
            yield take_chunk(sources, arrays)

    def take_chunk(sources: list[ImageSource], arrays: list[np.ndarray]) -> Chunk:
        chunk = sources.copy(), torch.from_numpy(np.array(arrays, order="C"))
        sources.clear()
        arrays.clear()
        return chunk

    chunks = collect_chunks()
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(next, chunks, None)
            while chunk := future.result():
                future = pool.submit(next, chunks, None)
                yield chunk[0], chunk[1].to(device)
        finally:
            is_closed.set()
