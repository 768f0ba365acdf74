"""Tells which of a JAX program's conversions nobody asked for.

A conversion counts if it converts an operand of one call into JAX, because of another operand of
that call, and the new dtype comes out of the call. That leaves out casts, which have no other
operand, and accumulators, whose dtype stays inside.
"""

import ast
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from edgewise._backends.jax.arguments import Arguments
from edgewise._backends.jax.jaxprs import FOREIGN, inner_jaxprs, opened
from edgewise._backends.jax.walk import Op, Walk, eagerly, traced
from edgewise._checks.promotions.conversion import Conversion, Operand
from edgewise._core.backend import PRECISIONS, Unchecked, cannot_walk
from edgewise._core.call import Call
from edgewise._core.stack import Frame, live_frames

_SAME_DATA = {
    *("broadcast_in_dim", "convert_element_type", "copy", "expand_dims", "reshape", "squeeze"),
    *("stage", "transpose"),
}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Only their first operand is data.
_INDEXING = {"gather", "dynamic_slice"}
_FLOATING_ONLY = {
    *("acos", "asin", "atan", "atan2", "cos", "cosh", "div", "erf", "exp", "exp2", "expm1", "log"),
    *("log1p", "logistic", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh"),
}
# A trace does not show which layer it is in, nor the dtype that the layer was given.
_UNKNOWN_LAYER = "?"


@dataclass(eq=False)
class _Value:
    aval: Any
    # The call into JAX that made it. None for an input or a constant.
    call: "_LibraryCall | None" = None
    # The value that it is a reshaped or converted copy of, within that call.
    original: "_Value | None" = None
    is_literal: bool = False
    # It holds only what Python numbers put there, as the result of where(mask, 0.0, -inf) does.
    is_picked: bool = False

    @property
    def dtype(self) -> str:
        return str(getattr(self.aval, "dtype", "bool"))

    @property
    def is_python_number(self) -> bool:
        return bool(getattr(self.aval, "weak_type", False)) and (
            not self.aval.shape or self.is_picked
        )


@dataclass(eq=False)
class _LibraryCall:
    key: object
    candidates: list[Conversion] = field(default_factory=list)
    # The dtypes of the results that the rest of the program reads, and of the latest ones.
    escaped: set[str] = field(default_factory=set)
    latest: set[str] = field(default_factory=set)

    def conversions(self) -> Iterator[Conversion]:
        visible = self.escaped | self.latest
        for found in self.candidates:
            is_comparison = found.site.op in _COMPARISONS and visible == {"bool"}
            if found.after in visible or is_comparison:
                yield found
                return


class _Conversions(Walk[_Value]):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_LibraryCall] = []
        self.unchecked: list[Unchecked] = []
        # Only the live stack shows the lines of a backward rule.
        self.needs_eager_run = False
        self._eager: dict[int, _Value] = {}

    def constant(self, value: Any, aval: Any, op: Op | None) -> _Value:
        return _Value(aval, is_literal=op is not None)

    def apply(self, op: Op, operands: list[_Value]) -> list[_Value]:
        results = self._record(op, operands, [variable.aval for variable in op.equation.outvars])
        if op.name in FOREIGN and not inner_jaxprs(op.params):
            reason = "it runs outside of JAX, so its conversions cannot be seen"
            self.unchecked.append(Unchecked(f"`{op.name}` at {op.site().lines[0]}", reason))
        for body in inner_jaxprs(op.params):
            self.escape(self.run(body, [_Value(v.aval) for v in opened(body)[0].invars], op))
        return results

    def apply_eagerly(self, op: Op, arrays: Sequence[Any]) -> list[Any]:
        results = op.bind(arrays)
        operands = [self._eager.get(id(a)) or _Value(jax.typeof(a)) for a in arrays]
        if inner_jaxprs(op.params):
            body = inner_jaxprs(op.params)[0]
            self.run(body, [_Value(v.aval) for v in opened(body)[0].invars], op)
        values = self._record(op, operands, list(map(jax.typeof, results)))
        for result, value in zip(results, values, strict=True):
            if isinstance(result, jax.Array) and not any(result is array for array in arrays):
                self._eager[id(result)] = value
                weakref.finalize(result, self._eager.pop, id(result), None)
        return results

    def escape(self, values: Sequence[_Value]) -> None:
        for value in values:
            if value.call:
                value.call.escaped.add(value.dtype)

    def _record(self, op: Op, operands: list[_Value], avals: list[Any]) -> list[_Value]:
        # The casts of a built-in derivative only mirror those of the forward pass.
        if op.is_backward and not op.is_in_backward_rule:
            return [_Value(aval) for aval in avals]
        norm = _outside_flax_norm(op)
        if not self.calls or self.calls[-1].key != (norm or op.users_frames):
            self.calls.append(_LibraryCall(norm or op.users_frames))
        call = self.calls[-1]
        self.escape([value for value in operands if value.call is not call])
        results = [_Value(aval, call) for aval in avals]
        call.latest = {result.dtype for result in results}
        originals = [v.original if v.call is call and v.original else v for v in operands]
        if (
            op.is_backward
            and op.equation
            and len({value.dtype for value in operands + results}) > 1
        ):
            self.needs_eager_run = True
        elif op.name in _SAME_DATA:
            results[0].original = originals[0]
            results[0].is_picked = originals[0].is_python_number and originals[0].is_picked
            self._check_layer(op, call, operands[0], results[0])
        elif results and not norm:
            results[0].is_picked = op.name == "select_n" and all(
                value.is_python_number for value in originals[1:]
            )
            call.candidates += _candidates(op, call, operands, originals, results[0])
        return results

    def _check_layer(self, op: Op, call: _LibraryCall, operand: _Value, result: _Value) -> None:
        """Flax promotes with explicit casts, on behalf of a layer that was given no dtype."""
        promotes = any(
            f.code.co_name == "promote_dtype" for f in op.users_frames[:2] if _in_flax(f)
        )
        if not (promotes or _outside_flax_norm(op)) or not _is_widened(operand, result.dtype):
            return
        name = _UNKNOWN_LAYER
        if not op.equation:
            layers = (frame.f_locals.get("self") for frame in live_frames())
            layer = next((item for item in layers if hasattr(item, "param_dtype")), None)
            if layer is None or layer.dtype is not None:
                return
            name = type(layer).__name__
        call.candidates.append(Conversion(op.site(name), "layer", _operand(operand), result.dtype))


