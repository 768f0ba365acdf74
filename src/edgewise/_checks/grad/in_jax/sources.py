"""Finds the lines that decide a derivative: custom rules, and calls that cut the graph."""

from itertools import pairwise, takewhile
from typing import Any

import jax
from jax.extend.core import primitives

from edgewise._backends.jax import compat
from edgewise._backends.jax.arguments import is_inexact
from edgewise._backends.jax.interpreter import rewritten
from edgewise._backends.jax.jaxprs import AnyJaxpr
from edgewise._backends.jax.ops import Op, ops_in
from edgewise._core.location import Location, definition, is_in_package, is_users
from edgewise._core.memory import tolerating_failure

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
# These put a rule of their own around the one that they are given.
_WRAPPERS = ("equinox", "flax")


def custom_rules(jaxpr: AnyJaxpr) -> list[Location]:
    """The user's functions that have a ``custom_jvp`` or a ``custom_vjp``."""
    calls = (op for op in ops_in(jaxpr) if op.name in CUSTOM_CALLS)
    return list(dict.fromkeys(filter(None, map(_function_location, calls))))


def rule_location(op: Op) -> Location | None:
    """The function that gives the derivative of a custom call. None for a rule of JAX's own."""
    function = _function_location(op)
    rule = _defined_at(op.params["bwd" if op.name == "custom_vjp_call" else "jvp_jaxpr_fun"])
    if rule and not _is_wrapper(rule.filename):
        return rule
    if function is None:
        return None
    # The rule is a wrapper, as that of ``defjvps`` or ``custom_gradient`` is. With nothing of the
    # user's inside, it is a library's own, such as one that marks a constant.
    return _wrapped_rule(op) or (None if _is_wrapper(function.filename) else function)


def parameter_names(op: Op) -> list[str]:
    """For each operand that the function does not close over."""
    is_vjp = op.name == "custom_vjp_call"
    traced = op.params["fwd_jaxpr_thunk"] if is_vjp else op.params["call_jaxpr"].jaxpr
    names = traced.debug_info.arg_names or ()
    count = len(op.equation.invars) - op.params["num_consts"]
    is_named = len(names) == count and all(names)
    return list(names) if is_named else [f"input {position}" for position in range(count)]


def _function_location(op: Op) -> Location | None:
    body = op.params["call_jaxpr"].jaxpr
    if location := _defined_at(body):
        return location
    # ``custom_gradient`` hides the user's function in one of its own.
    if str(body.debug_info.func_filename).endswith("custom_derivatives.py"):
        return next(filter(None, map(_outermost_function, ops_in(body))), None)
    return None


def _outermost_function(op: Op) -> Location | None:
    codes = takewhile(lambda code: code.co_filename != __file__, (f.code for f in op.frames))
    own = [code for code in codes if not _is_wrapper(code.co_filename)]
    return definition(own[-1].co_filename, own[-1].co_firstlineno) if own else None


def _defined_at(traced: Any) -> Location | None:
    info = traced.debug_info
    if info.func_filename and info.func_lineno and is_users(info.func_filename):
        return definition(info.func_filename, info.func_lineno)
    return None


def _is_wrapper(filename: str) -> bool:
    return not is_users(filename) or any(is_in_package(filename, name) for name in _WRAPPERS)


def _wrapped_rule(op: Op) -> Location | None:
    """The outermost function of the user's that runs as the derivative is traced."""

    def pull_back(*operands: Any) -> Any:
        def call(varied: dict[int, Any]) -> list[Any]:
            results = op.compute(*(varied.get(i, x) for i, x in enumerate(operands)))
            return list(filter(is_inexact, results))

        first = op.params["num_consts"]
        varied = {i: x for i, x in enumerate(operands) if i >= first and is_inexact(x)}
        results, transposed = jax.vjp(call, varied)
        return transposed(results)

    with tolerating_failure(), compat.observed_tracing():
        for inner in ops_in(jax.make_jaxpr(pull_back)(*op.operands)):
            is_in_rule = op.name == "custom_jvp_call" or inner.is_in_backward_rule
            if is_in_rule and (location := _outermost_function(inner)):
                return location
    return None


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
