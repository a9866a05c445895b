"""Input checks. Each error names the cause and the fix."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from topk.core.geometry import eps_to_levels

MAX_SIDE = 8192  # An attack holds a dozen float copies of an image: 10 GB at this size.


class InputShapeError(ValueError):
    """The model fails on images of the given size or number of channels."""


def is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_images(images: Any) -> None:
    if not isinstance(images, Tensor):
        raise ValueError(
            f"images must be a torch.Tensor, not {type(images).__name__}: use torch.as_tensor "
            "for arrays and topk.load_photos for files"
        )
    shape = tuple(images.shape)
    if images.ndim != 4 or 0 in shape[1:]:
        fix = "for one image pass images[None]" if images.ndim == 3 else "reshape them"
        raise ValueError(f"images must have shape N x C x H x W, not {shape}: {fix}")
    if shape[2] * shape[3] > MAX_SIDE**2:
        raise ValueError(
            f"images of {shape[2]} x {shape[3]} pixels are over the limit of {MAX_SIDE} x "
            f"{MAX_SIDE}: resize them to the model's input size"
        )
    if shape[1] > 4 and shape[3] in (1, 3, 4):
        raise ValueError(
            f"images of shape {shape} look channels-last: pass images.permute(0, 3, 1, 2)"
        )
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise ValueError(f"images are {images.dtype}: convert them to uint8, or float in [0, 1]")
    if images.dtype == torch.uint8 or len(images) == 0:
        return
    low, high = (float(bound) for bound in images.detach().aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError("images contain NaN or infinity: repair or drop those images")
    if low < 0 or high > 1:
        if low > -0.1 and high < 1.1:
            fix = "if resizing overshot, pass images.clamp(0, 1)"
        elif low >= 0:
            fix = "if they are in [0, 255], pass them as uint8 or divide by 255"
        else:
            fix = "if they are already normalised, move the normalisation into the model"
        raise ValueError(f"images must lie in [0, 1] but span [{low:.7g}, {high:.7g}]: {fix}")


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


def check_norm(norm: Any) -> None:
    if norm not in (2, math.inf):
        raise ValueError(f'norm must be 2 or float("inf"), not {norm!r}')


def check_eps(eps: Any, norm: float) -> None:
    if not is_real(eps) or not 0 < float(eps) < math.inf:
        raise ValueError(f"eps must be a positive number, not {eps!r}")
    if norm == math.inf and float(eps) > 1:
        raise ValueError(f"eps is in [0, 1] units, so {eps:g} is too large: pass {eps:g}/255")


def check_budget(eps: Any, dtype: torch.dtype, norm: float = math.inf) -> None:
    """Check a budget for images of `dtype`."""
    check_eps(eps, norm)
    if dtype == torch.uint8 and not eps_to_levels(eps):
        raise ValueError(f"eps={eps} is less than one 8-bit level: use at least 1/255")


def check_seed(seed: Any) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
        raise ValueError(f"seed must be a whole number of at least 0, not {seed!r}")


def validate_logits(logits: Any, count: int) -> Tensor:
    """Return a model's output for `count` images as N x classes."""
    if not isinstance(logits, Tensor):
        raise ValueError(
            f"the model returned {type(logits).__name__}: wrap it so that it returns a tensor "
            "of logits, or an object with .logits"
        )
    if logits.ndim < 2 and (count == 1 or logits.numel() == count):  # After `squeeze`.
        logits = logits.reshape(count, -1)
    if logits.ndim != 2 or len(logits) != count or not logits.is_floating_point():
        raise ValueError(
            f"the model returned {logits.dtype} of shape {tuple(logits.shape)} for {count} "
            "image(s): it must end in a classification head, with float logits of shape N x classes"
        )
    return logits


