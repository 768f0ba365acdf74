"""The answer of `check_training`."""

import html
import os
from collections.abc import Iterator
from dataclasses import dataclass

from edgewise._core.location import Location
from edgewise._core.report import Paragraph, Report, Unchecked, closing, count, where

NO_TRAINING = "training"


@dataclass(frozen=True)
class Finding(Location):
    """A bug in a training run, at the line where it shows.

    Attributes:
        filename: The file, as Python knows it.
        lineno: The line, counted from 1.
        kind: Which bug it is, such as ``"stale gradients"``.
        op: The operation or the call on that line.
        callers: The lines that led to it, innermost first.
        evidence: What this run showed.
        fix: What to change.
        guide: The section of the site that explains it, as a path from the site's front page.
    """

    kind: str
    op: str
    callers: tuple[Location, ...]
    evidence: str
    fix: str
    guide: str

    def paragraphs(self) -> Iterator[Paragraph]:
        line = Location(self.filename, self.lineno)
        yield Paragraph(f"{self.kind.capitalize()}. {self.evidence}", where(line, self.callers))
        yield Paragraph(f"Fix: {self.fix} Guide: {_site()}{self.guide}")


@dataclass(frozen=True)
class TrainingReport(Report):
    """What {func}`check_training` saw.

    Attributes:
        findings: The bugs, in the order in which they showed.
        looked_for: The kinds that it looked for, found or not.
        not_applicable: The kinds that this run cannot have, each with the reason.
        ignored: The kinds that `ignore` named.
        unchecked: The kinds that it could not look for, or ``"training"`` if it saw none.
        notes: What may be deliberate.
        updates_looked_at: How many updates it looked at closely.
    """

    findings: tuple[Finding, ...] = ()
    looked_for: tuple[str, ...] = ()
    not_applicable: tuple[Unchecked, ...] = ()
    ignored: tuple[str, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()
    updates_looked_at: int = 0

    @property
    def ok(self) -> bool:
        """True if it saw training, found nothing, and could look for every kind that applies."""
        return not self.findings and not self.unchecked

    @property
    def saw_training(self) -> bool:
        """Whether any weight was updated, or a gradient computed in JAX."""
        return all(item.what != NO_TRAINING for item in self.unchecked)

    def paragraphs(self) -> Iterator[Paragraph]:
        yield Paragraph(self._headline())
        for finding in self.findings:
            yield from finding.paragraphs()
        yield from closing(_grouped(self.unchecked), self.notes)
        if self.looked_for:
            yield Paragraph(f"Looked for: {', '.join(self.looked_for)}.")
        if self.not_applicable:
            parts = (f"{item.what} ({item.reason})" for item in _grouped(self.not_applicable))
            yield Paragraph(f"Did not apply: {'; '.join(parts)}.")
        if self.ignored:
            yield Paragraph(f"Ignored: {', '.join(self.ignored)}.")

    def _headline(self) -> str:
        if not self.saw_training and not self.findings:
            return "No training was seen, so nothing was checked."
        looked = f"after a close look at {count(self.updates_looked_at, 'update')}"
        if self.findings:
            return f"{count(len(self.findings), 'bug')} found, {looked}."
        return f"No bug found, {looked}{', but not everything was checked' * (not self.ok)}."

    def _repr_html_(self) -> str:
        return self.as_html()

    def as_html(self) -> str:
        """As a notebook shows it. With ``EDGEWISE_SITE_URL`` set, each guide is a link."""
        markup = super()._repr_html_()
        for guide in {finding.guide for finding in self.findings} if _site() else ():
            address = html.escape(_site() + guide)
            markup = markup.replace(f"Guide: {address}<", f'<a href="{address}">Guide</a><')
        return markup


def _grouped(items: tuple[Unchecked, ...]) -> tuple[Unchecked, ...]:
    """One for each reason."""
    reasons = dict.fromkeys(item.reason for item in items)
    names = ([item.what for item in items if item.reason == reason] for reason in reasons)
    return tuple(map(Unchecked, map(", ".join, names), reasons))


def _site() -> str:
    address = os.environ.get("EDGEWISE_SITE_URL", "")
    return address and f"{address.rstrip('/')}/"
