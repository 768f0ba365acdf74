"""Chooses a cure for a NaN or an infinity from the values seen. Where none fits, there is none."""

import cmath
import math

from edgewise._checks.nonfinite.clues import plain_name
from edgewise._checks.nonfinite.singular import POLES
from edgewise._checks.nonfinite.tracker import SAVED_BY_FORWARD, Birth
from edgewise._core.dtypes import narrowest
from edgewise._core.report import number

# The tests apply each of these to a program that gets it.
ADVICE = {
    "input": "Check the data, or the earlier step that wrote this value.",
    "masked too late": (
        "It does not reach the loss, so something masks it, but too late: the gradient is zero "
        "times it. Replace it before any arithmetic, with `where` or `nan_to_num`, and keep the "
        "mask."
    ),
    "another rank": "It comes from another rank. That rank's report has the line.",
    "compiled": (
        "Op by op it is finite, so no one line is at fault. The compiler rounds differently, "
        "which can push a value over the edge of a domain, as when a difference that should be "
        "zero goes under a root. Clamp such operands."
    ),
    "no forward": (
        "The forward pass ran before this call, so its line and its operands could not be seen. "
        "Pass a function that computes the loss, with `grad=True`."
    ),
    "kernel": (
        "What `{op}` does inside cannot be seen. Write its formula in plain operations, and "
        "search that on the same operands."
    ),
    "written": (
        "The program writes this NaN itself, as a fill value or in data from Python or NumPy. "
        "Fill with a finite one, or check that data."
    ),
    "index": "An index is out of range, and JAX fills its place with NaN. Check the indices.",
    "mask times zero": (
        "An infinity, as from a mask, is multiplied by zero. Select with `where` in place of the "
        "product, or mask with the dtype's lowest finite value."
    ),
    "mask as a number": (
        "`{op}` uses an infinity as a number, as it does for a row that is all masked. Keep one "
        "element of each row, or fill with the dtype's lowest finite value."
    ),
    "mask too large": (
        "The operand {lowest} looks like a mask, and here it leaves {dtype}, which ends at "
        "{largest}. Mask once, with `where` and the lowest finite {dtype}."
    ),
    "zero divisor": (
        "In `{op}`, the divisor is zero. Keep it at least {epsilon} from zero, or skip the empty "
        "case."
    ),
    "small divisor": (
        "In `{op}`, the divisor is so near zero that the quotient overflows {dtype}. Keep it "
        "further from zero, with a larger `eps` if it has one."
    ),
    "lost epsilon": (
        "The epsilon that should keep this from zero is itself zero in {dtype}, which holds "
        "nothing below {smallest}. Raise `eps` to {epsilon}, or compute this in {wider}. An "
        "optimizer computes in the dtype of its weights."
    ),
    "lost margin": (
        "A value is clamped at one, since {dtype} drops a margin below {eps}, and its distance "
        "from one is then zero. Leave at least that margin."
    ),
    "saturated": (
        "{step} is given a zero that comes from rounding an exponential, a softmax or a sigmoid. "
        "Work from its operand instead, with `log_softmax`, `softplus` or `logsumexp`."
    ),
    "masked zero": (
        "{step} is given a zero that is the exponential of a mask. Replace the masked elements "
        "before it, with `where`, or mask with a finite value and use `log_softmax`."
    ),
    "underflow": (
        "{step} is given a zero that is a small number, lost in a product or a cast. Compute that "
        "in {wider}, scale it up first, or sum logarithms in place of a product."
    ),
    "domain": (
        "{step} is given {operand}, and its domain is {domain}. Clamp the operand to a little "
        "inside that, or find why it left."
    ),
    "negative base": (
        "{step} is given the negative base {operand}, which has no fractional power, nor a slope "
        "along the exponent. Clamp it to above zero, or take its magnitude."
    ),
    "root at zero": (
        "`{op}` takes a root of zero, where the slope is infinite. Add an epsilon of {epsilon} "
        "under the root, not after it. A norm or a spread must be written out for that."
    ),
    "edge of the domain": (
        "{step} is given {operand}, the edge of its domain, where its slope is infinite. Clamp "
        "the operand to at least {eps} inside, since {dtype} drops a smaller margin."
    ),
    "both zero": (
        "Both operands of `{op}` are zero, where it has no slope. Replace the second one there, "
        "with `where`."
    ),
    "near a pole": (
        "{step} is given a value so near zero that its slope overflows {dtype}. Keep that at "
        "least {epsilon} from zero."
    ),
    "no derivative": (
        "The derivative of `{op}` divides by zero here, as the second one of a norm does at zero. "
        "Keep its operand off that point, or write it out with an epsilon inside."
    ),
    "repeated singular values": (
        "The matrix has repeated singular values, and the derivative of its vectors divides by "
        "their difference. Use `svdvals` if the values are enough, or make them distinct with a "
        "little noise."
    ),
    "repeated eigenvalues": (
        "The matrix has repeated eigenvalues, and the derivative of its vectors divides by their "
        "difference. Use `eigvalsh` or `eigvals` if the values are enough, or make them distinct "
        "with a little noise."
    ),
    "singular": (
        "`{op}` is given a matrix that is singular, or nearly. Add a small multiple of the "
        "identity, or drop the rows or columns that depend on others."
    ),
    "not positive definite": (
        "`{op}` is given a matrix that is not positive definite. Add a multiple of the identity "
        "that outweighs its lowest eigenvalue."
    ),
    "too few": (
        "`{op}` has too few elements to average: none, or one for a spread. Skip that case."
    ),
    "all ignored": (
        "Every label is ignored, or has no weight, so the mean is of nothing. Skip such a batch, "
        "or sum the loss and divide by at least one."
    ),
    "no alignment": (
        "No alignment exists, as when a target is longer than its input. Drop such samples, or "
        "pass `zero_infinity=True`."
    ),
    "exponential": (
        "{step} is given {operand}, and overflows {dtype}, which ends at {largest}. Subtract the "
        "maximum first, or use `softmax`, `logsumexp`, `sigmoid` or `softplus`, which do not."
    ),
    "narrow": (
        "`{op}` overflows {dtype}, which ends at {largest}. Use float32 or bfloat16 here, or scale "
        "its operands down."
    ),
    "narrow gradient": (
        "At `{op}` the gradient overflows {dtype}, which ends at {largest}. Lower the loss scale, "
        "or keep the operands, and what they come from, in float32 or bfloat16."
    ),
    "overflow": (
        "`{op}` overflows {dtype}, which ends at {largest}. Find what makes its operands so "
        "large, such as a step size with which they grow."
    ),
    "gradient overflow": (
        "The gradient overflows {dtype} at `{op}`. Find what makes it grow on its way back, such "
        "as a long product of weights."
    ),
    "small epsilon": "In float16, an `eps` of 1e-8 is itself zero.",
    "second where": (
        "If a `where` drops this result, the gradient is zero times it: guard the operand with a "
        "second `where`."
    ),
}

_DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "rsqrt", "xlogy", "lgamma", "digamma"), "above zero"),
    **dict.fromkeys(("atanh", "erfinv", "erf_inv"), "between -1 and 1"),
    **dict.fromkeys(("acos", "asin"), "from -1 to 1"),
    "sqrt": "from zero up",
    "acosh": "from 1 up",
    "log1p": "above -1",
    "logit": "between 0 and 1",
}
_LARGEST = {
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
    "float16": 65504.0,
    "bfloat16": 3.3895313892515355e38,
    "float32": 3.4028234663852886e38,
    "float64": 1.7976931348623157e308,
}
_COLLECTIVES = ("allreduce", "allgather", "alltoall", "reducescatter", "recv")
_PRODUCTS = ("mul", "mm", "bmm", "mv", "dot", "dot_general", "addmm", "addcmul")
_SOLVERS = ("inv", "solve", "slogdet", "triangular_solve", "solve_triangular")
_POWERS = ("pow", "integer_pow", "prod", "reduce_prod", "cumprod", "matrix_exp")
_CASTS = ("convert_element_type", "to_copy", "copy")
# What may overflow inside and come out as a NaN. A sum of products does so from its square root.
_HUGE = {"float16": 256.0, "float64": 1e154}


def cure(birth: Birth, is_backward: bool) -> str:
    """`is_backward` says that it reaches a gradient, and not the loss."""
    if birth.place == (None, SAVED_BY_FORWARD):
        return ADVICE["no forward"]
    if birth.site is None:
        return ADVICE["masked too late" if is_backward and not birth.is_backward else "input"]
    if not (kind := _kind(birth)):
        return ""
    kinds = [kind]
    if kind in ("zero divisor", "domain") and birth.dtype == "float16" and _operand(birth) == 0:
        kinds.append("small epsilon")
    if is_backward and birth.is_pointwise and not birth.is_derivative and kind != "both zero":
        kinds.append("second where")
    return " ".join(ADVICE[kind] for kind in kinds).format(**_facts(birth))


