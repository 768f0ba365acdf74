"""Reads from a jaxpr how precise its own arithmetic is, and how precise its shadow can be.

The shadow is the same program evaluated in float64, by `widening.Widen`.
"""

from edgewise._backends.jax.jaxprs import FOREIGN, AnyJaxpr
from edgewise._backends.jax.ops import ops_in
from edgewise._backends.jax.widening import dtype_of
from edgewise._core.dtypes import FLOAT64, Precision, narrowest


def widened_precision(jaxpr: AnyJaxpr) -> Precision:
    foreign = [op.equation for op in ops_in(jaxpr) if op.name in FOREIGN - {"pallas_call"}]
    return narrowest(dtype_of(variable) for equation in foreign for variable in equation.outvars)


def dtypes_in(jaxpr: AnyJaxpr) -> dict[object, Precision]:
    """The narrowest dtype of the results of each primitive, by their shape."""
    found: dict[object, Precision] = {}
    for op in ops_in(jaxpr):
        for variable in op.equation.outvars:
            key = op.name, getattr(variable.aval, "shape", ())
            found[key] = narrowest([dtype_of(variable), found.get(key, FLOAT64).name])
    return found
