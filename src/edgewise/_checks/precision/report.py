"""What find_precision_loss answers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from edgewise._core.dtypes import TF32
from edgewise._core.location import Location
from edgewise._core.report import (
    Paragraph,
    Report,
    Unchecked,
    closing,
    count,
    listed,
    percent,
    told_apart,
    where,
)

Cause = Literal[
    "cancellation",
    "absorption",
    "underflow",
    "overflow",
    "integers",
    "inside",
    "drift",
    "magnification",
    "saturation",
    "guard",
]

_PLAIN_NAMES = dict.fromkeys(("to_copy", "convert_element_type", "copy"), "a cast") | {
    "add_any": "a sum of gradients",
    "custom_linear_solve": "a linear solve",
}
_WHAT_HAPPENED: dict[Cause, str] = {
    "cancellation": "Its result is rounded to {dtype}, and then nearly equal values cancel",
    "absorption": "A small term is absorbed by a large one in {dtype}",
    "underflow": "Values underflow in {dtype}",
    "overflow": "Values overflow in {dtype}",
    "integers": "Integers are too large for {dtype}",
    "inside": "Digits are lost inside this one operation, in {dtype}",
    "drift": "Its roundings to {dtype} lean one way, and add up",
    "magnification": "Its result is rounded to {dtype}, and what follows magnifies that",
    "saturation": "A function saturates in {dtype}, which loses the value that went in",
    "guard": "A clamp or an epsilon that depends on the dtype, {dtype}, changes the values",
}


@dataclass(frozen=True)
class Deviation:
    """How far a result is from the same program in float64.

    Attributes:
        name: The result. Gradients or updates that one line makes count as one.
        dtype: The least exact dtype that went into it, or ``"TF32"``.
        error: The norm of the difference, over the norm in float64. For integers, Booleans
            and text, the share of the elements that differ.
        limit: How much of that one line may cause, as ordinary rounding.
        is_harmful: Whether decisions change or most digits are lost. The report is then not ok,
            whether or not it has a culprit.
        decisions: For integers, Booleans and text, how many elements it has. Otherwise 0.
    """

    name: str
    dtype: str
    error: float
    limit: float
    is_harmful: bool = False
    decisions: int = 0


@dataclass(frozen=True)
class LineError:
    """What one line costs.

    Attributes:
        filename: The file.
        lineno: The line.
        error: The relative error of the worst result if this line alone rounds.
    """

    filename: str
    lineno: int
    error: float

    @property
    def source(self) -> str:
        """The text of the line."""
        return Location(self.filename, self.lineno).source


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """A line whose rounding spoils a result.

    Attributes:
        filename: The file.
        lineno: The line. For a built-in derivative it is the line of the forward operation.
        op: The operation that rounds.
        phase: ``"forward"`` or ``"backward"``.
        dtype: What it rounds to. That is ``"TF32"`` for a product that uses it on a GPU.
        cause: ``"cancellation"``, ``"absorption"``, ``"underflow"``, ``"overflow"``,
            ``"integers"``, ``"inside"``, ``"drift"``, ``"magnification"``, ``"saturation"`` or
            ``"guard"``.
        result: The result that it spoils most.
        error: The relative error of that result if this line alone rounds.
        share: That error over the result's whole error, and at most 1. Errors are vectors, so
            shares do not add up to 1.
        operands: What went into one element that shows the loss, for an elementwise operation.
        exact: What that element should be.
        rounded: What it is.
        magnified_at: The `Location` at which the relative error grows most, if it jumps anywhere.
        magnified_by: The operation there.
        magnification: How many times it grows there.
        module: The path of the PyTorch module, or JAX's named scopes.
        callers: The `Location` of each call that led there, innermost first.
        advice: A cure that fits the values seen.
    """

    filename: str
    lineno: int
    op: str
    phase: Literal["forward", "backward"]
    dtype: str
    cause: Cause
    result: str
    error: float
    share: float
    operands: tuple[float, ...]
    exact: float
    rounded: float
    magnified_at: Location | None = None
    magnified_by: str = ""
    magnification: float = 1.0
    module: str = ""
    callers: tuple[Location, ...] = ()
    advice: str = ""

    @property
    def source(self) -> str:
        """The text of the line."""
        return Location(self.filename, self.lineno).source


@dataclass(frozen=True)
class PrecisionReport(Report):
    """The answer of `find_precision_loss`.

    Attributes:
        error: That of the worst result, or NaN if none could be compared.
        culprits: Each `Culprit`, worst first. Ordinary rounding has none.
        results: The `Deviation` of each result, worst first.
        lines: With ``by_line=True``, a `LineError` for each line that rounds, in the order
            in which they first run.
        unchecked: Each has `what` could not be compared, and the `reason`.
        notes: What was seen and is no fault, or was left out.
    """

    error: float = math.nan
    culprits: tuple[Culprit, ...] = ()
    results: tuple[Deviation, ...] = ()
    lines: tuple[LineError, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """True if nothing was found and nothing is unchecked."""
        is_harmful = any(result.is_harmful for result in self.results)
        return not (self.culprits or is_harmful or self.unchecked)

    def paragraphs(self) -> Iterator[Paragraph]:
        if self.culprits:
            spoiled = next(r for r in self.results if r.name == self.culprits[0].result)
            lines = "1 line is" if len(self.culprits) == 1 else f"{len(self.culprits)} lines are"
            yield Paragraph(f"{_distance(spoiled)}, and {lines} to blame.")
        elif harmed := [result for result in self.results if result.is_harmful]:
            yield Paragraph(f"{_distance(harmed[0])}. No single line is to blame.")
            if not self.unchecked:
                yield Paragraph(_without_a_culprit(harmed[0]))
        else:
            start = "No line puts the results off by more than ordinary rounding does."
            if self.unchecked:
                start = "No line was found to lose digits, but not all was checked."
            yield Paragraph(f"{start} {_distance(self.results[0])}." if self.results else start)
        advised = {""}
        for culprit in self.culprits:
            yield self._about(culprit)
            if culprit.advice not in advised:
                advised.add(culprit.advice)
                yield Paragraph(culprit.advice)
        named = {culprit.result for culprit in self.culprits}
        others = [
            result for result in self.results if result.is_harmful and result.name not in named
        ]
        if others := others[not self.culprits :]:
            yield Paragraph(f"Also far from float64: {listed([each.name for each in others])}.")
        yield from closing(self.unchecked, self.notes)

    def _about(self, culprit: Culprit) -> Paragraph:
        line = Location(culprit.filename, culprit.lineno)
        rounded, exact = told_apart(culprit.rounded, culprit.exact)
        op = _PLAIN_NAMES.get(culprit.op, culprit.op)
        op += " in the backward pass" if culprit.phase == "backward" else ""
        lines = [
            *where(line, culprit.callers),
            f"{op} gives {rounded}, and the exact value is {exact}",
        ]
        if culprit.cause == "guard" and not culprit.operands:
            lines[-1] = f"{op} has an epsilon of {culprit.rounded:.3g}"
        if values := [f"{value:.10g}" for value in culprit.operands]:
            lines.append(
                f"its {'input is' if len(values) == 1 else 'inputs are'} {' and '.join(values)}"
            )
        if culprit.module:
            lines.append(f"in {culprit.module}")
        if (place := culprit.magnified_at) and culprit.magnification > 1:
            by = _PLAIN_NAMES.get(culprit.magnified_by, culprit.magnified_by)
            times = f"{by} makes the relative error {_rough(culprit.magnification)} times"
            lines += [f"{times} larger"] if place == line else [f"{times} larger, at", str(place)]
        effect = f"puts {culprit.result} off by {_amount(culprit.error)}"
        if next(r for r in self.results if r.name == culprit.result).decisions:
            effect = f"changes about {percent(culprit.error)} of {culprit.result}"
        effect += (
            f", which is {percent(culprit.share)} of its error" if culprit.share < 0.99 else ""
        )
        if math.isinf(culprit.error):
            effect = f"makes {culprit.result} NaN or infinite"
        happened = _WHAT_HAPPENED[culprit.cause].format(dtype=culprit.dtype)
        if culprit.dtype == TF32.name:
            happened = "The GPU rounds its operands to TF32, which keeps about three digits"
        return Paragraph(f"{happened}. This line alone {effect}.", tuple(lines))


def _distance(result: Deviation) -> str:
    if math.isinf(result.error):
        return f"Unlike in float64, {result.name} is not finite, or has another shape"
    if result.decisions:
        changed = (
            f"{round(result.error * result.decisions):,} of {count(result.decisions, 'element')}"
        )
        return f"Against float64, {result.name} differs in {changed}"
    return f"Against float64, {result.name} is off by {_amount(result.error)}"


def _without_a_culprit(result: Deviation) -> str:
    wider = "float32" if result.dtype in ("bfloat16", "float16", TF32.name) else "float64"
    if result.decisions:
        return (
            f"Some choices are so close that rounding decides them. If that "
            f"matters, compute the scores that they rest on in {wider}."
        )
    return (
        f"The roundings of many lines to {result.dtype} add up, or flip a close choice such as a "
        f"top-k. Run more of the function in {wider}. With `by_line=True`, `.lines` shows what "
        "each line costs."
    )


def _amount(error: float) -> str:
    return percent(error) if error < 100 else f"{error:.2g} times its size"


def _rough(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"
