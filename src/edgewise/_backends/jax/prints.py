"""Finds the debug statements in a jaxpr, and silences or removes them."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import jax
from jax.extend.core import primitives

from edgewise._backends.jax.jaxprs import (
    PRINTS,
    AnyJaxpr,
    inner_jaxprs,
    map_jaxprs,
    opened,
    replaced,
)
from edgewise._backends.jax.walk import Op


def is_statement(op: Op) -> bool:
    # Given a token, a breakpoint is a callback that hands the token back.
    return op.name in PRINTS or (
        op.name == "pure_callback" and any(f.code.co_name == "breakpoint" for f in op.frames[:20])
    )


def statements(jaxpr: AnyJaxpr, parent: Op | None = None) -> Iterator[Op]:
    for equation in opened(jaxpr)[0].eqns:
        op = Op.of(equation, parent)
        if is_statement(op):
            yield op
        for inner in inner_jaxprs(op.params):
            yield from statements(inner, op)


def keeping(is_kept: Callable[[Op], bool], jaxpr: AnyJaxpr, parent: Op | None = None) -> AnyJaxpr:
    """`jaxpr` with only some statements. Those still get their operands, but do nothing."""
    body, _ = opened(jaxpr)
    equations = []
    for equation in body.eqns:
        op = Op.of(equation, parent)
        if is_statement(op):
            equations += [_silenced(equation)] if is_kept(op) else _removed(equation)
            continue
        params = map_jaxprs(lambda inner, op=op: keeping(is_kept, inner, op), op.params)  # type: ignore[misc]
        effects = _effects(equation.effects, inner_jaxprs(params))
        equations.append(equation.replace(params=params, effects=effects))
    return replaced(jaxpr, eqns=equations, effects=_effects(body.effects, equations))


def _effects(before: Any, parts: list[Any]) -> Any:
    """A debug effect that no part still has would keep a loop or a call from being optimized."""
    remaining = {effect for part in parts for effect in part.effects}
    return frozenset(e for e in before if e in remaining or "Debug" not in type(e).__name__)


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
