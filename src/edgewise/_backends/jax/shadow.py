"""Runs a jaxpr in float64, whatever dtypes it was traced with. Needs x64 to be on.

The program is traced first and widened afterwards, so it keeps its random draws, its constants
and the branches that it takes on a dtype.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from edgewise._backends.jax.jaxprs import (
    CALLS,
    FOREIGN,
    PRINTS,
    AnyJaxpr,
    equations,
    inner_jaxprs,
    map_jaxprs,
    opened,
)
from edgewise._core.backend import PRECISIONS, Precision, narrowest

# Their meaning depends on the dtype.
_BITWISE = {"bitcast_convert_type", "nextafter", "random_gamma", "rng_bit_generator", "rng_uniform"}


def wide_dtype(dtype: Any) -> Any:
    if str(dtype) not in PRECISIONS:
        return dtype
    return np.dtype(np.complex128 if str(dtype).startswith("complex") else np.float64)


def widened_precision(jaxpr: AnyJaxpr) -> Precision:
    foreign = [eqn for eqn in equations(jaxpr) if eqn.primitive.name in FOREIGN]
    return narrowest(dtype_of(var) for eqn in foreign for var in eqn.outvars)


def dtype_of(variable: Any) -> str:
    return str(getattr(variable.aval, "dtype", ""))


def evaluate_wide(jaxpr: AnyJaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
    body = opened(jaxpr)[0]
    values = dict(zip([*body.constvars, *body.invars], map(_widen, [*consts, *args]), strict=True))

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return _widen(
                np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
            )
        return values[variable]

    for equation in body.eqns:
        with equation.ctx.manager:
            results = _apply(equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, map(_widen, results), strict=True))
    return [read(variable) for variable in body.outvars]


def _apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name in CALLS:
        (inner,) = inner_jaxprs(params)
        return evaluate_wide(inner, opened(inner)[1], *operands)
    if name in PRINTS:
        return []
    if name == "reduce_precision":
        return operands
    if name in FOREIGN or name in _BITWISE:
        pairs = zip(operands, equation.invars, strict=True)
        operands = [x.astype(dtype_of(v)) if dtype_of(v) in PRECISIONS else x for x, v in pairs]
    else:
        params = {
            key: wide_dtype(value) if isinstance(value, np.dtype) else value
            for key, value in map_jaxprs(_retraced, params).items()
        }
        if name == "dot_general":
            # It may name an algorithm, and with that the dtypes.
            params["precision"] = None
    results = equation.primitive.bind(*operands, **params)
    return list(results) if equation.primitive.multiple_results else [results]


def _retraced(jaxpr: AnyJaxpr) -> AnyJaxpr:
    body, consts = opened(jaxpr)
    shapes = [
        jax.ShapeDtypeStruct(v.aval.shape, wide_dtype(v.aval.dtype))  # type: ignore[attr-defined]
        for v in body.invars
    ]
    wide = jax.make_jaxpr(lambda *args: evaluate_wide(body, consts, *args))(*shapes)
    return wide if isinstance(jaxpr, ClosedJaxpr) else wide.jaxpr


def _widen(value: Any) -> Any:
    dtype = getattr(value, "dtype", None)
    return value.astype(wide_dtype(dtype)) if str(dtype) in PRECISIONS else value