def _in_flax(frame: Frame) -> bool:
    return "flax" in frame.code.co_filename


def _outside_flax_norm(op: Op) -> tuple[Frame, ...]:
    """The callers of the normalization layer that `op` is in, which accumulates as a mean does."""
    frames = op.users_frames
    inside = [
        i for i, f in enumerate(frames) if _in_flax(f) and "normalization" in f.code.co_filename
    ]
    return frames[inside[-1] + 1 :] or frames[-1:] if inside else ()


def _candidates(
    op: Op, call: _LibraryCall, operands: list[_Value], originals: list[_Value], result: _Value
) -> Iterator[Conversion]:
    positions = _data_positions(op, len(operands))
    # These two take mixed dtypes as they are.
    is_product = op.name in ("dot_general", "conv_general_dilated")
    given = {i: originals[i] for i in positions if originals[i].call is not call}
    for i, value in given.items():
        after = result.dtype if is_product else operands[i].dtype
        if value.dtype in (after, "bool") or value.is_python_number or value.is_literal:
            continue
        if _names_a_dtype(op):
            return
        others = {
            j: other for j, other in given.items() if other.dtype not in (value.dtype, "bool")
        }
        # An operand that has the new dtype explains it best, then any other that has its own.
        j = min(
            others,
            key=lambda j: (others[j].is_python_number, others[j].dtype != after),
            default=None,
        )
        site, converted = op.site(), _operand(value, i)
        cause = None if j is None else _operand(others[j], j)
        is_from_integer = "int" in value.dtype and "int" not in after
        if cause and op.name.startswith("scatter") and i == 0 and _is_widened(value, after):
            yield Conversion(
                site, "store", cause._replace(position=None), value.dtype, _operand(value)
            )
        elif cause and value.aval.weak_type and not is_from_integer:
            if not _is_widened(value, after) and "int" not in after:
                yield Conversion(site, "weak", converted, after, cause)
        elif (
            is_from_integer
            and op.name in _FLOATING_ONLY
            and (j is None or others[j].is_python_number or others[j].is_literal)
        ):
            yield Conversion(site, "integer", converted, after)
        elif cause and (is_from_integer or _is_widened(value, after)):
            yield Conversion(site, "mixed", converted, after, cause)


def _names_a_dtype(op: Op) -> bool:
    """A jaxpr does not show it for a call that joins arrays, so this reads the source."""
    if op.name not in ("concatenate", "stack") or not op.users_frames:
        return False
    match op.users_frames[0].syntax:
        case ast.Expr(ast.Call(function, args, keywords)):
            is_positional = len(args) > 1 and ast.unparse(function).endswith("array")
            return is_positional or any(keyword.arg == "dtype" for keyword in keywords)
    return False


def _data_positions(op: Op, count: int) -> Sequence[int]:
    if op.name in _INDEXING or (inner_jaxprs(op.params) and not op.name.startswith("scatter")):
        return []
    if op.name.startswith("scatter"):
        return [0, 2]
    return [0, 1] if op.name == "dynamic_update_slice" else range(count)


def _is_widened(value: _Value, after: str) -> bool:
    if ("float" not in value.dtype and "int" not in value.dtype) or "key" in value.dtype + after:
        return False
    return jax.numpy.dtype(after).itemsize > jax.numpy.dtype(value.dtype).itemsize and not (
        "complex" in after and PRECISIONS.get(value.dtype) is PRECISIONS[after]
    )


def _operand(value: _Value, position: int | None = None) -> Operand:
    return Operand(value.dtype, tuple(value.aval.shape), position)


def conversions(call: Call) -> tuple[list[Conversion], list[Unchecked]]:
    arguments, walk = Arguments(call), _Conversions()

    def function(arrays: dict[int, Any]) -> list[Any]:
        leaves = jax.tree.leaves(arguments.invoke(arrays))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def found(walk: _Conversions) -> list[Conversion]:
        return [conversion for made in walk.calls for conversion in made.conversions()]

    if (jaxpr := traced(function, arguments.arrays)) is not None:
        walk.escape(walk.run(jaxpr, [_Value(v.aval) for v in opened(jaxpr)[0].invars]))
        if not walk.needs_eager_run and all(c.site.op != _UNKNOWN_LAYER for c in found(walk)):
            return found(walk), list(dict.fromkeys(walk.unchecked))
    eager, copies = _Conversions(), arguments.copies()
    try:
        eagerly(lambda: function(copies), eager.apply_eagerly)
    except Exception as error:
        # This raises if the fault is fn's own.
        function(arguments.copies())
        walk.unchecked.append(Unchecked("fn", cannot_walk(error)))
    # The trace also has the branches that were not taken.
    seen = {conversion.site.lines[0] for conversion in found(eager)}
    untaken = [c for c in found(walk) if c.site.lines[0] not in seen and c.reason != "layer"]
    return found(eager) + untaken, list(dict.fromkeys(walk.unchecked))
