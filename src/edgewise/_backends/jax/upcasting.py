"""Runs a jaxpr in float64, whatever dtypes it was traced with. Needs x64 to be on.

The program is traced first and upcast afterwards, so it keeps its random numbers, its constants
and the branches that it takes on a dtype.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from edgewise._backends.jax import compat
from edgewise._backends.jax.arguments import holds_ref, upcast, upcast_dtype
from edgewise._backends.jax.interpreter import Interpreter
from edgewise._backends.jax.jaxprs import FOREIGN, AnyJaxpr, inner_jaxprs, map_jaxprs, opened
from edgewise._backends.jax.ops import Op, bind
from edgewise._core.dtypes import FLOAT16, FLOAT32, FLOAT64, PRECISIONS, Precision

# Their meaning depends on the dtype.
BITWISE = {"bitcast_convert_type", "nextafter", "random_gamma", "rng_bit_generator", "rng_uniform"}
# Each of these may add up many thousands of terms, as over a vocabulary or the tokens of a batch.
_LONG_SUMS = ("reduce_sum", "dot_general", "conv_general_dilated", "cumsum")


def dtype_of(variable: Any) -> str:
    return str(getattr(variable.aval, "dtype", ""))


@dataclass(frozen=True)
class Float64Evaluator:
    """An observer that runs each op in float64, and rounds its result to `dtypes` if given."""

    dtypes: Mapping[object, Precision] | None = None
    otherwise: Precision = FLOAT64

    def evaluate(self, jaxpr: AnyJaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
        closed = ClosedJaxpr(opened(jaxpr)[0], consts)
        return list(map(_to_float64, Interpreter(self).run(closed, args)))

    def __call__(self, op: Op) -> list[Any]:
        operands = list(map(_to_float64, op.operands))
        if self.dtypes is None or not op.equation.outvars:
            return self._in_float64(op, operands)
        key = op.name, getattr(op.equation.outvars[0].aval, "shape", ())
        precision = self.dtypes.get(key, self.otherwise)
        # A constant is rounded too, since the shadow may have been traced in a wider dtype.
        operands = [_rounded(x, precision) if isinstance(x, np.ndarray) else x for x in operands]
        results = self._in_float64(op, operands)
        if op.name in _LONG_SUMS and precision is FLOAT32:
            results = [_summed_in_float32(op, operands, *results)]
        return results if inner_jaxprs(op.params) else [_rounded(x, precision) for x in results]

    def _in_float64(self, op: Op, operands: list[Any]) -> list[Any]:
        if op.name == "reduce_precision":
            return operands
        if op.name == "shard_map":
            return self._sharded(op, operands)
        if op.name == "pallas_call":
            kernel = compat.interpreted_kernel(op.equation)
            return self.evaluate(kernel, opened(kernel)[1], *operands)
        params = op.params
        if op.name in FOREIGN or op.name in BITWISE:
            pairs = zip(operands, map(dtype_of, op.equation.invars), strict=True)
            operands = [x.astype(dtype) if dtype in PRECISIONS else x for x, dtype in pairs]
        elif op.written:
            # A Ref from outside keeps its dtype.
            operands[1] = operands[1].astype(operands[0].dtype)
        else:
            params = float64_params(op.name, params, self.retraced)
        return bind(op.equation.primitive, params, *operands)

    def _sharded(self, op: Op, operands: list[Any]) -> list[Any]:
        params, jaxpr = op.params, op.params["jaxpr"]
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        body: Any = jax.shard_map(
            lambda *blocks: tuple(self.evaluate(jaxpr, opened(jaxpr)[1], *blocks)),
            axis_names=compat.manual_axes(params),
            **options,
        )
        return list(body(*operands))

    def retraced(self, jaxpr: AnyJaxpr) -> AnyJaxpr:
        body, consts = opened(jaxpr)
        types = [_float64_type(variable.aval) for variable in body.invars]
        wide = jax.make_jaxpr(lambda *args: self.evaluate(body, consts, *args))(*types)
        return wide if isinstance(jaxpr, ClosedJaxpr) else wide.jaxpr


def float64_params(
    primitive_name: str, params: dict[str, Any], retrace: Callable[[AnyJaxpr], AnyJaxpr]
) -> dict[str, Any]:
    """A primitive's parameters with each dtype upcast, and each jaxpr passed through `retrace`."""
    changed = {
        name: upcast_dtype(value, FLOAT64) if isinstance(value, np.dtype) else value
        for name, value in map_jaxprs(retrace, params).items()
    }
    if primitive_name == "dot_general":
        # The precision may name an algorithm, and with that the dtypes.
        changed["precision"] = None
    return changed


def _summed_in_float32(op: Op, operands: list[Any], wide: Any) -> Any:
    """The kernel rounds at every term, which comes to far more than one rounding of a long sum."""
    if any(x.dtype != np.float64 for x in (*operands, wide)):
        return wide
    # TF32 has an allowance of its own, and must not raise the limit of a run without it.
    exact = {"precision": (jax.lax.Precision.HIGHEST,) * 2, "preferred_element_type": None}
    params = {name: exact.get(name, value) for name, value in op.params.items()}
    (summed,) = bind(op.equation.primitive, params, *(x.astype(np.float32) for x in operands))
    return jnp.where(jnp.isfinite(summed), summed, wide)


def _rounded(value: Any, precision: Precision) -> Any:
    if str(getattr(value, "dtype", "")) != "float64" or holds_ref(value) or precision is FLOAT64:
        return value
    # XLA may drop a pair of casts. Float64's own exponent keeps this from overflowing.
    rounded = jax.lax.reduce_precision(value, 11, round(-math.log2(precision.eps)))
    if precision is not FLOAT16:
        return rounded
    subnormal = jnp.round(value / precision.smallest) * precision.smallest
    return jnp.where(abs(value) < precision.smallest / precision.eps, subnormal, rounded)


def _float64_type(aval: Any) -> Any:
    if isinstance(aval, jax.core.ShapedArray) and str(aval.dtype) in PRECISIONS:
        return aval.update(dtype=upcast_dtype(aval.dtype, FLOAT64), weak_type=False)
    return aval


def _to_float64(value: Any) -> Any:
    return upcast(value, FLOAT64)
