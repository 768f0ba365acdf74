"""Records each call of a function that has a ``custom_jvp`` or a ``custom_vjp``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from edgewise._backends.jax import compat
from edgewise._backends.jax.arguments import is_inexact
from edgewise._backends.jax.jaxprs import AnyJaxpr
from edgewise._backends.jax.journal import JaxJournal
from edgewise._backends.jax.ops import Op
from edgewise._backends.jax.stream import Stream
from edgewise._backends.jax.tags import ArrayTags
from edgewise._checks.grad.dependence import Dependence
from edgewise._checks.grad.in_jax import sources
from edgewise._checks.grad.rule_calls import (
    CallLog,
    Operand,
    RuleCall,
    structure_of,
    unchanged,
)
from edgewise._checks.grad.vectors import Leaf
from edgewise._core.guards import patched
from edgewise._core.location import Location, is_own


def recorded(
    journal: JaxJournal,
    jaxpr: AnyJaxpr | None,
    function: Callable[[Sequence[Any]], list[Any]],
    inputs: list[tuple[Leaf, Any]],
) -> list[RuleCall]:
    """Runs the jaxpr once, op by op, or the function itself if it needs concrete values."""
    arrays = [array for _, array in inputs]
    recorder = _Recorder(arrays)
    for leaf, array in inputs:
        recorder.dependence.add([array], {leaf})
    with journal.undoing():
        if jaxpr is not None:
            results = journal.execute(lambda: recorder.run(jaxpr, arrays))
        else:
            with (
                patched(jax.custom_jvp, "__call__", recorder.stage),
                patched(jax.custom_vjp, "__call__", recorder.stage),
            ):
                results = journal.execute(lambda: function(arrays), recorder)
        reached = recorder.dependence.of(results)
    for call in recorder.log.calls:
        call.used = {i for i in call.used if (call.kind, i) in reached}
    return recorder.log.calls


class _Recorder(Stream):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__(self._follow)
        self.dependence, self.log = Dependence(ArrayTags(), is_inexact), CallLog()
        self._inputs = set(map(id, inputs))
        # By the id of an equation, which a loop meets again and again. Holding the equation keeps
        # its id unique, since the jaxpr of an eager call would be freed.
        self._rules: dict[int, tuple[Any, Location | None]] = {}
        self._within: frozenset[Location] = frozenset()

    def _follow(self, op: Op) -> list[Any]:
        if op.name == "stop_gradient":
            # It would return its very operand, with all that this depends on.
            return [jnp.array(operand) for operand in op.operands]
        return self.dependence(op)  # type: ignore[no-any-return]

    def stage(self, plain_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Called eagerly, a function with a rule would run as if it had none."""
        call = partial(plain_call, *args, **kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            return call()
        with compat.evaluating():
            jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)()
            return jax.tree.unflatten(jax.tree.structure(shapes), self.run(jaxpr, []))

    def enter(self, op: Op) -> list[Any]:
        if op.name not in sources.CUSTOM_CALLS:
            return super().enter(op)
        if id(op.equation) not in self._rules:
            self._rules[id(op.equation)] = op.equation, sources.rule_location(op)
        (_, rule), outer = self._rules[id(op.equation)], self._within
        # The user's rule replaces those inside its function. That of a library, such as an ODE
        # solver's, mostly differentiates the function that it was given.
        is_replaced = any(is_own(location.filename) for location in outer)
        call = self._call_of(rule, op) if rule and not is_replaced else None
        self._within = outer | {rule} if rule else outer
        results = super().enter(op)
        self._within = outer
        self.dependence.add(results, self.dependence.of(op.operands))
        if call and call.operands:
            self.log.add(call)
            for position, result in enumerate(results):
                call.used.add(position)
                self.dependence.add([result], {(call.kind, position)})
        return results

    def _call_of(self, rule: Location, op: Op) -> RuleCall:
        # What the function closes over comes first, and has no derivative.
        first, operands = op.params["num_consts"], {}
        for position, name in enumerate(sources.parameter_names(op), first):
            array = op.operands[position]
            if behind := self.dependence.inputs_behind(array):
                prepare = unchanged if id(array) in self._inputs else structure_of(array, jnp)
                operands[position] = Operand(name, behind, prepare)
        return RuleCall(
            rule=rule,
            site=op.site(),
            kind=(rule, *(jax.typeof(op.operands[position]) for position in operands)),
            function=op.compute,
            args=list(op.operands),
            operands=operands,
            within=self._within,
        )
