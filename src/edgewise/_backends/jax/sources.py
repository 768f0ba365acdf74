"""Finds the lines that decide a derivative: custom rules, and calls that cut the graph."""

from itertools import pairwise

from jax.extend.core import JaxprEqn, primitives

from edgewise._backends.jax.jaxprs import AnyJaxpr, equations, rewritten
from edgewise._core.location import Location, definition, is_users


def custom_rules(jaxpr: AnyJaxpr) -> list[Location]:
    """The user's calls of functions that have a ``custom_jvp`` or a ``custom_vjp``."""
    found = []
    for equation in equations(jaxpr):
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            info = equation.params["call_jaxpr"].jaxpr.debug_info
            if info.func_filename and info.func_lineno and is_users(info.func_filename):
                found.append(definition(info.func_filename, info.func_lineno))
    return list(dict.fromkeys(found))


def stop_gradients(jaxpr: AnyJaxpr) -> list[Location]:
    return list(dict.fromkeys(filter(None, map(_stop_gradient_line, equations(jaxpr)))))


def without_stop_gradient(jaxpr: AnyJaxpr, line: Location) -> AnyJaxpr:
    def uncut(equation: JaxprEqn) -> JaxprEqn:
        is_cut = _stop_gradient_line(equation) == line
        return equation.replace(primitive=primitives.copy_p) if is_cut else equation

    return rewritten(jaxpr, uncut)


def _stop_gradient_line(equation: JaxprEqn) -> Location | None:
    """The user's line, unless the call is one that JAX makes itself, as in ``softmax``."""
    traceback = equation.source_info.traceback
    if equation.primitive.name != "stop_gradient" or traceback is None:
        return None
    frames = traceback.frames
    for callee, caller in pairwise(frames):
        if callee.function_name == "stop_gradient" and is_users(caller.file_name):
            return Location(caller.file_name, caller.line_num)
    return None
