"""Finds the debug statements in a jaxpr, and silences or removes them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from jax.extend.core import primitives

from edgewise._backends.jax.interpreter import rewritten
from edgewise._backends.jax.jaxprs import PRINTS, AnyJaxpr
from edgewise._backends.jax.ops import Op


def is_statement(op: Op) -> bool:
    # Given a token, a breakpoint is a callback that hands the token back.
    return op.name in PRINTS or (
        op.name == "pure_callback" and any(f.code.co_name == "breakpoint" for f in op.frames[:20])
    )


def keeping(is_kept: Callable[[Op], bool], jaxpr: AnyJaxpr, parent: Op | None = None) -> AnyJaxpr:
    """`jaxpr` with only some statements. Those still get their operands, but do nothing."""

    def change(op: Op) -> list[Any] | None:
        if not is_statement(op):
            return None
        return [_silenced(op.equation)] if is_kept(op) else _removed(op.equation)

    return rewritten(jaxpr, change, parent)


def _silenced(equation: Any) -> Any:
    if equation.primitive.name not in PRINTS:
        count = len(equation.outvars)
        return equation.replace(params={**equation.params, "callback": _echo(count)})
    template = _empty_callback()
    (effect,) = equation.effects
    own = {"effect": effect, "partitioned": equation.params["partitioned"], "callback": _echo(0)}
    return equation.replace(primitive=template.primitive, params={**template.params, **own})


def _removed(equation: Any) -> list[Any]:
    return [
        equation.replace(primitive=primitives.copy_p, params={}, invars=[token], outvars=[result])
        for token, result in zip(equation.invars, equation.outvars, strict=False)
    ]


@cache
def _echo(count: int) -> Callable[..., tuple[Any, ...]]:
    return lambda *args: args[:count]


@cache
def _empty_callback() -> Any:
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().eqns[0]
