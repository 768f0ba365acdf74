"""Reads from a jaxpr how precise it and its shadow are, and makes a shadow with other masks.

The shadow is the same program evaluated in float64, by `upcasting.Float64Evaluator`.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from edgewise._backends.jax.jaxprs import FOREIGN, AnyJaxpr
from edgewise._backends.jax.ops import Op, ops_in
from edgewise._backends.jax.upcasting import Float64Evaluator, dtype_of
from edgewise._checks.grad.masks import MASKED
from edgewise._core.dtypes import FLOAT64, Precision, narrowest


def upcast_precision(jaxpr: AnyJaxpr) -> Precision:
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


@dataclass(frozen=True, kw_only=True)
class MasksAt(Float64Evaluator):
    """A shadow that puts `value` in place of each finite mask that is added."""

    value: float

    def _in_float64(self, op: Op, operands: list[Any]) -> list[Any]:
        if op.name == "add" and jnp.result_type(*operands) == jnp.float64:
            operands = [jnp.where((x < MASKED) & jnp.isfinite(x), self.value, x) for x in operands]
        return super()._in_float64(op, operands)
