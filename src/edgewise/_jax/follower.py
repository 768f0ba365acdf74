"""Evaluates a JAX program op by op, with a label on each NaN and infinity."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from edgewise._jax.arguments import Arguments
from edgewise._jax.jaxprs import FOREIGN
from edgewise._jax.walk import Op, Walk, eagerly, scan_parts
from edgewise._nonfinite.tracker import (
    BORN_HERE,
    Array,
    Labels,
    Mask,
    Step,
    Tracker,
    is_same_array,
)

_POINTWISE = {
    *("abs", "acos", "acosh", "add", "add_any", "asin", "asinh", "atan", "atan2", "atanh", "cbrt"),
    *("ceil", "clamp", "complex", "conj", "convert_element_type", "copy", "cos", "cosh", "digamma"),
    *(
        "div",
        "erf",
        "erf_inv",
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "floor",
        "igamma",
        "igammac",
        "imag",
    ),
    *(
        "integer_pow",
        "lgamma",
        "log",
        "log1p",
        "logistic",
        "max",
        "min",
        "mul",
        "neg",
        "pow",
        "real",
    ),
    *("reduce_precision", "rem", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "square"),
    *("stop_gradient", "sub", "tan", "tanh"),
}
# Made-up operands would give these new NaNs, or would repeat their side effects.
_NOT_RERUN = {"cholesky", "custom_linear_solve", "eig", "eigh", "lu", "svd", "triangular_solve"}


class Value(NamedTuple):
    array: Any
    labels: Labels | None = None


class Follower(Walk[Value]):
    def __init__(self, arguments: Arguments) -> None:
        super().__init__()
        self.arguments, self.tracker = arguments, Tracker()
        self.in_backward_rules: list[int] = []
        self._eager: dict[int, Labels] = {}
        self._last_scalar: Labels | None = None

    def constant(self, value: Any, aval: Any, op: Op | None) -> Value:
        if op is not None and aval is not None:
            value = np.asarray(value, aval.dtype)
        if is_finite(value):
            return Value(value)
        values, dtype = host(value), dtype_of(value)
        place = next(self._places_of(values), None)
        if place is None and op is not None and not values.ndim:
            return Value(value, self.tracker.written(values, dtype, op.site(), op.is_backward))
        return Value(value, self.tracker.given(values, dtype, place or (None, "a constant")))

    def _places_of(self, values: Array) -> Iterator[tuple[int | None, str]]:
        def matches(item: Any) -> bool:
            is_alike = is_floating(item) and np.shape(item) == values.shape
            return is_alike and is_same_array(host(item), values)

        arguments = self.arguments
        yield from (arguments.place(i) for i, leaf in enumerate(arguments.leaves) if matches(leaf))
        yield from ((p.argnum, p.path) for p in arguments.call.reached if matches(p.item))

    def discard(self, op: Op, value: Value) -> None:
        # jax.grad computes the loss, and drops it.
        if value.labels is not None and not np.ndim(value.array) and not op.is_backward:
            self.tracker.note_loss(value.labels if "jvp(" in str(op.source.name_stack) else None)

    def apply(self, op: Op, operands: list[Value]) -> list[Value]:
        if op.name == "scan":
            return self._scan(op, *scan_parts(op, operands))
        if op.name == "while":
            return self._while(op, operands)
        if op.name == "cond":
            return self.run(op.params["branches"][int(operands[0].array)], operands[1:], op)
        results = op.bind([operand.array for operand in operands])
        if op.name == "empty" or all(map(is_finite, results)):
            return [Value(result) for result in results]
        floats = [i for i, operand in enumerate(operands) if is_floating(operand.array)]

        def rerun(masks: dict[int, Mask]) -> list[Array]:
            arrays = [operand.array for operand in operands]
            for i, mask in ((floats[position], mask) for position, mask in masks.items()):
                arrays[i] = np.where(mask, 0.5, host(arrays[i])).astype(jnp.result_type(arrays[i]))
            return [host(x) if is_floating(x) else np.zeros(()) for x in op.bind(arrays)]

        births = len(self.tracker.births)
        labels = self.tracker.follow(
            Step(
                op.site,
                op.is_backward,
                op.name in _POINTWISE,
                [partial(host, operands[i].array) for i in floats],
                [operands[i].labels for i in floats],
                [None if is_finite(result) else host(result) for result in results],
                [dtype_of(result) for result in results],
                None if op.name in _NOT_RERUN or op.name in FOREIGN else rerun,
            )
        )
        if len(self.tracker.births) > births and (op.inner_frames or op.is_in_backward_rule):
            self.in_backward_rules += range(births, len(self.tracker.births))
        return list(map(Value, results, labels))

    def _scan(
        self, op: Op, consts: list[Value], carry: list[Value], xs: list[Value]
    ) -> list[Value]:
        length, outputs = op.params["length"], op.equation.outvars[len(carry) :]
        rows: list[list[Value]] = []
        for step in range(length)[:: -1 if op.params["reverse"] else 1]:
            args = [*consts, *carry, *(_row(x, step) for x in xs)]
            results = self.run(op.params["jaxpr"], args, op, step)
            carry, row = results[: len(carry)], results[len(carry) :]
            rows.append(row)
        rows = rows[::-1] if op.params["reverse"] else rows
        return carry + [_stacked([row[i] for row in rows], v.aval) for i, v in enumerate(outputs)]

    def _while(self, op: Op, operands: list[Value]) -> list[Value]:
        split = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
        for_test, for_body, carry = (
            operands[: split[0]],
            operands[slice(*split)],
            operands[split[1] :],
        )
        step = 0
        # Under vmap there is one test for each lane, and a lane that is done keeps its carry.
        while (
            going := np.asarray(
                self.run(op.params["cond_jaxpr"], for_test + carry, op, step)[0].array
            )
        ).any():
            new = self.run(op.params["body_jaxpr"], for_body + carry, op, step)
            carry = new if going.all() else list(map(partial(_chosen, going), new, carry))
            step += 1
        return carry

    def follow_eagerly(self, program: Callable[[dict[int, Any]], list[Any]]) -> list[Value]:
        copies = self.arguments.copies()
        results = eagerly(lambda: program(copies), self.apply_eagerly)
        return [
            Value(x, self._eager.get(id(x)) if isinstance(x, jax.Array) else self._last_scalar)
            for x in results
        ]

    def apply_eagerly(self, op: Op, arrays: Sequence[Any]) -> list[Any]:
        operands = [
            Value(array, self._eager[id(array)])
            if id(array) in self._eager
            else self._keep(self.constant(array, None, op))
            for array in arrays
        ]
        return [self._keep(result).array for result in self.enter(op, operands)]

    def _keep(self, value: Value) -> Value:
        if value.labels is not None and isinstance(value.array, jax.Array):
            self._eager[id(value.array)] = value.labels
            weakref.finalize(value.array, self._eager.pop, id(value.array), None)
            # A Python number among the results was most likely read from this.
            self._last_scalar = self._last_scalar if value.array.ndim else value.labels
        return value


def _row(value: Value, step: int) -> Value:
    row = jax.lax.dynamic_index_in_dim(value.array, step, keepdims=False)
    if value.labels is None or is_finite(row):
        return Value(row)
    return Value(
        row, value.labels if isinstance(value.labels, int) else np.asarray(value.labels[step])
    )


def _stacked(rows: list[Value], aval: Any) -> Value:
    if not rows:
        return Value(jnp.zeros(aval.shape, aval.dtype))
    # XLA would take long to compile a concatenation of thousands.
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    arrays = [row.array for row in rows]
    array = jnp.stack(arrays) if is_key else jnp.asarray(np.stack(arrays))
    if all(row.labels is None for row in rows):
        return Value(array)
    return Value(array, np.stack([_dense_labels(row) for row in rows]))


def _chosen(going: Mask, new: Value, old: Value) -> Value:
    going = going.reshape(going.shape + (1,) * (np.ndim(new.array) - going.ndim))
    array = jnp.where(going, new.array, old.array)
    if is_finite(array):
        return Value(array)
    return Value(array, np.where(going, _dense_labels(new), _dense_labels(old)))


def _dense_labels(value: Value) -> Array:
    labels = BORN_HERE if value.labels is None else value.labels
    return np.broadcast_to(np.asarray(labels, np.int32), np.shape(value.array))


def dtype_of(array: Any) -> str:
    return str(getattr(array, "dtype", "float64"))


def is_floating(item: Any) -> bool:
    is_array = isinstance(item, jax.Array | np.ndarray | np.generic)
    return jnp.issubdtype(item.dtype, jnp.inexact) if is_array else isinstance(item, float)


def host(array: Any) -> Array:
    values = np.asarray(array)
    return values.astype(np.float32) if values.itemsize < 4 else values


def is_finite(array: Any) -> bool:
    if isinstance(array, float):
        return math.isfinite(array)
    if not is_floating(array):
        return True
    if isinstance(array, jax.Array) and next(iter(array.devices())).platform != "cpu":
        return bool(jnp.isfinite(array).all())
    return bool(np.isfinite(array).all())
