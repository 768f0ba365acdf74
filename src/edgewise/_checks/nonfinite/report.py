"""What find_nonfinite answers."""

import cmath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from edgewise._core.location import Location
from edgewise._core.places import place_name
from edgewise._core.report import Paragraph, Report, Unchecked, closing, number, where


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a NaN or an infinity was born.

    Attributes:
        phase: ``"input"``, ``"forward"``, or ``"backward"`` if it came by way of a gradient.
        filename: The file, or None for an input.
        lineno: The line. For a built-in derivative it is the line of the forward operation, or
            that of ``backward`` if the forward pass ran before the call.
        op: The operation, or None for an input.
        is_derivative: Whether it was born in the built-in derivative of that operation.
        argnum: For an input, its positional argument. Otherwise None.
        path: For an input, the array within that. Otherwise None.
        value: What was born: NaN, or an infinity.
        dtype: Its dtype.
        index: The first element that it was born in.
        operands: What went into that element, or else each operand's most extreme value. Where
            a derivative does not exist, they are those of the operation itself.
        is_elementwise: Whether `operands` are those of that very element.
        steps: The step of each JAX loop around the operation, outermost first.
        module: The path of the PyTorch module, or JAX's named scopes.
        callers: The `Location` of each call that led there, innermost first.
        reaches: The result that it ends up in.
        advice: A cure that fits the values seen, or nothing.
    """

    phase: Literal["input", "forward", "backward"]
    filename: str | None = None
    lineno: int | None = None
    op: str | None = None
    is_derivative: bool = False
    argnum: int | None = None
    path: str | None = None
    value: complex
    dtype: str
    index: tuple[int, ...]
    operands: tuple[complex, ...] = ()
    is_elementwise: bool = False
    steps: tuple[int, ...] = ()
    module: str = ""
    callers: tuple[Location, ...] = ()
    reaches: str
    advice: str

    @property
    def source(self) -> str:
        """The text of the line, or nothing for an input."""
        return Location(self.filename or "", self.lineno or 0).source


@dataclass(frozen=True)
class NonfiniteReport(Report):
    """The answer of `find_nonfinite`.

    Attributes:
        origin: The `Origin`, or None if no NaN or infinity reaches a result, masks aside.
        only_when_compiled: The function is finite when it runs op by op. The origin is then
            the function as a whole.
        unchecked: Each has `what` could not be traced back, and the `reason`.
        notes: What was seen and is no fault, such as a step that ``GradScaler`` skipped.
    """

    origin: Origin | None = None
    only_when_compiled: bool = False
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """True if nothing was found and nothing is unchecked."""
        return self.origin is None and not self.unchecked

    def paragraphs(self) -> Iterator[Paragraph]:
        if self.origin:
            yield from self._about(self.origin)
        elif self.unchecked:
            yield Paragraph("No origin of a NaN or an infinity was found, but not all was checked.")
        else:
            yield Paragraph("No NaN or unintended infinity reaches a result.")
        yield from closing(self.unchecked, self.notes)

    def _about(self, origin: Origin) -> Iterator[Paragraph]:
        thing = "A NaN" if cmath.isnan(origin.value) else "An infinity"
        element = f"element {list(origin.index)}" if origin.index else "the value"
        value = f"{element} is {number(origin.value)}, in {origin.dtype}"
        if origin.filename is None or origin.lineno is None:
            name = place_name(origin.argnum, origin.path or "")
            yield Paragraph(
                f"{thing} comes in with {name}, and reaches {origin.reaches}.", (value,)
            )
        elif self.only_when_compiled:
            text = f"{thing} is in {origin.reaches} only when the function is compiled."
            yield Paragraph(text, (str(Location(origin.filename, origin.lineno)), value))
        else:
            way = ", by way of the backward pass" if origin.phase == "backward" else ""
            op = f"the derivative of `{origin.op}`" if origin.is_derivative else f"`{origin.op}`"
            text = f"{thing} is born in {op} and reaches {origin.reaches}{way}."
            lines = [*where(Location(origin.filename, origin.lineno), origin.callers), value]
            if origin.operands:
                lines.append(_operands(origin))
            if origin.steps:
                steps = ", inner step ".join(map(str, origin.steps))
                lines.append(f"at loop step {steps}, counting from 0")
            yield Paragraph(
                text, (*lines, f"in {origin.module}") if origin.module else tuple(lines)
            )
        if origin.advice:
            yield Paragraph(origin.advice)


def _operands(origin: Origin) -> str:
    *others, last = map(number, origin.operands)
    values = f"{', '.join(others)} and {last}" if others else last
    if origin.is_elementwise:
        return f"computed from the {'operands' if others else 'operand'} {values}"
    return f"most extreme value of {'each' if others else 'the'} operand: {values}"
