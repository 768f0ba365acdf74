"""Runs a JAX call as it is, or has it followed op by op."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from edgewise._backends.jax.arguments import Arguments, is_inexact, named_leaves
from edgewise._backends.jax.arrays import dtype_of, host, is_finite, is_floating
from edgewise._backends.jax.evaluator import Value
from edgewise._backends.jax.follower import Follower
from edgewise._backends.jax.walk import traced
from edgewise._checks.nonfinite.loss import Grad, pick_loss
from edgewise._checks.nonfinite.tracker import (
    BORN_HERE,
    Result,
    Tracker,
)
from edgewise._core.call import Call, place_name, result_name

_GRADIENT = "the gradient of "


class _Program:
    """A call as a function from its arrays to all of its floating-point results."""

    def __init__(self, call: Call, grad: Grad) -> None:
        self.arguments, self.grad = Arguments(call), grad
        self.varied = self.arguments.differentiated() if grad else []
        self.names: list[str] = []

    def __call__(self, arrays: dict[int, Any]) -> list[Any]:
        if not self.grad:
            return self._results(arrays)[1]

        def loss(varied: dict[int, Any]) -> tuple[Any, list[Any]]:
            returned, results = self._results(arrays | varied)
            return pick_loss(self.grad, returned, _inexact_leaves), results

        gradients, results = jax.grad(loss, has_aux=True)({i: arrays[i] for i in self.varied})
        self.names += [f"{_GRADIENT}{place_name(*self.arguments.place(i))}" for i in gradients]
        return [*results, *gradients.values()]

    def _results(self, arrays: dict[int, Any]) -> tuple[Any, list[Any]]:
        returned, changed = self.arguments.invoke(arrays)
        named = {result_name(path): leaf for path, leaf in named_leaves(returned)} | changed
        kept = {name: leaf for name, leaf in named.items() if is_floating(leaf)}
        self.names = list(kept)
        return returned, list(kept.values())

    def bad(self, values: Sequence[Value]) -> list[Result]:
        return [
            Result(
                name,
                host(array),
                dtype_of(array),
                BORN_HERE if labels is None else labels,
                name.startswith(_GRADIENT),
            )
            for name, (array, labels) in zip(self.names, values, strict=True)
            if not is_finite(array)
        ]


def run_plainly(call: Call, grad: Grad) -> tuple[list[Result], list[str], Grad]:
    """The results that are not finite, notes, and `grad` unless that cannot be had."""
    program = _Program(call, grad)
    try:
        return program.bad([Value(x) for x in program(program.arguments.copies())]), [], grad
    except Exception:
        # A while loop has no gradient, but its value may be what is wrong.
        if grad and (outcome := run_plainly(Call(call.fn, call.args, call.kwargs, None), False))[0]:
            return outcome
        raise


def follow_nonfinite(call: Call, grad: Grad) -> tuple[Tracker, list[Result]]:
    program = _Program(call, grad)
    arrays, walk = program.arguments.arrays, Follower(program.arguments)
    if (jaxpr := traced(program, arrays)) is None:
        return walk.tracker, program.bad(walk.follow_eagerly(program))
    inputs = [walk.constant(array, None, None) for array in arrays.values()]
    results = program.bad(walk.run(jaxpr, inputs))
    if walk.in_backward_rules:
        again = Follower(program.arguments)
        again.follow_eagerly(program)
        _add_lines_of_rules(walk, again)
    return walk.tracker, results


def _add_lines_of_rules(walk: Follower, eager: Follower) -> None:
    """A traced birth knows its loop step, and an eager one its line inside the rule."""
    births = walk.tracker.births
    for number in walk.in_backward_rules:
        site = births[number].site
        twins = [eager.tracker.births[other].site for other in eager.in_backward_rules]
        for twin in twins:
            if site and twin and twin.op == site.op and site.lines[0] in twin.lines:
                births[number] = replace(births[number], site=replace(site, frames=twin.frames))
                break


def _inexact_leaves(tree: Any) -> list[Any]:
    return list(filter(is_inexact, jax.tree.leaves(tree)))
