"""The one table of what JAX's primitives do that their equations do not say.

No kernel of XLA asserts: an index out of range is clamped or dropped.
tests/devices/test_kernel_tables.py compares the table with the primitives that JAX defines.
"""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax import lax


class Kernel(NamedTuple):
    is_random: bool = False
    # On a GPU it multiplies float32 in TF32, unless its `precision` asks for more.
    has_tf32: bool = False
    # On a GPU it may add up in an order that changes from run to run.
    is_atomic: bool = False


_ROWS = {
    "random_bits random_gamma rng_bit_generator rng_uniform": Kernel(is_random=True),
    "dot_general dot_general_ext ragged_dot_general": Kernel(has_tf32=True),
    # The gradient of a convolution is one too, and cuDNN has atomic kernels for it.
    "conv_general_dilated": Kernel(has_tf32=True, is_atomic=True),
    "scatter scatter-add scatter-sub scatter-mul": Kernel(is_atomic=True),
    "select_and_scatter select_and_scatter_add": Kernel(is_atomic=True),
}
TABLE = {name: kernel for names, kernel in _ROWS.items() for name in names.split()}
_PLAIN = Kernel()
# The compiler's option that gives atomic kernels a fixed order.
DETERMINISTIC = {"xla_gpu_deterministic_ops": True}


def kernel_of(name: str) -> Kernel:
    return TABLE.get(name, _PLAIN)


def has_tf32() -> bool:
    """NVIDIA's GPUs have it since compute capability 8.0, which is the A100's."""
    if jax.default_backend() != "gpu" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return not major.isdigit() or int(major) >= 8


def uses_tf32(name: str, params: dict[str, Any], dtypes: Iterable[str]) -> bool:
    """Whether it is allowed to. XLA may still choose a kernel that keeps every digit."""
    if not kernel_of(name).has_tf32 or not {"float32", "complex64"} & set(dtypes):
        return False
    precision = params["precision"] or ()
    if isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm):
        is_allowed = lax.Precision.HIGHEST not in precision
    else:
        presets = lax.DotAlgorithmPreset
        is_allowed = precision in (presets.DEFAULT, presets.TF32_TF32_F32)
    return is_allowed and has_tf32()


def is_atomic(name: str, params: dict[str, Any], dtypes: Iterable[str]) -> bool:
    if not kernel_of(name).is_atomic or params.get("unique_indices"):
        return False
    # Integers have the same sum in any order.
    return jax.default_backend() == "gpu" and any("float" in dtype for dtype in dtypes)
