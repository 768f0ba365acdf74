"""Goes through a JAX program one primitive at a time, knowing the source line of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Generic, TypeVar

import jax
from jax.extend import core, source_info_util

from edgewise._backends.jax.jaxprs import CALLS, PRINTS, AnyJaxpr, inner_jaxprs, opened
from edgewise._core.location import is_users
from edgewise._core.stack import Frame, Site, live_frames, users_frames

Value = TypeVar("Value")
# The scopes that jax.checkpoint adds.
_OWN = ("checkpoint", "rematted_computation")


@dataclass(frozen=True)
class Op:
    primitive: Any
    params: dict[str, Any]
    source: Any
    # The call, loop or branch that holds it, and the step if that is a loop.
    parent: "Op | None" = None
    step: int | None = None
    # None where the program runs eagerly.
    equation: Any = None
    # Frames that JAX's own record leaves out.
    inner_frames: tuple[Frame, ...] = ()

    @classmethod
    def of(cls, equation: Any, parent: "Op | None", step: int | None = None) -> "Op":
        return cls(
            equation.primitive, equation.params, equation.source_info, parent, step, equation
        )

    @property
    def name(self) -> str:
        return str(self.primitive.name)

    @cached_property
    def frames(self) -> tuple[Frame, ...]:
        """A traceback ends at the nearest jit, so those of the enclosing equations follow it."""
        traceback = self.source.traceback
        own = map(Frame, *traceback.raw_frames()) if traceback else ()
        return (*self.inner_frames, *own, *(self.parent.frames if self.parent else ()))

    @cached_property
    def users_frames(self) -> tuple[Frame, ...]:
        return users_frames(self.frames)

    @cached_property
    def is_backward(self) -> bool:
        is_own = "transpose(" in str(self.source.name_stack)
        return is_own or (self.parent is not None and self.parent.is_backward)

    @property
    def is_in_backward_rule(self) -> bool:
        """Of a ``custom_vjp``, whether or not its frames show the rule."""
        return (
            self.hides_backward_rule
            or any(frame.code.co_name == "_flatten_bwd" for frame in self.frames)
            or (self.parent is not None and self.parent.is_in_backward_rule)
        )

    @property
    def hides_backward_rule(self) -> bool:
        """Before 0.12.2, JAX records only the forward call's line for a rule's operations."""
        library = takewhile(lambda frame: not is_users(frame.code.co_filename), self.frames)
        return self.is_backward and any(
            f.code.co_qualname == "custom_vjp.__call__" for f in library
        )

    def site(self, name: str | None = None) -> Site:
        chain = [self]
        while chain[0].parent:
            chain.insert(0, chain[0].parent)
        names = [part for op in chain for part in op.source.name_stack.stack]
        module = "/".join(
            part.name for part in names if type(part).__name__ == "Scope" and part.name not in _OWN
        )
        steps = tuple(op.step for op in chain if op.step is not None)
        return Site(name or self.name, self.users_frames, module, steps)

    def bind(self, operands: Sequence[Any]) -> list[Any]:
        results = self.primitive.bind(*operands, **self.params)
        return list(results) if self.primitive.multiple_results else [results]


class Walk(Generic[Value]):
    """Sees through calls. A subclass says what a value is, and what an operation does to it."""

    def __init__(self) -> None:
        self._last_uses: dict[int, tuple[Any, list[list[Any]]]] = {}

    def constant(self, value: Any, aval: Any, op: Op | None) -> Value:
        raise NotImplementedError

    def apply(self, op: Op, operands: list[Value]) -> list[Value]:
        """Also gets loops and branches, whose bodies it can pass to `run`."""
        raise NotImplementedError

    def discard(self, op: Op, value: Value) -> None:
        """Called with each result that nothing reads."""

    def run(
        self,
        jaxpr: AnyJaxpr,
        args: Sequence[Value],
        parent: Op | None = None,
        step: int | None = None,
    ) -> list[Value]:
        body, consts = opened(jaxpr)
        values = dict(zip(body.invars, args, strict=True))
        for variable, const in zip(body.constvars, consts, strict=True):
            values[variable] = self.constant(const, variable.aval, None)

        def read(variable: Any, op: Op | None) -> Value:
            is_literal = isinstance(variable, core.Literal)
            return (
                self.constant(variable.val, variable.aval, op) if is_literal else values[variable]
            )

        for equation, finished in zip(body.eqns, self._finished_after(body), strict=True):
            op = Op.of(equation, parent, step)
            with equation.ctx.manager:
                results = self.enter(op, [read(variable, op) for variable in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
            for variable in finished:
                if variable in equation.outvars:
                    self.discard(op, values[variable])
                del values[variable]
        return [read(variable, parent) for variable in body.outvars]

    def enter(self, op: Op, operands: list[Value]) -> list[Value]:
        if op.name in CALLS:
            return self.run(inner_jaxprs(op.params)[0], operands, op)
        return [] if op.name in PRINTS else self.apply(op, operands)

    def _finished_after(self, body: Any) -> list[list[Any]]:
        """For each equation, the variables that no later one reads, so that they can be freed."""
        if id(body) not in self._last_uses:
            seen = {v for v in body.outvars if not isinstance(v, core.Literal)}
            finished = []
            for equation in reversed(body.eqns):
                own = {v for v in (*equation.invars, *equation.outvars) if isinstance(v, core.Var)}
                finished.append(list(own - seen))
                seen |= own
            self._last_uses[id(body)] = body, finished[::-1]
        return self._last_uses[id(body)][1]


def eagerly(function: Callable[[], Any], apply: Callable[[Op, Sequence[Any]], list[Any]]) -> Any:
    """Runs `function` uncompiled, with `apply` for each primitive. It needs no trace."""
    with core.take_current_trace() as evaluator:
        pass

    def process_primitive(_: Any, primitive: Any, arrays: Any, params: Any) -> Any:
        op = Op(primitive, params, source_info_util.current())
        if op.hides_backward_rule:
            live = (Frame(frame.f_code, frame.f_lasti) for frame in live_frames())
            rule = takewhile(lambda frame: "backward_pass" not in frame.code.co_name, live)
            op = replace(op, inner_frames=tuple(rule))
        with core.set_current_trace(evaluator):
            results = apply(op, arrays)
        return results if primitive.multiple_results else results[0]

    spy = type("Spy", (type(evaluator),), {"process_primitive": process_primitive})
    with jax.disable_jit(), core.set_current_trace(spy()):
        return function()


def traced(function: Callable[..., Any], *args: Any) -> AnyJaxpr | None:
    """None if `function` needs concrete values, as one that branches in Python does."""
    try:
        return jax.make_jaxpr(function)(*args)
    except Exception:
        return None


def scan_parts(op: Op, operands: list[Value]) -> tuple[list[Value], list[Value], list[Value]]:
    """The constants, the carry and the arrays that are scanned over."""
    if "num_consts" in op.params:
        consts, carry = op.params["num_consts"], op.params["num_carry"]
    else:
        consts, carry, _ = (len(list(part)) for part in op.params["ft_in"].unpack())
    return operands[:consts], operands[consts : consts + carry], operands[consts + carry :]
