"""What all reports share: one layout, shown as text in a terminal and as HTML in a notebook."""

import html
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from edgewise._core.location import Location, is_installed
from edgewise._core.notebook import inline_html

_WIDTH = 88


class Paragraph(NamedTuple):
    text: str
    # Shown as they are, under the text: numbers, or lines of source.
    lines: tuple[str, ...] = ()


class Report:
    def paragraphs(self) -> Iterator[Paragraph]:
        """The first is the headline."""
        raise NotImplementedError

    def __str__(self) -> str:
        def wrapped(text: str) -> list[str]:
            return textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)

        return "\n\n".join(
            "\n".join([*wrapped(text), *(f"    {line}" for line in lines)])
            for text, lines in self.paragraphs()
        )

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(str(self))  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        parts = []
        for position, (text, lines) in enumerate(self.paragraphs()):
            markup = inline_html(text)
            parts.append(f"<p>{markup}</p>" if position else f"<p><strong>{markup}</strong></p>")
            if lines:
                listing = html.escape("\n".join(lines))
                parts.append(f"<pre>{listing}</pre>")
        return f'<div class="edgewise-report">{"".join(parts)}</div>'


def where(line: Location, callers: tuple[Location, ...]) -> tuple[str, ...]:
    """A line, and if that is in an installed package, the nearest caller that is not."""
    own = [caller for caller in callers if not is_installed(caller.filename)]
    if own and is_installed(line.filename):
        return str(line), f"called from {own[0]}"
    return (str(line),)


def number(value: complex) -> str:
    return f"{value + 0.0:.6g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"
