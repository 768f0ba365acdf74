"""Follows each NaN and infinity through a JAX program, by putting a label on it."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from edgewise._backends.jax.arguments import Arguments
from edgewise._backends.jax.arrays import dtype_of, host, is_finite, is_floating
from edgewise._backends.jax.evaluator import Evaluator, Value
from edgewise._backends.jax.jaxprs import FOREIGN
from edgewise._backends.jax.walk import Op, eagerly
from edgewise._checks.nonfinite.tracker import (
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
    *("div", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "igamma", "igammac"),
    *("imag", "integer_pow", "lgamma", "log", "log1p", "logistic", "max", "min", "mul", "neg"),
    *("pow", "real", "reduce_precision", "rem", "round", "rsqrt", "sign", "sin", "sinh", "sqrt"),
    *("square", "stop_gradient", "sub", "tan", "tanh"),
}
# Made-up operands would give these new NaNs, or would repeat their side effects.
_NOT_RERUN = {"cholesky", "custom_linear_solve", "eig", "eigh", "lu", "svd", "triangular_solve"}


class Follower(Evaluator):
    def __init__(self, arguments: Arguments) -> None:
        super().__init__()
        self.arguments, self.tracker = arguments, Tracker()
        self.in_backward_rules: list[int] = []
        self._eager: dict[int, Labels] = {}
        self._last_scalar: Labels | None = None

    def constant(self, value: Any, aval: Any, op: Op | None) -> Value:
        value = super().constant(value, aval, op).array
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

    def compute(self, op: Op, operands: list[Value]) -> list[Value]:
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
        if len(self.tracker.births) > births and (op.inner_frames or op.hides_backward_rule):
            self.in_backward_rules += range(births, len(self.tracker.births))
        return list(map(Value, results, labels))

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
