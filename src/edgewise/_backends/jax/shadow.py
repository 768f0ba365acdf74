"""Runs a jaxpr in float64, whatever dtypes it was traced with. Needs x64 to be on.

The program is traced first and widened afterwards, so it keeps its random draws, its constants
and the branches that it takes on a dtype.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from edgewise._backends.jax import compat
from edgewise._backends.jax.arguments import widened, widened_dtype
from edgewise._backends.jax.interpreter import Interpreter
from edgewise._backends.jax.jaxprs import FOREIGN, AnyJaxpr, map_jaxprs, opened
from edgewise._backends.jax.ops import Op, bind, ops_in
from edgewise._core.dtypes import FLOAT64, PRECISIONS, Precision, narrowest

# Their meaning depends on the dtype.
_BITWISE = {"bitcast_convert_type", "nextafter", "random_gamma", "rng_bit_generator", "rng_uniform"}


def widened_precision(jaxpr: AnyJaxpr) -> Precision:
    foreign = [op.equation for op in ops_in(jaxpr) if op.name in FOREIGN]
    return narrowest(dtype_of(variable) for equation in foreign for variable in equation.outvars)


def dtype_of(variable: Any) -> str:
    return str(getattr(variable.aval, "dtype", ""))


def evaluate_wide(jaxpr: AnyJaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
    closed = ClosedJaxpr(opened(jaxpr)[0], consts)
    return list(map(_wide, Interpreter(_widen).run(closed, args)))


def _widen(op: Op) -> list[Any]:
    """The observer."""
    primitive, operands = op.equation.primitive, list(map(_wide, op.operands))
    if op.name == "reduce_precision":
        return operands
    if op.name == "shard_map":
        return _sharded(op, operands)
    params = op.params
    if op.name in FOREIGN or op.name in _BITWISE:
        pairs = zip(operands, map(dtype_of, op.equation.invars), strict=True)
        operands = [x.astype(dtype) if dtype in PRECISIONS else x for x, dtype in pairs]
    elif op.written:
        # A Ref from outside keeps its dtype.
        operands[1] = operands[1].astype(operands[0].dtype)
    else:
        bodies = map_jaxprs(_retraced, params).items()
        params = {k: widened_dtype(v, FLOAT64) if isinstance(v, np.dtype) else v for k, v in bodies}
        if op.name == "dot_general":
            # It may name an algorithm, and with that the dtypes.
            params["precision"] = None
    return bind(primitive, params, *operands)


def _sharded(op: Op, operands: list[Any]) -> list[Any]:
    params = op.params
    options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    body: Any = jax.shard_map(
        lambda *blocks: tuple(evaluate_wide(params["jaxpr"], opened(params["jaxpr"])[1], *blocks)),
        axis_names=compat.manual_axes(params),
        **options,
    )
    return list(body(*operands))


def _retraced(jaxpr: AnyJaxpr) -> AnyJaxpr:
    body, consts = opened(jaxpr)
    types = [_wide_type(variable.aval) for variable in body.invars]
    wide = jax.make_jaxpr(lambda *args: evaluate_wide(body, consts, *args))(*types)
    return wide if isinstance(jaxpr, ClosedJaxpr) else wide.jaxpr


def _wide_type(aval: Any) -> Any:
    is_narrow = isinstance(aval, jax.core.ShapedArray) and str(aval.dtype) in PRECISIONS
    return (
        aval.update(dtype=widened_dtype(aval.dtype, FLOAT64), weak_type=False)
        if is_narrow
        else aval
    )


def _wide(value: Any) -> Any:
    return widened(value, FLOAT64)