def _kind(birth: Birth) -> str:
    name, operands = plain_name(birth.operation), birth.operands
    if birth.clue == "masked zero" and birth.function == "logsumexp":
        return "mask as a number"
    if birth.clue:
        return birth.clue
    if name.replace("_", "").startswith(_COLLECTIVES):
        return "another rank"
    if name == "gather":
        return "index"
    if any(map(cmath.isinf, operands)) and (birth.is_pointwise or birth.value != -math.inf):
        return "mask times zero" if name in _PRODUCTS else "mask as a number"
    if kind := _of_function(plain_name(birth.function), birth):
        return kind
    if not operands:
        return "written"
    # A step of a derivative has operands that the user never sees.
    if birth.is_pointwise and not birth.is_derivative and (kind := _of_element(name, birth)):
        return kind
    return _of_overflow(name, birth)


def _of_function(function: str, birth: Birth) -> str:
    """For those that fail in one way only, unless they overflow."""
    if _is_huge(birth):
        return ""
    is_nan = cmath.isnan(birth.value)
    if function.startswith(("cholesky", "cho_factor")):
        return "not positive definite"
    if function.removesuffix("_ex") in _SOLVERS:
        return "singular"
    if "ctc" in function:
        return "no alignment"
    if is_nan and function.startswith("nll_loss"):
        return "all ignored"
    if is_nan and function.removeprefix("nan") in ("mean", "var", "std", "var_mean", "std_mean"):
        return "" if birth.is_derivative else "too few"
    return ""


def _of_element(name: str, birth: Birth) -> str:
    operands, is_nan = birth.operands, cmath.isnan(birth.value)
    if name in _DOMAINS and (is_nan or abs(_operand(birth)) <= 1):
        return "domain"
    if name in POLES and _operand(birth) == 0:
        return "zero divisor"
    if name == "pow" and is_nan:
        return "negative base"
    if name in ("div", "addcdiv", "reciprocal"):
        divisor = abs(_operand(birth))
        if divisor < 1 and all(abs(x) * divisor < 1 for x in operands):
            return "small divisor"
    if name in ("exp", "exp2", "expm1", "cosh", "sinh"):
        return "exponential"
    is_masking = name in ("add", "mul", *_CASTS) and birth.value != math.inf
    return "mask too large" if is_masking and any(map(_is_mask, operands)) else ""


def _of_overflow(name: str, birth: Birth) -> str:
    if name in POLES and birth.is_pointwise and _operand(birth) == 0:
        return "no derivative"
    is_narrow = birth.dtype.startswith(("float16", "float8"))
    # Some kinds of float8 have no infinity, and a cast to them overflows to NaN.
    is_infinite = not cmath.isnan(birth.value) or name in _CASTS
    if not (_is_huge(birth) or (is_infinite and (is_narrow or name in _POWERS))):
        return ""
    if birth.is_derivative:
        return "narrow gradient" if is_narrow else "gradient overflow"
    return "narrow" if is_narrow else "overflow"


def _is_huge(birth: Birth) -> bool:
    return any(abs(x) > _HUGE.get(birth.dtype, 1e19) for x in birth.operands)


def _is_mask(value: complex) -> bool:
    """Whether it is the lowest value of a dtype, or a round number such as -1e9."""
    size = -value.real
    is_round = size >= 1e5 and math.isclose(size, 10.0 ** round(math.log10(size)), rel_tol=0.01)
    return is_round or size in _LARGEST.values()


def _operand(birth: Birth) -> complex:
    """The one that the operation has a pole in, or else the first."""
    position = POLES.get(plain_name(birth.operation), 0)
    return birth.operands[position] if position < len(birth.operands) else math.nan


def _facts(birth: Birth) -> dict[str, str]:
    precision = narrowest([birth.dtype])
    largest = _LARGEST.get(birth.dtype, _LARGEST[precision.name])
    function, operation = plain_name(birth.function), plain_name(birth.operation)
    return {
        "op": function,
        # Where the operands are those of one step, and not those that the user gave.
        "step": f"`{operation}`" + (f", in `{function}`," if function != operation else ""),
        "operand": f"{_operand(birth) + 0.0:.8g}",
        "lowest": number(min((x.real for x in birth.operands), default=0)),
        "domain": _DOMAINS.get(operation, ""),
        "dtype": birth.dtype,
        "wider": "float32" if precision.name == "float16" else "float64",
        "largest": f"{largest:,.0f}" if largest < 1e6 else f"{largest:.2g}",
        "smallest": f"{precision.smallest:.0e}",
        "eps": f"{precision.eps:.2g}",
        "epsilon": "1e-4" if precision.name == "float16" else "1e-8",
    }
