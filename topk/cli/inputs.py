"""What every command opens: the device, the model and the budget."""

import math
from dataclasses import replace

import torch
from torch import nn

from topk.core.geometry import eps_to_levels
from topk.core.validation import check_eps
from topk.io.images import override_prepare
from topk.io.models import NamedModel, load_model


def open_device(name: str | None) -> torch.device:
    """Return the device `name`, by default CUDA if it is available."""
    try:
        name = name or ("cuda" if torch.cuda.is_available() else "cpu")
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {name!r}: {error}") from error


def open_model(
    name: str, device: torch.device, size: int | None = None, grey: bool = False
) -> NamedModel:
    """Load the model `name` onto `device`, with its preprocessing changed by --size and --grey."""
    named = load_model(name)
    if isinstance(named.model, nn.Module):
        named.model.to(device)
    return replace(named, prepare=override_prepare(named.prepare, size, grey))


def quantize_eps(eps: float, norm: float) -> float:
    """Return the budget that --eps allows on 8-bit images: whole levels, for L-infinity."""
    check_eps(eps, norm)
    if not (level_count := eps_to_levels(eps)):
        raise ValueError(f"--eps {255 * eps:g}/255 is below one 8-bit level: use at least 1/255")
    return level_count / 255 if norm == math.inf else eps
