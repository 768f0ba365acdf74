"""Finds the lines that decide a derivative: custom rules, and calls that cut the graph."""

from itertools import pairwise
from typing import Any

from jax.extend.core import primitives

from edgewise._backends.jax.interpreter import rewritten
from edgewise._backends.jax.jaxprs import AnyJaxpr
from edgewise._backends.jax.ops import Op, ops_in
from edgewise._core.location import Location, definition, is_users


def custom_rules(jaxpr: AnyJaxpr) -> list[Location]:
    """The user's calls of functions that have a ``custom_jvp`` or a ``custom_vjp``."""
    found = []
    for op in ops_in(jaxpr):
        if op.name in ("custom_jvp_call", "custom_vjp_call"):
            info = op.params["call_jaxpr"].jaxpr.debug_info
            if info.func_filename and info.func_lineno and is_users(info.func_filename):
                found.append(definition(info.func_filename, info.func_lineno))
    return list(dict.fromkeys(found))


def stop_gradients(jaxpr: AnyJaxpr) -> list[Location]:
    return list(dict.fromkeys(filter(None, map(_stop_gradient_line, ops_in(jaxpr)))))


def without_stop_gradient(jaxpr: AnyJaxpr, line: Location) -> AnyJaxpr:
    def uncut(op: Op) -> list[Any] | None:
        is_cut = _stop_gradient_line(op) == line
        return [op.equation.replace(primitive=primitives.copy_p)] if is_cut else None

    return rewritten(jaxpr, uncut)


def _stop_gradient_line(op: Op) -> Location | None:
    """The user's line, unless the call is one that JAX makes itself, as in ``softmax``."""
    for callee, caller in pairwise(op.frames if op.name == "stop_gradient" else ()):
        if callee.code.co_name == "stop_gradient" and is_users(caller.code.co_filename):
            return caller.location
    return None
