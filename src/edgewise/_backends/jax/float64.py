"""Runs a JAX call in float64, while its Python code sees the dtypes that it asked for.

Each array that the run computes has a float64 copy, and holds that copy's values, rounded. So the
program keeps its promotions, its random numbers and the branches that it takes on a dtype.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from operator import getitem
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, primitives

from edgewise._backends.jax import compat, on_host, running
from edgewise._backends.jax.ahead import Binding, as_written
from edgewise._backends.jax.arguments import upcast_dtype
from edgewise._backends.jax.arrays import SMALL, dtype_of, is_array, is_ref
from edgewise._backends.jax.jaxprs import AnyJaxpr
from edgewise._backends.jax.journal import JaxJournal
from edgewise._backends.jax.ops import Op, bind
from edgewise._backends.jax.upcasting import BITWISE, Float64Evaluator, float64_params
from edgewise._core.dtypes import FLOAT64
from edgewise._core.loss import Grad
from edgewise._core.ops import Observer, not_run_in_float64
from edgewise._core.outputs import Output, Outputs
from edgewise._core.report import Unchecked, is_out_of_memory

_NARROW = {jnp.dtype(name) for name in ("float32", "bfloat16", "float16", "complex64")}
_BUILT_IN = {x.name for x in vars(primitives).values() if isinstance(x, Primitive)}


def run_in_float64(journal: JaxJournal, grad: Grad, observer: Observer | None) -> Outputs:
    run = _Run(observer)
    with compat.keeping_casts_of_constants():
        outputs = running.run(journal, grad, run)
    # The journal does not count a Ref whose every update was rounded away.
    for ref in run.written.values():
        if place := journal.place_of(ref):
            outputs.named.setdefault(str(place), Output(ref, "state", source=ref))
    for name, output in outputs.named.items():
        if is_array(item := output.item) and not isinstance(item, jax.core.Tracer):
            # The observer sees a Ref being read, and can thus tell where its values are from.
            array = journal.execute(partial(getitem, item, ...), run) if is_ref(item) else item
            with jax.enable_x64(True):
                outputs.named[name] = output._replace(
                    item=run.float64_of(array), dtype=dtype_of(item)
                )
    outputs.unchecked += run.unchecked
    return outputs


@dataclass(kw_only=True)
class Float64Op(Op):
    """An `edgewise._core.ops.Float64Op`."""

    native_op: Op
    # Of the results of the program's op.
    types: list[Any]
    is_upcast: bool
    # Whether the program itself runs with x64.
    has_x64: bool
    roundings: list[tuple[Any, Any] | None] = field(default_factory=list)

    is_under_autocast = False

    @property
    def dtypes(self) -> list[str]:
        return [*map(dtype_of, self.types), *map(dtype_of, self.native_op.written)]

    def run_with_rounding(self, scale: float = 1.0) -> list[Any]:
        results, native_op = self.run(), self.native_op
        if not self.is_upcast or self.is_move or any(map(is_ref, self.operands)):
            return results
        with jax.enable_x64(self.has_x64):
            native = native_op.run()
        exact = self.compute(*map(_upcast, native_op.operands))
        pairs = zip(native, exact, strict=True)
        self.roundings = [(got, due) if got.dtype in _NARROW else None for got, due in pairs]
        return [
            _with_error(wide, *pair, scale) if pair else wide
            for wide, pair in zip(results, self.roundings, strict=True)
        ]


def _with_error(wide: Any, got: Any, due: Any, scale: float) -> Any:
    if _is_for_numpy(wide):
        with np.errstate(all="ignore"):
            wide, got, due = map(np.asarray, (wide, got, due))
            return on_host.placed(_add_error(np, wide, got, due, scale))
    with jax.disable_jit(False):
        return _add_error_compiled(jnp, wide, got, due, scale)


def _add_error(xp: Any, wide: Any, got: Any, due: Any, scale: Any) -> Any:
    got = got.astype(due.dtype)
    error = xp.where(xp.isfinite(got) | (scale == 1), got - due, due)
    # Where the exact result is no number, the rounding is not to blame.
    return wide + scale * xp.where(xp.isfinite(due), error, 0)


_add_error_compiled = jax.jit(_add_error, static_argnums=0)


def _is_for_numpy(array: Any) -> bool:
    is_small = isinstance(array, jax.Array) and array.size <= SMALL and not array.committed
    return is_small and jax.sharding.get_abstract_mesh().empty


class _Run:
    """The observer of the program's own ops. An array that is only read has no float64 copy."""

    def __init__(self, observer: Observer | None) -> None:
        self.observer = observer
        self.forecasts = [_wide_bindings]
        if getattr(observer, "adds_roundings", False):
            self.forecasts.append(_rounding_bindings)
        self.unchecked: list[Unchecked] = []
        self.written: dict[int, Any] = {}
        self._copies: dict[int, tuple[object, Any]] = {}

    def float64_of(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if is_ref(value) and value.dtype in _NARROW:
            self._keep(value, jax.new_ref(_upcast(value[...])))
            return self.float64_of(value)
        return _upcast(value)

    def _keep(self, array: Any, copy: Any) -> None:
        key, copies = id(array), self._copies
        copies[key] = weakref.ref(array, lambda _: copies.pop(key, None)), copy

    def __call__(self, op: Op) -> list[Any]:
        has_x64 = bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        # A Python number has the dtype that the program gives it.
        op.operands = [
            np.asarray(x, jax.typeof(x).dtype) if isinstance(x, float | complex) else x
            for x in op.operands
        ]
        compute = self._in_float64(op) if self._runs_in_float64(op) else None
        is_upcast = compute is not None
        if compute is None:
            native = op.run()
            types = list(map(jax.typeof, native))
            compute = lambda *_: list(map(_upcast, native))  # noqa: E731
        else:
            types = _types_of(op)
        with jax.enable_x64(True):
            own = {part.name: getattr(op, part.name) for part in fields(op)}
            own |= {"operands": list(map(self.float64_of, op.operands)), "compute": compute}
            wide = Float64Op(**own, native_op=op, types=types, is_upcast=is_upcast, has_x64=has_x64)
            results = self.observer(wide) if self.observer else wide.run()
            for ref, copy in zip(op.written, wide.written, strict=True):
                if is_upcast and copy is not ref:
                    ref[...] = copy[...].astype(ref.dtype)
                    self.written[id(ref)] = ref
            return list(map(self._rounded, results, types))

    def _rounded(self, wide: Any, kind: Any) -> Any:
        if getattr(kind, "dtype", None) not in _NARROW or dtype_of(wide) == dtype_of(kind):
            return wide
        array = _converted(wide, kind.dtype, kind.weak_type)
        self._keep(array, wide)
        return array

    def _runs_in_float64(self, op: Op) -> bool:
        """Another package's primitive may have its dtypes on record, as lineax's solver has."""
        if op.is_move or op.is_opaque or op.written or op.name in _BUILT_IN:
            return True
        try:
            if compute := self._in_float64(op):
                with jax.enable_x64(True):
                    compute(*map(self.float64_of, op.operands))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._leave_unchecked(op)
            return False
        return True

    def _leave_unchecked(self, op: Op) -> None:
        if (entry := not_run_in_float64(op.site())) not in self.unchecked:
            self.unchecked.append(entry)

    def _in_float64(self, op: Op) -> Any:
        """The function that computes `op` in float64. None for an op that runs as it is."""
        if op.is_move:
            return op.compute
        if not _has_narrow_dtype(op.operands, op.params):
            return None
        if op.name == "pallas_call" and op.equation:
            return lambda *operands: Float64Evaluator()(Op.of(op.equation, op.parent, operands))
        if op.is_opaque:
            self._leave_unchecked(op)
            return None
        if op.name in BITWISE or op.name in ("new_ref", "empty_ref"):
            return None
        if op.name == "reduce_precision":
            # jax.checkpoint rounds to the dtype's own digits. Fewer are asked for by the program.
            digits = jnp.finfo(op.operands[0].dtype).nmant  # type: ignore[no-untyped-call]
            return op.compute if op.params["mantissa_bits"] < digits else lambda x: [x]
        return op.with_params(float64_params(op.name, op.params, _retraced))


def _has_narrow_dtype(operands: Sequence[Any], params: dict[str, Any]) -> bool:
    dtypes = [*(getattr(x, "dtype", None) for x in operands), *params.values()]
    return any(isinstance(dtype, np.dtype) and dtype in _NARROW for dtype in dtypes)


def _wide_bindings(equation: Any) -> Iterator[Binding]:
    """The op in float64, and the casts of its results to the program's dtypes."""
    (native_op,) = as_written(equation)
    name = equation.primitive.name
    if name in BITWISE or not _has_narrow_dtype(native_op.types, equation.params):
        yield native_op
        return
    params = tuple(float64_params(name, equation.params, _retraced).items())
    yield Binding(native_op.primitive, params, tuple(map(_float64_type, native_op.types)), True)
    for result in _cast_by_jax(equation.outvars):
        yield _cast_binding(_float64_type(result), result)


def _rounding_bindings(equation: Any) -> Iterator[Binding]:
    """What `Float64Op.run_with_rounding` adds: the native op, and the casts of its operands."""
    if any(variable.aval.dtype in _NARROW for variable in equation.outvars):
        yield from as_written(equation)
        for operand in _cast_by_jax(equation.invars):
            yield _cast_binding(operand, _float64_type(operand))


def _cast_by_jax(variables: Sequence[Any]) -> list[Any]:
    return [v.aval for v in variables if v.aval.dtype in _NARROW and v.aval.size > SMALL]


def _cast_binding(old: Any, new: Any) -> Binding:
    params = tuple(_cast_params(new.dtype, new.weak_type).items())
    return Binding(primitives.convert_element_type_p, params, (old,), True)


def _cast_params(dtype: Any, is_weak: bool) -> dict[str, Any]:
    return {"new_dtype": dtype, "weak_type": is_weak, "sharding": None}


def _float64_type(kind: Any) -> Any:
    if kind.dtype not in _NARROW:
        return kind
    return kind.update(dtype=upcast_dtype(kind.dtype, FLOAT64), weak_type=False)


@lru_cache(256)
def _retraced(jaxpr: AnyJaxpr) -> AnyJaxpr:
    with jax.enable_x64(True):
        return Float64Evaluator().retraced(jaxpr)


def _types_of(op: Op) -> list[Any]:
    if op.is_move:
        return [jax.typeof(op.operands[0])]
    if op.equation:
        return [variable.aval for variable in op.equation.outvars]
    outputs = op.rerun(op.preserved())
    # The last output of a write is the Ref, which is not a result.
    return list(map(jax.typeof, outputs[:-1] if op.written else outputs))


def _upcast(value: Any) -> Any:
    if getattr(value, "dtype", None) not in _NARROW or is_ref(value):
        return value
    dtype = upcast_dtype(value.dtype, FLOAT64)
    return _converted(value, dtype, False) if is_array(value) else np.asarray(value, dtype)


def _converted(array: Any, dtype: Any, is_weak: bool) -> Any:
    if not is_weak and _is_for_numpy(array):
        with np.errstate(all="ignore"):
            return on_host.placed(np.asarray(array).astype(dtype))
    return bind(primitives.convert_element_type_p, _cast_params(dtype, is_weak), array)[0]
