"""Floating-point formats, and emulation of the rounding that a model meets on other devices.

PyTorch computes float32 convolutions in TF32 on a GPU by default, and in float32 on a CPU. The
modes here reproduce either on any device, without changing torch's global settings.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

TF32_DROPPED_BITS = 13  # TF32 keeps 10 of float32's 23 mantissa bits.
_CONVOLUTIONS = {
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convolution",
}


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)


def get_search_dtype(device: torch.device, low_precision: bool) -> torch.dtype:
    """Return the dtype of the forward passes that choose an attack's steps.

    float16 has TF32's mantissa, so on a GPU it is as accurate as the default. bfloat16 cannot
    resolve a minimal perturbation, so a CPU uses it only if the attack allows `low_precision`.
    """
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if low_precision and has_native_bfloat16(device) else torch.float32


def round_to_tf32(values: Tensor, truncate: bool = False) -> Tensor:
    """Round float32 `values` to the nearest TF32 value, or toward zero."""
    offset = 0 if truncate else 1 << (TF32_DROPPED_BITS - 1)
    bits = values.view(torch.int32) + offset
    return bits.bitwise_and_(-1 << TF32_DROPPED_BITS).view(torch.float32)


class ConvolutionRounding(TorchFunctionMode):
    """Computes float32 convolutions with `rounding`: "nearest" or "truncate" (TF32), or "none"."""

    def __init__(self, rounding: str) -> None:
        super().__init__()
        self._rounding = rounding

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]  # Exported: "conv2d.default".
        if name not in _CONVOLUTIONS or len(args) < 2 or args[0].dtype != torch.float32:
            return func(*args, **kwargs)
        inputs, weight = (round_to_tf32(t, self._rounding == "truncate") for t in args[:2])
        output = func(inputs, weight, *args[2:], **kwargs)
        if self._rounding == "none":  # Adding both residuals restores float32 on TF32 hardware.
            layout = (None, *args[3:]) if len(args) > 2 else ()
            options = {key: value for key, value in kwargs.items() if key != "bias"}
            output += func(args[0] - inputs, weight, *layout, **options)
            output += func(inputs, args[1] - weight, *layout, **options)
        return output


class Float32Arithmetic(TorchFunctionMode):
    """Runs a half-precision model in float32, which shows the size of its rounding errors."""

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        def upcast(value: Any) -> Any:
            is_half = isinstance(value, Tensor) and value.dtype in (torch.half, torch.bfloat16)
            return value.float() if is_half else value

        options = {name: upcast(value) for name, value in (kwargs or {}).items()}
        return func(*map(upcast, args), **options)
