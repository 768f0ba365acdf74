"""The usual cure for each way in which a NaN or an infinity is born."""

import cmath

from edgewise._nonfinite.tracker import Birth

_SAFE_OPERAND = "Clamp the operand before the operation, or find why it left the range."


def cure(birth: Birth, phase: str) -> str:
    if birth.site is None:
        return "Check the data, or the earlier step that wrote this value."
    if phase == "backward" and not birth.is_backward:
        return (
            "The value is finite, but its gradient is not: the derivative here is infinite, "
            "or a `where` drops this result and the gradient is zero times it. Make the operand "
            "safe before the operation, with a second `where` or a small epsilon."
        )
    op, operands = birth.site.op.lower(), [abs(value) for value in birth.operands]
    is_nan = cmath.isnan(birth.value)
    if any(map(cmath.isnan, birth.operands)) or (is_nan and not operands):
        return "The program writes this NaN itself, as a fill value or for an index out of range."
    if any(map(cmath.isinf, birth.operands)):
        return (
            "An infinity that was meant as a mask is used as a number, as when a whole row is "
            "masked. Keep one element of each row, or mask with the dtype's lowest finite value."
        )
    if birth.is_backward and (is_nan or 0 in operands or "cos" in op or "sin" in op):
        return (
            "The derivative is infinite or undefined at this operand, as that of a root or a norm "
            "is at zero. Add a small epsilon inside the operation, not after it."
        )
    if any(name in op for name in ("div", "reciprocal", "integer_pow")) and operands[-1:] == [0]:
        tiny = " In float16, one below 6e-8 is itself zero." * (birth.dtype == "float16")
        return f"The divisor is zero. Add an epsilon to it, or skip the empty case.{tiny}"
    if any(name in op for name in ("sqrt", "log", "pow", "acos", "asin", "atanh")) and (
        is_nan or 0 in operands or op in ("log1p", "atanh")
    ):
        return f"The operand is outside the function's domain, or on its edge. {_SAFE_OPERAND}"
    if is_nan and max(operands) > 1e18:
        return "Something overflows inside the operation. Find what made its operand so large."
    if is_nan:
        return f"The operation is undefined for these operands. {_SAFE_OPERAND}"
    if birth.dtype == "float16":
        lower = "lower the loss scale" if birth.is_backward else "scale the operands down"
        return f"float16 ends at 65,504. Compute this in float32 or bfloat16, or {lower}."
    if "exp" in op:
        return "The exponential overflows. Subtract the largest operand first, or work in logs."
    return (
        f"The result overflows {birth.dtype}. If values grow step by step, find what drives them."
    )
