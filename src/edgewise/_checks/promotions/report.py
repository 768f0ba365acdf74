"""What find_promotions answers."""

from collections.abc import Iterator
from dataclasses import dataclass

from edgewise._core.location import Location
from edgewise._core.report import Paragraph, Report, Unchecked, closing, count, where

_SHOWN = 5


@dataclass(frozen=True)
class Promotion(Location):
    """A line that converts an array without being asked to.

    Attributes:
        filename: The file.
        lineno: The line.
        op: The operation.
        before: The dtype of the data that is converted, such as ``"bfloat16"``.
        after: The dtype that it becomes.
        cause: The operand that caused it.
        advice: The cast that prevents it.
        count: How often the line did so. A JAX loop counts once.
        module: The path of the module in which it first did, or JAX's named scopes.
        callers: The `Location` of each call that led there, innermost first.
    """

    op: str
    before: str
    after: str
    cause: str
    advice: str
    count: int
    module: str
    callers: tuple[Location, ...]


@dataclass(frozen=True)
class PromotionReport(Report):
    """The answer of `find_promotions`.

    Attributes:
        promotions: Each `Promotion`, in the order of the program.
        unchecked: Each has `what` could not be looked into, and the `reason`.
        notes: What could not be undone, and what was left out by design.
    """

    promotions: tuple[Promotion, ...]
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """True if nothing was found and nothing is unchecked."""
        return not self.promotions and not self.unchecked

    def paragraphs(self) -> Iterator[Paragraph]:
        found = self.promotions
        if not found:
            where_seen = ", as far as could be seen" if self.unchecked else ""
            yield Paragraph(f"No array is converted by accident{where_seen}.")
        else:
            first = " Mend the first one first, since it may cause others." * (len(found) > 1)
            yield Paragraph(
                f"Arrays are converted implicitly in {count(len(found), 'place')}.{first}"
            )
        for item in found[:_SHOWN]:
            times = f", {item.count:,} times" * (item.count > 1)
            module = f", first in {item.module}" if times else f", in {item.module}"
            text = (
                f"`{item.op}` turns {item.before} into {item.after}{times}"
                f"{module * bool(item.module)}, because of {item.cause}. {item.advice}"
            )
            yield Paragraph(text, where(Location(item.filename, item.lineno), item.callers))
        if rest := found[_SHOWN:]:
            lines = [f"{p.before} to {p.after} at {Location(p.filename, p.lineno)}" for p in rest]
            yield Paragraph(f"And in {count(len(rest), 'more place')}:", tuple(lines))
        yield from closing(self.unchecked, self.notes)
