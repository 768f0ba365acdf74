"""Evaluates and differentiates a JAX call at any point, natively or in a shadow."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from edgewise._backends.jax import compat, sources
from edgewise._backends.jax.arguments import FlatCall, widened_dtype
from edgewise._backends.jax.jaxprs import AnyJaxpr, opened
from edgewise._backends.jax.journal import JaxJournal
from edgewise._backends.jax.ops import ops_in
from edgewise._backends.jax.shadow import dtype_of, evaluate_wide, widened_precision
from edgewise._core.backend import Mode, Program, Subject
from edgewise._core.call import Call
from edgewise._core.dtypes import FLOAT32, FLOAT64, Precision, narrowest
from edgewise._core.location import Location
from edgewise._core.report import Unchecked
from edgewise._core.vectors import Leaf, Vector, lay_out, total_size

Arrays = Sequence[Any]
# From the inputs, and the precision that they were widened to, to the results.
FlatFunction = Callable[[Arrays, Precision | None], list[Any]]
# From a function of arrays, its inputs and a seed to the arrays that are wanted.
Transform = Callable[[Callable[[Arrays], list[Any]], Arrays, Arrays], list[Any]]


@contextmanager
def subject(call: Call, mode: Mode) -> Iterator[Subject]:
    journal = JaxJournal(call)
    flat = FlatCall(journal)
    arrays = [array for _, array in flat.inputs]
    inputs = lay_out((p.argnum, p.path, a.shape, str(a.dtype)) for p, a in flat.inputs)
    with journal.undoing():
        results = journal.execute(lambda: flat(arrays))
        named = zip(flat.result_paths, results, strict=True)
        outputs = lay_out((None, path, a.shape, str(a.dtype)) for path, a in named)
        first = _to_vector(results)
    checked = _Subject(journal, flat, mode, arrays, inputs, outputs)
    checked.results = first, checked.native.value(checked.x)
    checked.unchecked = flat.unchecked
    yield checked


class _Subject:
    results: tuple[Vector, Vector]

    def __init__(
        self,
        journal: JaxJournal,
        function: FlatFunction,
        mode: Mode,
        arrays: list[Any],
        inputs: list[Leaf],
        outputs: list[Leaf],
    ) -> None:
        self.journal, self.function, self.mode = journal, function, mode
        self.arrays, self.inputs, self.outputs = arrays, inputs, outputs
        self.x = _to_vector(arrays)
        self.is_on_cpu = all(d.platform == "cpu" for array in arrays for d in array.devices())
        self.unchecked: list[Unchecked] = []
        self.notes: list[str] = []
        self.native = _Eager(self, function)

    @cached_property
    def jaxpr(self) -> AnyJaxpr | None:
        """None if fn needs concrete values, as one that branches in Python does."""
        try:
            return self.trace(_value, None)
        except Exception:
            return None

    def trace(self, transform: Transform, at_least: Precision | None) -> AnyJaxpr:
        def shaped(leaf: Leaf) -> Any:
            return jax.ShapeDtypeStruct(leaf.shape, widened_dtype(jnp.dtype(leaf.dtype), at_least))

        types = map(jax.typeof, self.arrays)
        inputs = [t.update(dtype=widened_dtype(t.dtype, at_least)) for t in types]
        seeds = [shaped(leaf) for leaf in self.seeded(transform)]
        traced = partial(transform, lambda arrays: self.function(arrays, at_least))
        return self.journal.trace(traced, inputs, seeds)

    def seeded(self, transform: Transform) -> list[Leaf]:
        return self.outputs if transform is _vjp else self.inputs if transform is _jvp else []

    def shadows(self) -> Iterator[Program]:
        if self.jaxpr is not None:
            is_half = narrowest(leaf.dtype for leaf in self.inputs).eps > FLOAT32.eps
            is_random = any(op.name == "random_bits" for op in ops_in(self.jaxpr))
            if is_half and not is_random:
                # Traced as it is, it would have constants rounded to two or three digits.
                yield _Widened(self, FLOAT32)
            yield _Widened(self, None)
        if self.native.precision is not FLOAT64:
            yield _Eager(self, self.function, FLOAT64)

    def derivative(self, seed: Vector) -> Subject:
        count, transform = len(self.inputs), _vjp if self.mode == "reverse" else _jvp
        seeded = self.seeded(transform)

        def function(arrays: Arrays, at_least: Precision | None) -> list[Any]:
            return transform(lambda xs: self.function(xs, at_least), arrays[:count], arrays[count:])

        arrays = [*self.arrays, *(jnp.asarray(leaf.view(seed), leaf.dtype) for leaf in seeded)]
        inputs = lay_out((i.argnum, i.path, i.shape, i.dtype) for i in (*self.inputs, *seeded))
        outputs = self.inputs if self.mode == "reverse" else self.outputs
        result = _Subject(self.journal, function, self.mode, arrays, inputs, outputs)
        result.results = (result.native.value(result.x),) * 2
        return result

    @property
    def iterates(self) -> bool:
        if self.jaxpr is None:
            return False
        return any(op.name == "while" for op in ops_in(self.jaxpr))

    def differentiated_value(self) -> Vector:
        def run(arrays: Arrays) -> list[Any]:
            return self.function(arrays, None)

        if self.mode == "reverse":
            return self.undone(lambda: jax.vjp(run, self.arrays)[0])
        tangents = [array.copy() for array in self.arrays]
        return self.undone(lambda: jax.jvp(run, (self.arrays,), (tangents,))[0])

    def undone(self, run: Callable[[], Arrays]) -> Vector:
        with compat.without_donation() if self.donates else nullcontext(), self.journal.undoing():
            return _to_vector(self.journal.execute(run))

    @cached_property
    def donates(self) -> bool:
        """True also if that cannot be told."""
        ops = ops_in(self.jaxpr) if self.jaxpr else ()
        return not self.jaxpr or any(any(op.params.get("donated_invars", ())) for op in ops)

    def custom_rules(self) -> list[Location]:
        return [] if self.jaxpr is None else sources.custom_rules(self.jaxpr)

    def cuts(self) -> dict[Location, Callable[[], Program]]:
        def uncut(line: Location) -> Program:
            run = jaxpr_as_fun(sources.without_stop_gradient(self.jaxpr, line))
            return _Eager(self, lambda arrays, _: list(run(*arrays)))

        lines = [] if self.jaxpr is None else sources.stop_gradients(self.jaxpr)
        return {line: partial(uncut, line) for line in lines}


def _value(function: Callable[[Arrays], list[Any]], inputs: Arrays, _: Arrays) -> list[Any]:
    return function(inputs)


def _vjp(function: Callable[[Arrays], list[Any]], inputs: Arrays, seeds: Arrays) -> list[Any]:
    results, pull_back = jax.vjp(function, list(inputs))
    # JAX's cotangents are the conjugates of the gradient by real and imaginary part.
    cotangents = [seed.conj().astype(r.dtype) for seed, r in zip(seeds, results, strict=True)]
    return [gradient.conj() for gradient in pull_back(cotangents)[0]]


def _jvp(function: Callable[[Arrays], list[Any]], inputs: Arrays, seeds: Arrays) -> list[Any]:
    return list(jax.jvp(function, (list(inputs),), (list(seeds),))[1])


class _Program:
    subject: _Subject

    def run(self, transform: Transform, x: Vector, seed: Vector) -> Vector:
        raise NotImplementedError

    def value(self, x: Vector) -> Vector:
        return self.run(_value, x, x)

    def vjp(self, x: Vector, cotangent: Vector, strided: bool) -> Vector:
        return self.run(_vjp, x, cotangent)

    def jvp(self, x: Vector, tangent: Vector) -> Vector:
        return self.run(_jvp, x, tangent)

    def placed(self, values: list[Any]) -> list[Any]:
        """The values of the inputs, each on the device of the argument that it stands for."""
        places = [array.sharding if array.committed else None for array in self.subject.arrays]
        return list(jax.device_put(values, places))


class _Eager(_Program):
    def __init__(
        self, subject: _Subject, function: FlatFunction, at_least: Precision | None = None
    ) -> None:
        self.subject, self.function, self.at_least = subject, function, at_least

    @cached_property
    def precision(self) -> Precision:
        subject = self.subject
        dtypes = [leaf.dtype for leaf in (*subject.inputs, *subject.outputs)]
        if subject.jaxpr is not None:
            inner = [v for op in ops_in(subject.jaxpr) for v in op.equation.outvars]
            dtypes += map(dtype_of, inner)
        return self.at_least or narrowest(dtypes)

    def run(self, transform: Transform, x: Vector, seed: Vector) -> Vector:
        def cast(leaf: Leaf, vector: Vector) -> Any:
            return leaf.view(vector).astype(widened_dtype(jnp.dtype(leaf.dtype), self.at_least))

        subject = self.subject
        with _in_x64() if self.at_least else nullcontext():
            inputs = self.placed([cast(leaf, x) for leaf in subject.inputs])
            if not self.at_least:
                # A weak type decides what an array promotes to, and only an update keeps it.
                pairs = zip(subject.arrays, inputs, strict=True)
                inputs = [old.at[...].set(new) if old.weak_type else new for old, new in pairs]
            seeds = [jnp.asarray(cast(leaf, seed)) for leaf in subject.seeded(transform)]

            def function(arrays: Arrays) -> list[Any]:
                return self.function(arrays, self.at_least)

            return subject.undone(lambda: transform(function, inputs, seeds))


class _Widened(_Program):
    def __init__(self, subject: _Subject, traced_at: Precision | None) -> None:
        self.subject, self.traced_at = subject, traced_at
        self.precision = widened_precision(subject.jaxpr)
        self._compiled: dict[Transform, Callable[..., list[Any]]] = {}

    def run(self, transform: Transform, x: Vector, seed: Vector) -> Vector:
        subject = self.subject
        if transform not in self._compiled:
            is_known = transform is _value and self.traced_at is None
            jaxpr = subject.jaxpr if is_known else subject.trace(transform, self.traced_at)
            # As arguments, the constants are not folded, which is slow for large ones.
            compiled = jax.jit(partial(evaluate_wide, jaxpr))
            self._compiled[transform] = partial(compiled, opened(jaxpr)[1])
        with jax.enable_x64(True):
            inputs = self.placed([leaf.view(x) for leaf in subject.inputs])
            seeds = [leaf.view(seed) for leaf in subject.seeded(transform)]
            run = partial(self._compiled[transform], *inputs, *seeds)
            # With no effect, such as a write to a Ref, there is nothing to undo.
            return subject.undone(run) if subject.jaxpr.effects else _to_vector(run())  # type: ignore[union-attr]


@contextmanager
def _in_x64() -> Iterator[None]:
    # A warning about mixed dtypes here is none that the user's own call would give.
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        yield


def _to_vector(arrays: Arrays) -> Vector:
    leaves = lay_out((None, "", array.shape, str(array.dtype)) for array in arrays)
    vector = np.empty(total_size(leaves))
    for array, leaf in zip(arrays, leaves, strict=True):
        leaf.view(vector)[...] = np.asarray(array)
    return vector
