"""Compiles a JAX call with any choice of its debug statements, and with optimizations off."""

import io
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from edgewise._backends.jax import prints
from edgewise._backends.jax.arguments import Arguments, named_leaves
from edgewise._backends.jax.arrays import host
from edgewise._backends.jax.evaluator import Evaluator, Value
from edgewise._backends.jax.jaxprs import AnyJaxpr, map_jaxprs
from edgewise._backends.jax.walk import Op, eagerly
from edgewise._checks.perturbation.report import Statement
from edgewise._checks.perturbation.variants import Compiled, Output, Outputs, Variants
from edgewise._core.backend import Unchecked
from edgewise._core.call import Call, result_name
from edgewise._core.location import Location

# The narrowest first: the simplifier also does the rewrites that inlining a loop makes possible.
_OPTIMIZATIONS: dict[str, dict[str, Any]] = {
    "loop inlining": {"xla_disable_hlo_passes": "simplify-while-loops"},
    "fused reduction": {"xla_disable_hlo_passes": "dot-library-rewriter"},
    "excess precision": {"xla_allow_excess_precision": False},
    "fused multiply-add": {"xla_backend_optimization_level": 0},
    "algebraic rewrite": {"xla_disable_hlo_passes": "algsimp"},
    "kernel fusion": {"xla_disable_hlo_passes": "fusion"},
}


def variants(call: Call) -> Variants:
    return _Variants(call)


@dataclass
class _Trace:
    jaxpr: AnyJaxpr
    inputs: list[Any]
    names: list[str]
    options: dict[str, Any]


class _Variants:
    def __init__(self, call: Call) -> None:
        self.arguments = Arguments(call)
        self.unchecked: list[Unchecked] = []
        self.trace = self._traced()
        ops = list(prints.statements(self.trace.jaxpr))
        located = {
            _key(op): _statement(own) for op, own in zip(ops, self._located(ops), strict=True)
        }
        self.statements = list(dict.fromkeys(located.values()))
        self.positions = {key: self.statements.index(found) for key, found in located.items()}

    def _located(self, ops: list[Op]) -> list[Op]:
        """A trace has only the forward line for a statement in a backward rule. A run has more."""
        if not any(op.hides_backward_rule for op in ops):
            return ops
        live: dict[Location, list[Op]] = defaultdict(list)

        def apply(op: Op, arrays: Sequence[Any]) -> list[Any]:
            if not prints.is_statement(op):
                params = map_jaxprs(partial(prints.keeping, lambda _: False), op.params)
                return replace(op, params=params).bind(arrays)
            if op.inner_frames:
                live[replace(op, inner_frames=()).site().lines[0]].append(op)
            return list(arrays[: len(op.params.get("result_avals", ()))])

        copies = self.arguments.copies()
        eagerly(lambda: self._results(copies), apply)
        in_order = defaultdict(lambda: iter(()), {line: iter(seen) for line, seen in live.items()})
        return [
            next(in_order[op.site().lines[0]], op) if op.hides_backward_rule else op for op in ops
        ]

    def _results(self, arrays: dict[int, Any]) -> dict[str, Any]:
        with redirect_stdout(io.StringIO()):
            returned, changed = self.arguments.invoke(arrays)
        named = {result_name(path): leaf for path, leaf in named_leaves(returned)} | changed
        return {name: leaf for name, leaf in named.items() if isinstance(leaf, jax.Array)}

    def _traced(self) -> _Trace:
        # As jit would, this takes NumPy arrays for inputs and not for constants.
        leaves = enumerate(self.arguments.leaves)
        arrays = {i: x for i, x in leaves if isinstance(x, jax.Array | np.ndarray | np.generic)}
        names: list[str] = []

        def function(arrays: dict[int, Any]) -> list[Any]:
            results = self._results(arrays)
            names.extend(results)
            return list(results.values())

        jaxpr = jax.make_jaxpr(function)(arrays)
        trace = _Trace(jaxpr, list(arrays.values()), names, {})
        (only, *others) = jaxpr.eqns or [None]
        if others or only is None or only.primitive.name != "jit":
            return trace
        if list(only.outvars) != list(jaxpr.jaxpr.outvars):
            return trace
        # fn is jitted itself. In a second jit its Python scalars would be folded as constants.
        variables = [*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars]
        values = dict(zip(variables, [*jaxpr.consts, *trace.inputs], strict=True))
        inputs = [v.val if isinstance(v, Literal) else values[v] for v in only.invars]
        return _Trace(
            only.params["jaxpr"], inputs, names, dict(only.params["compiler_options_kvs"])
        )

    def compile(self, kept: Collection[int]) -> Compiled:
        return self._compiled(self.trace, kept, {})

    def _compiled(self, trace: _Trace, kept: Collection[int], options: dict[str, Any]) -> Compiled:
        jaxpr = prints.keeping(lambda op: self.positions.get(_key(op)) in kept, trace.jaxpr)
        function = jaxpr_as_fun(jaxpr)
        jitted = jax.jit(lambda *args: function(*args), compiler_options=trace.options | options)
        return _Compiled(jitted.lower(*trace.inputs).compile(), trace, self.arguments)

    def run_afresh(self) -> Outputs:
        return self._compiled(self._traced(), (), {}).run()

    def run_eagerly(self) -> Outputs:
        jaxpr = prints.keeping(lambda _: False, self.trace.jaxpr)
        inputs = [Value(jax.numpy.asarray(array)) for array in self.trace.inputs]
        try:
            results = Evaluator().run(jaxpr, inputs)
        finally:
            self.arguments.restore()
        return dict(zip(self.trace.names, (_output(r.array) for r in results), strict=True))

    def experiments(self, printed: Outputs) -> Iterator[tuple[str, Outputs, Outputs]]:
        passes = [options.get("xla_disable_hlo_passes") for options in _OPTIMIZATIONS.values()]
        every = {key: value for off in _OPTIMIZATIONS.values() for key, value in off.items()}
        every["xla_disable_hlo_passes"] = ",".join(filter(None, passes))
        for name, options in (_OPTIMIZATIONS | {"several": every}).items():
            sides = [(), range(len(self.statements))]
            silent, printing = (self._compiled(self.trace, kept, options).run() for kept in sides)
            yield name, silent, printing


@dataclass
class _Compiled:
    executable: Any
    trace: _Trace
    arguments: Arguments

    def run(self) -> Outputs:
        try:
            results = self.executable(*self.trace.inputs)
            return dict(zip(self.trace.names, map(_output, results), strict=True))
        finally:
            # A callback may have drawn random numbers.
            self.arguments.restore()

    def code(self) -> str:
        return str(self.executable.as_text())


def _key(op: Op) -> object:
    # A jitted function that is called from two places has the same equations in both.
    return id(op.equation), op.users_frames


def _statement(op: Op) -> Statement:
    line, *callers = op.site().lines
    return Statement(line.filename, line.lineno, tuple(callers))


def _output(array: Any) -> Output:
    is_key = jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
    values = jax.random.key_data(array) if is_key else array
    return Output(host(values), str(values.dtype))
