"""The usual cure for each way in which a NaN or an infinity is born."""

import cmath

from edgewise._checks.nonfinite.tracker import Birth

_DOMAINS = ("sqrt", "log", "pow", "acos", "asin", "atanh")
_COLLECTIVES = ("allreduce", "allgather", "alltoall", "reducescatter", "recv")
_SECOND_WHERE = (
    "If a `where` drops this result, the gradient is zero times it: guard the operand with a "
    "second `where`."
)


def cure(birth: Birth, phase: str) -> str:
    if birth.site is None:
        return "Check the data, or the earlier step that wrote this value."
    op = birth.site.op.lower()
    sizes = [abs(value) for value in birth.operands]
    if op.replace("_", "").startswith(_COLLECTIVES):
        return "It comes from another rank. That rank's report has the line."
    if birth.is_backward and (cmath.isnan(birth.value) or 0 in sizes or "cos" in op or "sin" in op):
        return (
            "The derivative is infinite or undefined here, as that of a root or a norm is at zero. "
            f"Add a small epsilon inside the operation, not after it. {_SECOND_WHERE}"
        )
    reason = _reason(birth, op, sizes)
    if phase == "backward" and not birth.is_backward:
        if 0 in sizes:
            # JAX computes a slope during the forward pass, so the operation may be part of one.
            reason += " The slope of a root or a norm at zero does this: add an epsilon inside it."
        return f"The loss is finite, but its gradient uses this value. {reason} {_SECOND_WHERE}"
    return reason


def _reason(birth: Birth, op: str, sizes: list[float]) -> str:
    is_nan = cmath.isnan(birth.value)
    if op == "gather":
        return "An index is out of range, and JAX fills its place with NaN. Check the indices."
    if any(map(cmath.isnan, sizes)) or (is_nan and not sizes):
        return "The program writes this NaN itself, as a fill value."
    if any(map(cmath.isinf, sizes)):
        is_product = any(name in op for name in ("mul", "mm", "dot"))
        how = "is multiplied by zero" if is_product else "is used as a number, as in a masked row"
        return (
            f"An infinity from a mask, or from the maximum of nothing, {how}. Select with `where` "
            "and keep one element of each row, or mask with the dtype's lowest finite value."
        )
    if any(name in op for name in ("div", "reciprocal", "integer_pow")) and sizes[-1:] == [0]:
        tiny = " In float16, an epsilon of 1e-8 is itself zero." * (birth.dtype == "float16")
        return f"The divisor is zero. Keep it away from zero, or skip the empty case.{tiny}"
    is_at_edge = is_nan or 0 in sizes or op in ("log1p", "atanh")
    if birth.is_pointwise and is_at_edge and any(name in op for name in _DOMAINS):
        return (
            "The operand is outside the function's domain, or on its edge. Clamp it before the "
            "operation, or find why it left the range."
        )
    if "ctc" in op:
        return "No alignment exists, as when a target is longer than its input."
    if is_nan and max(sizes) > 1e18:
        return "Something overflows inside the operation. Find what made its operand so large."
    if is_nan:
        return (
            "The operation is undefined here. Look for a division by zero inside it, as in a mean "
            "of nothing, a loss with every label ignored, or the spread of one element."
        )
    if birth.dtype == "float16":
        lower = "lower the loss scale" if birth.is_backward else "scale the operands down"
        return f"float16 ends at 65,504. Compute this in float32 or bfloat16, or {lower}."
    if "exp" in op:
        return "The exponential overflows. Keep its operand below zero, or work in logarithms."
    return f"The result overflows {birth.dtype}. If values grow step by step, find what drives it."
