"""Adversarial image files that succeed after decoding, resizing and cropping.

The model is wrapped so that its input comes from Pillow's real codec and the real `prepare`, and
its gradient from a linear approximation of both (BPDA; Athalye et al., ICML 2018).
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from topk.attacks.min_norm import min_norm
from topk.core.adapter import Model, compute_logits
from topk.core.geometry import compute_norm, from_unit_range, to_unit_range
from topk.core.result import Result
from topk.core.validation import check_images
from topk.io.images import Prepare

PROBE_LOW, PROBE_HIGH = 40, 215  # Probe levels, with room for a resampling kernel's overshoot.
KERNEL_SUPPORT = 7  # In output pixels. Lanczos, Pillow's widest kernel, spans 6.
MAX_STRIPE_PROBES = 32  # For each axis. A wider kernel is measured with wider stripes.
SEARCH_OVERSAMPLING = 1.5  # A large image is searched at no less than this times the input size.
MAX_APPROXIMATION_ERROR = 0.2  # Relative to the contrast of a prepared test pattern.


@dataclass(frozen=True, repr=False, eq=False)
class FileResult(Result):
    """A `Result` whose `images` are the decoded `files`, and whose `distance` is theirs.

    Attributes:
        files: The bytes of each image's PNG or JPEG file. Write them unchanged.
    """

    files: list[bytes] = field(default_factory=list)


def min_norm_files(
    model: Model,
    images: Tensor,
    labels: Tensor | None = None,
    *,
    k: int,
    prepare: Prepare | None = None,
    jpeg: int | None = None,
    **options: Any,
) -> FileResult:
    """Run `min_norm` so that it succeeds on files that are decoded, resized and cropped.

    An image that `prepare` shrinks threefold or more is perturbed in blocks of pixels, which saves
    time and memory.

    Args:
        model: A module or callable from float images in [0, 1] to logits.
        images: N x C x H x W and uint8, at the resolution of the files; C is 1 or 3.
        labels: As for `min_norm`; by default the model's top-1 on the uncompressed images.
        k: The label must end behind at least this many classes.
        prepare: The model's resize and crop, from a PIL image to a PIL image, such as
            `load_model(name).prepare`. None if the model takes `images` as they are.
        jpeg: A JPEG quality from 1 to 100, or None for PNG.
        **options: Further arguments of `min_norm`, such as `norm`, `targets` and `margin`.

    Returns:
        A `FileResult` with the files and their decoded images. A JPEG's distance includes its
        compression error.
    """
    check_images(images)
    if images.dtype != torch.uint8 or images.shape[1] not in (1, 3):
        raise ValueError(
            f"images must be uint8 with 1 or 3 channels, as in a file, not {images.dtype} with "
            f"{images.shape[1]}"
        )
    if jpeg is not None and (isinstance(jpeg, bool) or jpeg not in range(1, 101)):
        raise ValueError(f"jpeg must be a quality from 1 to 100, not {jpeg!r}")
    if not len(images):
        return FileResult(**vars(min_norm(model, images, labels, k=k, **options)))
    resampling = _Resampling(prepare, images.shape[1:]) if prepare else None
    if labels is None:
        prepared = _map_images(prepare, images) if prepare else images
        labels = compute_logits(model, prepared).argmax(1)
    stride = resampling.stride if resampling and options.get("mask") is None else 1
    classes = {"labels": labels, "targets": options.pop("targets", None)}
    if stride == 1:
        result = min_norm(_FilePipeline(model, resampling, jpeg), images, k=k, **classes | options)
    else:
        results = []
        for image, own_classes in zip(images.split(1), _split_rows(classes, images), strict=True):
            pipeline = _FilePipeline(model, resampling, jpeg, image, stride)
            coarse = min_norm(pipeline, pipeline.subsample(image), k=k, **own_classes | options)
            results.append(replace(coarse, images=pipeline.expand(coarse.images), clean=image))
        columns = (name for name, value in vars(results[0]).items() if isinstance(value, Tensor))
        joined = {name: torch.cat([getattr(r, name) for r in results]) for name in columns}
        result = replace(results[0], **joined | {"clean": images})  # type: ignore[arg-type]

    files = [_encode_image(_to_pil(image), jpeg) for image in result.images.cpu().numpy()]
    decoded = _stack_images(map(_decode_image, files)).to(images.device)
    pairs = zip(decoded.split(1), images.split(1), strict=True)
    norms = torch.cat([compute_norm((a.float() - b) / 255, result.norm) for a, b in pairs])
    distance = norms.where(result.success, result.distance)
    return replace(FileResult(**vars(result)), images=decoded, distance=distance, files=files)


def _split_rows(columns: dict[str, Any], images: Tensor) -> list[dict[str, Any]]:
    """Return the arguments `columns` for each image on its own."""
    tensors = {name: torch.as_tensor(rows) for name, rows in columns.items() if rows is not None}
    if "targets" in tensors and tensors["targets"].shape[:-1] == (1,):  # Shared by all images.
        tensors["targets"] = tensors["targets"].expand(len(images), -1)
    for name, rows in tensors.items():
        if rows.shape[:1] != images.shape[:1]:
            raise ValueError(f"{name} must have a row for each of the {len(images)} images")
    return [{name: rows[i : i + 1] for name, rows in tensors.items()} for i in range(len(images))]


class _FilePipeline(nn.Module):
    """`model` behind the JPEG codec, if `quality` is given, and then `resampling`, if given.

    With `original`, a batch of one image, the input is that image subsampled by `stride`: a change
    to one of its pixels stands for the same change to a block of `stride` x `stride`.
    """

    def __init__(
        self,
        model: Model,
        resampling: "_Resampling | None",
        quality: int | None,
        original: Tensor | None = None,
        stride: int = 1,
    ) -> None:
        super().__init__()
        self.model, self.resampling, self.quality = model, resampling, quality
        self.original, self.stride = original, stride

    def forward(self, images: Tensor) -> Any:
        pixels = self.expand(from_unit_range(images.detach().float().clamp(0, 1), torch.uint8))
        exact = to_unit_range(_map_images(self.read_back, pixels)).to(images)
        if not images.requires_grad:
            return self.model(exact)
        if self.resampling:
            images = self.resampling.approximate(images, self.stride)
        return self.model(exact + (images - images.detach()))

    def subsample(self, images: Tensor) -> Tensor:
        return images[..., :: self.stride, :: self.stride].contiguous()

    def expand(self, pixels: Tensor) -> Tensor:
        """Return the uint8 images at full resolution that the subsampled `pixels` stand for."""
        if self.original is None:
            return pixels
        change = pixels.to(self.original.device).short() - self.subsample(self.original)
        change = change.repeat_interleave(self.stride, 3).repeat_interleave(self.stride, 2)
        height, width = self.original.shape[2:]
        return change[..., :height, :width].add_(self.original).clamp_(0, 255).byte()

    def read_back(self, image: Image.Image) -> Image.Image:
        if self.quality:  # PNG is lossless.
            image = _decode_image(_encode_image(image, self.quality))
        return self.resampling.prepare(image) if self.resampling else image


class _Resampling:
    """An opaque resize and crop, identified as a linear map along each axis by probe images."""

    def __init__(self, prepare: Prepare, shape: torch.Size) -> None:
        self.prepare, self.shape = prepare, shape
        identity = torch.eye(shape[0])[:, :, None, None]
        self.background = self.measure_response(torch.zeros(()), 0)
        responses = torch.stack([self.measure_response(unit) for unit in identity])
        # Padding does not respond, so each axis is read on the line through the centre.
        self.centre = responses.shape[2] // 2, responses.shape[3] // 2
        self.channels = responses[:, :, self.centre[0], self.centre[1]].T
        (self.rows, self.columns), scales = zip(*map(self.identify_axis, (1, 2)), strict=True)
        self.stride = max(1, int(min(scales) / SEARCH_OVERSAMPLING))

        generator = torch.Generator().manual_seed(0)
        pattern = torch.rand(1, shape[0], 16, 16, generator=generator)
        pattern = F.interpolate(pattern, shape[1:])[0]
        expected = self.measure_response(pattern)
        error = (self.approximate(pattern[None])[0] - expected).std()
        if not error <= MAX_APPROXIMATION_ERROR * expected.std():
            raise ValueError(
                "prepare must be a deterministic resize, crop or padding: move any other "
                "transform into the model, where it has a gradient"
            )

    def measure_response(self, pattern: Tensor, offset: Tensor | int | None = None) -> Tensor:
        """Return the change in the prepared image that `pattern`, in [0, 1], causes."""
        probe = (PROBE_LOW + (PROBE_HIGH - PROBE_LOW) * pattern).round().byte()
        output = _map_images(self.prepare, probe.expand(self.shape)[None])[0]
        level = output / (PROBE_HIGH - PROBE_LOW)
        return level - (self.background if offset is None else offset)

    def identify_axis(self, axis: int) -> tuple[Tensor, float]:
        """Return the matrix of `axis` (output length x input length), and its downscaling."""
        index = torch.arange(self.shape[axis])

        def measure_line(profile: Tensor) -> Tensor:
            response = self.measure_response(profile[:, None] if axis == 1 else profile).mean(0)
            return response[:, self.centre[1]] if axis == 1 else response[self.centre[0]]

        # A ramp locates each kernel. Stripes one kernel apart then give all weights at once.
        position = measure_line(index / len(index)) * len(index)
        scale = max(1, float(position.max() - position.min()) / len(position))
        support = KERNEL_SUPPORT * scale + 2 * len(index) / (PROBE_HIGH - PROBE_LOW)
        width = math.ceil(support / MAX_STRIPE_PROBES)
        probe_count = math.ceil(support / width)
        phase = index // width % probe_count
        weights = torch.stack([measure_line(phase == i) for i in range(probe_count)], 1)
        is_near = (index - position[:, None]).abs() < width * probe_count / 2
        return weights[:, phase] * is_near / width, scale

    def approximate(self, images: Tensor, stride: int = 1) -> Tensor:
        """Apply the linear map to `images`, each of whose pixels fills a block of `stride`."""
        rows, columns = (
            F.pad(matrix, (0, -matrix.shape[1] % stride)).unflatten(1, (-1, stride)).sum(2)
            for matrix in (self.rows, self.columns)
        )
        resized = rows.to(images) @ images @ columns.T.to(images)
        return torch.einsum("oc,nchw->nohw", self.channels.to(images), resized)


def _encode_image(image: Image.Image, quality: int | None) -> bytes:
    buffer = BytesIO()
    if quality:
        image.save(buffer, "jpeg", quality=int(quality))
    else:
        image.save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def _decode_image(file: bytes) -> Image.Image:
    return Image.open(BytesIO(file), formats=["JPEG", "PNG"])


def _map_images(function: Callable[[Image.Image], Image.Image], images: Tensor) -> Tensor:
    outputs = (function(_to_pil(image)) for image in images.cpu().numpy())
    return _stack_images(outputs).to(images.device)


def _to_pil(image: np.ndarray) -> Image.Image:
    bands = [Image.fromarray(np.ascontiguousarray(band)) for band in image]
    return Image.merge("RGB", bands) if len(bands) == 3 else bands[0]


def _stack_images(images: Iterable[Image.Image]) -> Tensor:
    arrays = []
    for image in images:
        if not isinstance(image, Image.Image):
            raise ValueError(f"prepare must return a PIL image, not {type(image).__name__}")
        arrays.append(np.atleast_3d(np.asarray(image)))
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).contiguous()
