"""Reads the tensors and numbers that a PyTorch program computes."""

import cmath
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among an op's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def host(item: Any) -> NDArray[Any]:
    """As a NumPy array, with a float of fewer than 32 bits held in float32."""
    if not isinstance(item, Tensor):
        return np.asarray(item)
    dtype = torch.float32 if item.is_floating_point() and item.element_size() < 4 else item.dtype
    if item._is_zerotensor():
        return np.zeros(item.shape)
    # A copy, since memory that NumPy has seen can never be resized again.
    return item.detach().to_dense().to("cpu", dtype, copy=True).numpy(force=True)


def is_floating(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.is_floating_point() or item.is_complex()
    return item.dtype.kind in "fc" if isinstance(item, np.ndarray) else isinstance(item, float)


def is_finite(item: Any) -> bool:
    if not is_floating(item):
        return True
    if not isinstance(item, Tensor):
        return bool(np.isfinite(item).all())
    # Double backward makes tensors of zeros that have no memory behind them.
    if item.is_meta or item._is_zerotensor():
        return True
    values = item.detach() if item.layout == torch.strided else item.detach().to_dense()
    values = values.float() if values.element_size() == 1 else values
    # A sum is several times faster than isfinite, but can itself overflow.
    return cmath.isfinite(values.sum().item()) or bool(values.isfinite().all())


def dtype_of(item: Any) -> str:
    return dtype_name(item.dtype) if hasattr(item, "dtype") else "float64"
