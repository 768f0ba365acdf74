"""Reads the arrays and numbers that a JAX program computes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray


def dtype_of(array: Any) -> str:
    return str(getattr(array, "dtype", "float64"))


def is_floating(item: Any) -> bool:
    is_array = isinstance(item, jax.Array | np.ndarray | np.generic)
    return jnp.issubdtype(item.dtype, jnp.inexact) if is_array else isinstance(item, float)


def host(array: Any) -> NDArray[Any]:
    """As a NumPy array, with floats at least 32 bits wide."""
    values = np.asarray(array)
    return values.astype(np.float32) if values.itemsize < 4 and is_floating(values) else values


def is_finite(array: Any) -> bool:
    if isinstance(array, float):
        return math.isfinite(array)
    if not is_floating(array):
        return True
    if isinstance(array, jax.Array) and next(iter(array.devices())).platform != "cpu":
        return bool(jnp.isfinite(array).all())
    return bool(np.isfinite(array).all())
