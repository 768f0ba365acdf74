"""Looks into and rebuilds the jaxprs that an equation holds, whatever its primitive."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr

# Newer versions of JAX have one class for both.
AnyJaxpr = Any

# Once the derivatives have been traced, these only call the jaxpr that they hold.
_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"}
# These do more with their jaxpr, though its operands may have the shapes of theirs.
_NO_CALLS = ("scan", "cond", "shard_map", "pallas", "reduce", "scatter", "select_and", "sort")
# Code that runs as it was declared, and that a walk cannot enter.
FOREIGN = {"pure_callback", "io_callback", "ffi_call", "pallas_call", "call_exported"}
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


def is_call(name: str, params: dict[str, Any], operands: Sequence[Any]) -> bool:
    """Whether a primitive only calls the jaxpr that it holds. An unknown one shows it by shapes."""
    if name in _CALLS:
        return True
    if name.startswith(_NO_CALLS) or len(inner := inner_jaxprs(params)) != 1:
        return False
    shapes = [getattr(variable.aval, "shape", None) for variable in opened(inner[0])[0].invars]
    return shapes == [getattr(operand, "shape", ()) for operand in operands]


def replaced(jaxpr: AnyJaxpr, **fields: Any) -> AnyJaxpr:
    """`jaxpr` with other fields in its body, and still open or closed as it was."""
    body, consts = opened(jaxpr)
    body = body.replace(**fields)
    return body if type(body) is type(jaxpr) else ClosedJaxpr(body, consts)
