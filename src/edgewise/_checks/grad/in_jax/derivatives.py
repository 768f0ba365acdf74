"""Evaluates and differentiates a JAX call at any point, natively or in a shadow."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from edgewise._backends.jax import compat, devices, kernels
from edgewise._backends.jax.arguments import upcast, upcast_dtype
from edgewise._backends.jax.jaxprs import FOREIGN, AnyJaxpr, opened
from edgewise._backends.jax.journal import JaxJournal
from edgewise._backends.jax.ops import ops_in
from edgewise._backends.jax.upcasting import Float64Evaluator, dtype_of
from edgewise._checks.grad.demand import GradientDemand, require_room_for_program
from edgewise._checks.grad.in_jax import sources
from edgewise._checks.grad.in_jax.flat_call import FlatCall
from edgewise._checks.grad.in_jax.rule_calls import recorded
from edgewise._checks.grad.in_jax.shadow import MasksAt, dtypes_in, upcast_precision
from edgewise._checks.grad.in_jax.vectors import ArraySpace, common_accelerator, to_vector
from edgewise._checks.grad.interfaces import Mode, Program, Subject
from edgewise._checks.grad.rule_calls import RuleCall
from edgewise._checks.grad.vectors import Flat, Leaf, Values, Vector, lay_out, total_size
from edgewise._core.call import Call
from edgewise._core.dtypes import FLOAT32, FLOAT64, Precision, narrowest
from edgewise._core.location import Location
from edgewise._core.memory import tolerating_failure
from edgewise._core.report import Unchecked

Arrays = Sequence[Any]
# From the inputs, and the precision that they were upcast to, to the results.
FlatFunction = Callable[[Arrays, Precision | None], list[Any]]
# From a function of arrays, its inputs and a seed to the arrays that are wanted.
Transform = Callable[[Callable[[Arrays], list[Any]], Arrays, Arrays], list[Any]]


@contextmanager
def subject(call: Call, mode: Mode) -> Iterator[Subject]:
    journal = JaxJournal(call)
    flat = FlatCall(journal)
    arrays = [array for _, array in flat.inputs]
    inputs = lay_out((p.argnum, p.path, a.shape, str(a.dtype)) for p, a in flat.inputs)
    device, varied = common_accelerator(arrays), total_size(inputs)
    _require_memory(device, varied, 0)
    with journal.undoing():
        results = journal.execute(lambda: flat(arrays))
        named = zip(flat.result_paths, results, strict=True)
        outputs = lay_out((None, path, a.shape, str(a.dtype)) for path, a in named)
        _require_memory(device, varied, total_size(outputs))
        first = to_vector(results)
    as_called = partial(jax.enable_x64, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
    checked = _Subject(journal, flat, mode, arrays, inputs, outputs, as_called)
    with nullcontext() if device is None else jax.enable_x64(True):
        checked.results = first, checked.native.value(checked.space.read)
        checked.unchecked = flat.unchecked
        yield checked


def _require_memory(device: Any, varied: int, results: int) -> None:
    free = device and devices.free_bytes(frozenset([device]))
    GradientDemand(free, "close over the other weights", varied, results=results).require()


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
        as_called: Callable[[], AbstractContextManager[object]],
    ) -> None:
        # Sets x64 as the caller has it.
        self.as_called = as_called
        self.journal, self.function, self.mode = journal, function, mode
        self.arrays, self.inputs, self.outputs = arrays, inputs, outputs
        self.transform: Transform = _vjp if mode == "reverse" else _jvp
        self.space = ArraySpace(inputs, arrays)
        self.trace = cache(self._trace)
        used = set(filter(None, map(devices.accelerator_of, arrays)))
        self.has_float64 = all(map(devices.has_float64, used))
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

    def _trace(self, transform: Transform, at_least: Precision | None) -> AnyJaxpr:
        def shaped(leaf: Leaf) -> Any:
            return jax.ShapeDtypeStruct(leaf.shape, upcast_dtype(jnp.dtype(leaf.dtype), at_least))

        types = map(jax.typeof, self.arrays)
        inputs = [t.update(dtype=upcast_dtype(t.dtype, at_least)) for t in types]
        seeds = [shaped(leaf) for leaf in self.seeded(transform)]
        traced = partial(transform, lambda arrays: self.function(arrays, at_least))
        with self.as_called():
            return self.journal.trace(traced, inputs, seeds)

    def seeded(self, transform: Transform) -> list[Leaf]:
        return self.outputs if transform is _vjp else self.inputs if transform is _jvp else []

    @property
    def _is_half(self) -> bool:
        """Traced as it is, it would then have constants rounded to two or three digits."""
        return narrowest(leaf.dtype for leaf in self.inputs).eps > FLOAT32.eps

    def shadows(self) -> Iterator[Program]:
        if not self.has_float64:
            return
        if self.jaxpr is not None:
            is_random = any(op.is_random for op in ops_in(self.jaxpr))
            if self._is_half and not is_random:
                yield _Upcast(self, FLOAT32)
            yield _Upcast(self, None)
        if self.native.precision is not FLOAT64:
            yield _Eager(self, self.function, FLOAT64)

    def with_masks_at(self, value: float) -> Program:
        return _Upcast(self, None, evaluator=MasksAt(value=value))

    def reads_masked_row(self, cotangent: Vector) -> bool:
        # JAX chooses no fused kernel by itself, and a shadow keeps one that the user chose.
        return False

    def derivative(self, seed: Vector) -> Subject:
        count, transform = len(self.inputs), self.transform
        seeded = self.seeded(transform)

        def function(arrays: Arrays, at_least: Precision | None) -> list[Any]:
            return transform(lambda xs: self.function(xs, at_least), arrays[:count], arrays[count:])

        arrays = [*self.arrays, *(jnp.asarray(leaf.view(seed), leaf.dtype) for leaf in seeded)]
        inputs = lay_out((i.argnum, i.path, i.shape, i.dtype) for i in (*self.inputs, *seeded))
        outputs = self.inputs if self.mode == "reverse" else self.outputs
        result = _Subject(
            self.journal, function, self.mode, arrays, inputs, outputs, self.as_called
        )
        result.results = (result.native.value(result.space.read),) * 2
        return result

    @cached_property
    def may_use_tf32(self) -> bool:
        if not kernels.has_tf32():
            return False
        with tolerating_failure():
            ops = list(ops_in(self.trace(self.transform, None)))
            for op in ops:
                self.journal.gpu.note(op)
            # A kernel of another package shows no ops.
            return any(op.uses_tf32 or op.name in FOREIGN for op in ops)
        # It cannot be traced, so nothing rules TF32 out.
        return True

    def without_tf32(self) -> Subject | None:
        @contextmanager
        def as_called() -> Iterator[None]:
            with self.as_called(), jax.default_matmul_precision("highest"):
                yield

        exact = _Subject(
            self.journal,
            self.function,
            self.mode,
            self.arrays,
            self.inputs,
            self.outputs,
            as_called,
        )
        # An operation may name its own precision.
        if exact.may_use_tf32:
            return None
        exact.results = (exact.native.value(self.space.read),) * 2
        return exact

    @property
    def iterates(self) -> bool:
        if self.jaxpr is None:
            return False
        tests = (
            opened(op.params["cond_jaxpr"])[0] for op in ops_in(self.jaxpr) if op.name == "while"
        )
        # A loop that only counts reads nothing but integers.
        return any(
            "int" not in dtype_of(variable)
            for test in tests
            for variable in (*test.outvars, *(v for e in test.eqns for v in e.invars))
            if any(variable is given for given in test.invars)
        )

    def differentiated_value(self) -> Vector:
        def run(arrays: Arrays) -> list[Any]:
            return self.function(arrays, None)

        def value() -> Arrays:
            if self.mode == "reverse":
                return jax.vjp(run, self.arrays)[0]
            return jax.jvp(run, (self.arrays,), ([x.copy() for x in self.arrays],))[0]  # type: ignore[no-any-return]

        with self.as_called():
            return self.undone(value, _value)  # type: ignore[no-any-return]

    def undone(self, run: Callable[[], Arrays], transform: Transform) -> Any:
        with compat.without_donation() if self.donates else nullcontext(), self.journal.undoing():
            return _read(self.journal.execute(run), transform)

    @cached_property
    def donates(self) -> bool:
        """True also if that cannot be told."""
        ops = ops_in(self.jaxpr) if self.jaxpr else ()
        return not self.jaxpr or any(any(op.params.get("donated_invars", ())) for op in ops)

    def custom_rules(self) -> list[Location]:
        return [] if self.jaxpr is None else sources.custom_rules(self.jaxpr)

    def rule_calls(self, order: int, in_own_dtype: bool) -> list[RuleCall]:
        jaxpr, arrays = self.jaxpr, self.arrays
        if jaxpr is not None and not self.custom_rules():
            return []
        if jaxpr is not None and self._is_half and not in_own_dtype:
            with tolerating_failure():
                jaxpr = self.trace(_value, FLOAT32)
                arrays = [upcast(array, FLOAT32) for array in arrays]
        inputs = list(zip(self.inputs, arrays, strict=True))
        with self.as_called():
            return recorded(self.journal, jaxpr, lambda xs: self.function(xs, None), inputs)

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

    def run(self, transform: Transform, x: Values, seeds: list[Any]) -> Any:
        """The seeds are in float64. It gives the gradients, or the other results as a vector."""
        raise NotImplementedError

    def narrowest_in_rule(self) -> Precision:
        subject = self.subject
        if subject.jaxpr is None:
            return subject.native.precision
        dtypes = dtypes_in(subject.trace(subject.transform, None))
        return narrowest(precision.name for precision in dtypes.values())

    def rounding(self) -> Any:
        return self

    def value(self, x: Values) -> Vector:
        return self.run(_value, x, [])  # type: ignore[no-any-return]

    def vjp(self, x: Values, cotangent: Vector, strided: bool) -> list[Flat]:
        gradients = self.run(_vjp, x, [leaf.view(cotangent) for leaf in self.subject.outputs])
        return list(map(self.subject.space.flattened, gradients))

    def jvp(self, x: Values, tangent: Values) -> Vector:
        seeds = [self.subject.space.shaped(tangent(leaf), leaf) for leaf in self.subject.inputs]
        return self.run(_jvp, x, seeds)  # type: ignore[no-any-return]

    def placed(self, x: Values, at_least: Precision | None) -> list[Any]:
        """The inputs, each on the device of the argument that it stands for."""
        subject, inputs = self.subject, []
        if at_least is None and x == subject.space.read:
            # A way through float64 would only give copies of them.
            return list(subject.arrays)
        with jax.enable_x64(True):
            for leaf, given in zip(subject.inputs, subject.arrays, strict=True):
                dtype = upcast_dtype(given.dtype, at_least)
                values = subject.space.shaped(x(leaf), leaf).astype(dtype, copy=False)
                array = jax.device_put(values, given.sharding if given.committed else None)
                # Or the float64 values of all of them would wait to be copied.
                inputs.append(array.block_until_ready())
        return inputs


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

    def run(self, transform: Transform, x: Values, seeds: list[Any]) -> Any:
        subject, inputs = self.subject, self.placed(x, self.at_least)
        dtypes = [
            upcast_dtype(jnp.dtype(s.dtype), self.at_least) for s in subject.seeded(transform)
        ]
        with jax.enable_x64(True):
            seeds = [jnp.asarray(s.astype(dtype)) for s, dtype in zip(seeds, dtypes, strict=True)]

        def function(arrays: Arrays) -> list[Any]:
            return self.function(arrays, self.at_least)

        with _in_x64() if self.at_least else subject.as_called():
            if not self.at_least:
                # A weak type decides what an array promotes to, and only an update keeps it.
                pairs = zip(subject.arrays, inputs, strict=True)
                inputs = [old.at[...].set(new) if old.weak_type else new for old, new in pairs]
            return subject.undone(lambda: transform(function, inputs, seeds), transform)


class _Upcast(_Program):
    def __init__(
        self,
        subject: _Subject,
        traced_at: Precision | None,
        rounds: bool = False,
        evaluator: Float64Evaluator | None = None,
    ) -> None:
        self.subject, self.traced_at, self.rounds = subject, traced_at, rounds
        self._evaluator = evaluator or Float64Evaluator()
        self.precision = upcast_precision(subject.jaxpr)
        self._compiled: dict[Transform, Callable[..., list[Any]]] = {}

    def rounding(self) -> "_Upcast":
        return self._rounding

    @cached_property
    def _rounding(self) -> "_Upcast":
        return _Upcast(self.subject, self.traced_at, rounds=True)

    def run(self, transform: Transform, x: Values, seeds: list[Any]) -> Any:
        subject = self.subject
        if transform not in self._compiled:
            jaxpr, evaluator = subject.trace(transform, self.traced_at), self._evaluator
            if self.rounds:
                evaluator = Float64Evaluator(
                    dtypes_in(subject.trace(transform, None)), subject.native.precision
                )
            # As arguments, the constants are not folded, which is slow for large ones.
            compiled = jax.jit(partial(evaluator.evaluate, jaxpr))
            self._require_room(compiled, opened(jaxpr)[1], seeds)
            self._compiled[transform] = partial(compiled, opened(jaxpr)[1])
        with jax.enable_x64(True):
            run = partial(self._compiled[transform], *self.placed(x, FLOAT64), *seeds)
            # With no effect, such as a write to a Ref, there is nothing to undo.
            if subject.jaxpr.effects:  # type: ignore[union-attr]
                return subject.undone(run, transform)
            subject.journal.progress.tick()
            return _read(run(), transform)

    def _require_room(self, compiled: Any, consts: list[Any], seeds: list[Any]) -> None:
        """Only the compiler knows how much a program holds while it runs."""
        subject = self.subject
        if (device := common_accelerator(subject.arrays)) is None:
            return
        with jax.enable_x64(True):
            inputs = self.placed(subject.space.read, FLOAT64)
            sizes = compiled.lower(consts, *inputs, *seeds).compile().memory_analysis()
        del inputs
        if (free := devices.free_bytes(frozenset([device]))) is not None:
            held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
            require_room_for_program(held + sizes.temp_size_in_bytes, free)


def _read(results: Arrays, transform: Transform) -> Any:
    return jax.block_until_ready(results) if transform is _vjp else to_vector(results)


@contextmanager
def _in_x64() -> Iterator[None]:
    # A warning about mixed dtypes here is none that the user's own call would give.
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        yield
