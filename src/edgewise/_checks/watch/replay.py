"""Runs a bad step again under find_nonfinite's search, to find the line that made it bad."""

import re
from dataclasses import replace
from typing import Any

from edgewise._checks.nonfinite.report import NonfiniteReport, Origin
from edgewise._checks.nonfinite.search import Search
from edgewise._checks.watch.steps import WatchedStep
from edgewise._core.backend import Backend
from edgewise._core.call import Call, CannotUndo
from edgewise._core.location import Frame, Location, Site, current_stack, users_frames
from edgewise._core.report import Unchecked, could_not_follow
from edgewise._core.undo.iterators import rewind
from edgewise._core.undo.journal import Journal

# A replay returns what it has tested under such keys, as in ``{"the loss": [...]}``.
_NAMED_RESULT = re.compile(r"result \['(the \w+)'\]")


def new_search(backend: Backend, call: Call) -> Search:
    rewind((*call.args, *call.kwargs.values()))
    search = Search(backend, call, None)
    # The step itself was the one plain call that may start another program.
    search.journal.files.allows_commands = False
    return search


def explained(search: Search, step: WatchedStep) -> NonfiniteReport:
    search.journal.ignores_scaler = step.has_scaler
    try:
        bad = [x for x in search.run()[0] if not step.is_harmless(x.name, x.values)]
    except Exception as error:
        return _not_followed(error)
    report = search.explain(bad) if search.journal.on_any_rank(bool(bad)) else NonfiniteReport()
    if report.origin and (named := _NAMED_RESULT.match(report.origin.reaches)):
        report = replace(report, origin=replace(report.origin, reaches=named[1]))
    return search.finished(report, [])


def _not_followed(error: Exception) -> NonfiniteReport:
    """The step was seen to be bad, and that finding must not be lost."""
    return NonfiniteReport(unchecked=(Unchecked("the step", could_not_follow(error)),))


def replayed(
    backend: Backend, step: WatchedStep, call: Call
) -> tuple[NonfiniteReport, Journal | None]:
    """The report of a replay, and its journal, which has seen all that the step changes."""
    try:
        search = new_search(backend, call)
    except MemoryError as error:
        return _not_followed(error), None
    return explained(search, step), search.journal


def is_safe_to_repeat(backend: Backend, step: WatchedStep, call: Call) -> bool:
    """Whether a step that may be healthy can be run once more and undone, on every rank.

    It cannot if it reaches a captured iterator or a queue, or more data than can be saved.
    """
    try:
        is_safe = not backend.Journal(call).leaves_changes
    except MemoryError:
        is_safe = False
    return not step.on_any_rank(not is_safe)


def skips_at_any_scale(backend: Backend, step: WatchedStep, call: Call) -> bool:
    """Whether even the lowest loss scale overflows. False if that cannot be tried without harm."""
    if not is_safe_to_repeat(backend, step, call):
        return False
    with step.at_lowest_scale():
        try:
            search = new_search(backend, call)
            is_bad = any(result.role == "gradient" for result in search.run()[0])
            is_bad |= search.journal.has_skipped_step
        except (CannotUndo, MemoryError):
            is_bad = False
    return step.on_any_rank(is_bad)


def update_replayed(
    backend: Backend, step: WatchedStep, call: Call, corrupted: list[Any], name: str
) -> NonfiniteReport:
    """The old weights are gone, so the update is made again from finite ones like them."""
    report = NonfiniteReport()
    for standing_in in step.stand_ins(corrupted):
        with standing_in as updates:
            for update, (_, frames) in zip(updates, step.updates, strict=True):
                report, _ = replayed(backend, step, update)
                if step.on_any_rank(report.origin is not None):
                    origin = report.origin and _called_from(report.origin, frames)
                    return replace(report, origin=origin and replace(origin, reaches=name))
            # It may be code after the optimizer, or an update that is written by hand.
            report, _ = replayed(backend, step, call)
        if step.on_any_rank(report.origin is not None):
            break
    return report


def _called_from(origin: Origin, frames: list[Frame]) -> Origin:
    """Gives an origin in a replayed optimizer the lines that called the real one."""
    if origin.filename is None or origin.lineno is None:
        return origin
    here = Site("", users_frames(current_stack())).lines
    lines = Location(origin.filename, origin.lineno), *origin.callers
    inner = [line for line in lines if line not in here]
    line, *callers = dict.fromkeys([*inner, *Site("", users_frames(frames)).lines])
    return replace(origin, filename=line.filename, lineno=line.lineno, callers=tuple(callers))