def check_clean_logits(logits: Tensor, k: int) -> None:
    classes = logits.shape[1]
    if k >= classes:
        raise ValueError(
            f"k={k} is not below the model's {classes} classes, so no label can leave the top k: "
            f"use k <= {classes - 1}"
        )
    # Minus infinity is how some heads disable a class.
    if logits.isnan().any() or logits.isposinf().any():
        raise ValueError(
            "the model's logits on the clean images contain NaN or infinity: check its weights "
            "and normalisation"
        )
    if (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all():
        raise ValueError("the model returns probabilities, not logits: remove its final softmax")


def is_label_set(labels: Any) -> bool:
    """Return whether `labels` is boolean with a column for each class."""
    labels = torch.as_tensor([] if labels is None else labels)
    return labels.dtype == torch.bool and labels.ndim == 2 and labels.shape[1] > 1


def validate_labels(labels: Any, count: int, class_count: int, k: int | None = None) -> Tensor:
    """Return `labels` as `count` class indices. With `k`, a boolean label set is accepted too."""
    labels = torch.as_tensor(labels)
    if k is not None and is_label_set(labels):
        return _validate_label_set(labels, count, class_count, k)
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"labels must have shape ({count},), one class index for each image, not "
            f"{tuple(labels.shape)}: for one-hot labels pass labels.argmax(1), and for a set of "
            "labels pass labels.bool() to min_norm or pgd"
        )
    return _validate_indices("labels", labels.flatten(), class_count)


def _validate_label_set(labels: Tensor, count: int, class_count: int, k: int) -> Tensor:
    if labels.shape != (count, class_count):
        raise ValueError(
            f"boolean labels must have shape ({count}, {class_count}), images x classes, not "
            f"{tuple(labels.shape)}"
        )
    sizes = labels.sum(1)
    if sizes.min() == 0:
        raise ValueError(f"labels[{int(sizes.argmin())}] is empty: each image needs a label")
    if (size := int(sizes.max())) > class_count - k:
        raise ValueError(
            f"labels[{int(sizes.argmax())}] has {size} of the {class_count} classes, so too few "
            f"others remain to fill the top k={k}: use k <= {class_count - size} or fewer labels"
        )
    return labels.clone()


def validate_targets(targets: Any, count: int, class_count: int, k: int) -> Tensor:
    """Return `targets` as `count` x m class indices."""
    targets = torch.as_tensor(targets)
    if targets.ndim != 2 or len(targets) not in (1, count) or not targets.shape[1]:
        raise ValueError(
            f"targets must have shape ({count}, m), or (1, m) for the same m classes in every "
            f"image, not {tuple(targets.shape)}: for one target each pass targets[:, None]"
        )
    if targets.shape[1] > k:
        raise ValueError(
            f"{targets.shape[1]} targets do not fit in the top k={k}: use k >= {targets.shape[1]}"
        )
    targets = _validate_indices("targets", targets.expand(count, -1), class_count)
    if len(repeats := (targets.sort(1).values.diff() == 0).nonzero()):
        row = int(repeats[0, 0])
        raise ValueError(f"targets[{row}] has duplicates, {targets[row].tolist()}: remove them")
    return targets


def _validate_indices(name: str, indices: Tensor, class_count: int) -> Tensor:
    if indices.is_floating_point():
        raise ValueError(f"{name} must be class indices, not {indices.dtype}: pass {name}.long()")
    indices = indices.to(torch.int64, copy=True)
    if indices.min() < 0 or indices.max() >= class_count:
        raise ValueError(
            f"{name} span [{int(indices.min())}, {int(indices.max())}], out of range for the "
            f"model's {class_count} classes: number them from 0 to {class_count - 1}"
        )
    return indices


def check_single_labels(labels: Any, function_name: str) -> None:
    if is_label_set(labels):
        raise ValueError(
            f"{function_name} takes one label for each image: use min_norm or pgd for a label set"
        )


def validate_mask(mask: Any, shape: torch.Size) -> Tensor:
    mask = torch.as_tensor(mask)
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("mask must hold only 0 and 1, or booleans: threshold it, as in mask > 0.5")
    if mask.ndim == 3 and len(mask) == shape[0] > 1:
        raise ValueError(
            f"a mask of shape {tuple(mask.shape)} could be one for each image or for each "
            "channel: pass mask[:, None] for the first or mask[None] for the second"
        )
    try:
        return mask.bool().expand(shape)
    except RuntimeError:
        raise ValueError(
            f"mask of shape {tuple(mask.shape)} does not broadcast to the images' {tuple(shape)}: "
            "use H x W, N x 1 x H x W or N x C x H x W"
        ) from None
