"""Evaluates a jaxpr op by op, and its loops step by step. Labels stay with their elements."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from edgewise._backends.jax.arrays import is_finite
from edgewise._backends.jax.walk import Op, Walk, scan_parts
from edgewise._checks.nonfinite.tracker import BORN_HERE, Array, Labels, Mask


class Value(NamedTuple):
    array: Any
    labels: Labels | None = None


class Evaluator(Walk[Value]):
    def constant(self, value: Any, aval: Any, op: Op | None) -> Value:
        return Value(value if op is None or aval is None else np.asarray(value, aval.dtype))

    def compute(self, op: Op, operands: list[Value]) -> list[Value]:
        """An operation that is no loop or branch."""
        return [Value(result) for result in op.bind([operand.array for operand in operands])]

    def apply(self, op: Op, operands: list[Value]) -> list[Value]:
        if op.name == "scan":
            return self._scan(op, *scan_parts(op, operands))
        if op.name == "while":
            return self._while(op, operands)
        if op.name == "cond":
            return self.run(op.params["branches"][int(operands[0].array)], operands[1:], op)
        return self.compute(op, operands)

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
