"""Looks into and rebuilds the jaxprs that an equation holds, whatever its primitive."""

from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

# Newer versions of JAX have one class for both.
AnyJaxpr = Any

# Once the derivatives have been traced, these only call the jaxpr that they hold.
CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"}
# Code that runs as it was declared, and that a walk cannot enter.
FOREIGN = {"pure_callback", "io_callback", "ffi_call", "pallas_call", "shard_map"}
PRINTS = {"debug_print", "debug_callback"}


def opened(jaxpr: AnyJaxpr) -> tuple[Jaxpr, list[Any]]:
    """The equations and variables of a jaxpr, and the values of its constants."""
    return (jaxpr.jaxpr, list(jaxpr.consts)) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])


def map_jaxprs(change: Callable[[AnyJaxpr], AnyJaxpr], params: dict[str, Any]) -> dict[str, Any]:
    def visit(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return change(value)
        if isinstance(value, tuple) and any(isinstance(v, Jaxpr | ClosedJaxpr) for v in value):
            items = [visit(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return value

    return {name: visit(value) for name, value in params.items()}


def inner_jaxprs(params: dict[str, Any]) -> list[AnyJaxpr]:
    found: list[AnyJaxpr] = []
    map_jaxprs(found.append, params)
    return found


def equations(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for equation in opened(jaxpr)[0].eqns:
        yield equation
        for inner in inner_jaxprs(equation.params):
            yield from equations(inner)


def rewritten(jaxpr: AnyJaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> AnyJaxpr:
    """`jaxpr` with every equation, at any depth, passed through `change`."""
    changed = [
        change(eqn.replace(params=map_jaxprs(lambda inner: rewritten(inner, change), eqn.params)))
        for eqn in opened(jaxpr)[0].eqns
    ]
    return replaced(jaxpr, eqns=changed)


def replaced(jaxpr: AnyJaxpr, **fields: Any) -> AnyJaxpr:
    """`jaxpr` with other fields in its body, and still open or closed as it was."""
    body, consts = opened(jaxpr)
    body = body.replace(**fields)
    return body if type(body) is type(jaxpr) else ClosedJaxpr(body, consts)
