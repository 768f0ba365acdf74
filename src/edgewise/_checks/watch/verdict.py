"""Decides what a suspect step was, puts it back, replays it, and words the error."""

import re
from dataclasses import replace
from typing import Any

from edgewise._checks.nonfinite.report import NonfiniteReport, Origin
from edgewise._checks.nonfinite.search import Search
from edgewise._checks.watch.error import NonfiniteError
from edgewise._checks.watch.steps import Finding, Step
from edgewise._core.backend import Backend
from edgewise._core.call import Call
from edgewise._core.guards import Interrupts
from edgewise._core.iterators import rewind
from edgewise._core.location import Frame, Location, Site, live_frames, users_frames
from edgewise._core.report import Unchecked, could_not_follow, listed

# The operations that bring values from other ranks.
_COLLECTIVE = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_scatter|^broadcast$|recv|wait_tensor"
)
# A replay returns what it has tested under such keys, as in ``{"the loss": [...]}``.
_NAMED_RESULT = re.compile(r"result \['(the \w+)'\]")


def judge(backend: Backend, step: Step, finding: Finding, call: Call, number: int) -> None:
    """Raises, unless the step turns out to be sound. It is then left as it ended."""
    if finding is Finding.SKIPS and not _skips_at_any_scale(backend, step, call):
        return
    spoilt, lost, after = step.spoilt(), step.overwritten(), None
    if finding is Finding.INFINITY:
        if not step.on_any_rank(bool(lost) or step.checkpoint.has_iterator):
            after = step.sentry.begin(step.roots)
        # A replay would harm such a run, so it is judged by the sign alone.
        elif not step.on_any_rank(not step.doubts_only_minus_infinity):
            return
    with Interrupts().held():
        step.restore()
    names = step.checkpoint.names_of(lost)
    if is_spoilt := step.on_any_rank(bool(spoilt)):
        first = [*step.checkpoint.names_of(spoilt), "the weights"][0]
        report = _of_update(backend, step, call, spoilt, first)
    else:
        report = _replayed(backend, step, step.repeated(call))
    if after and not step.on_any_rank(not report.ok):
        with Interrupts().held():
            after.restore()
        step.accept_masks()
        return
    report = _annotated(report, step, names, is_spoilt)
    rewind((*call.args, *call.kwargs.values()))
    raise NonfiniteError(_message(step, report, number), report, number, call.args, call.kwargs)


def _search(backend: Backend, call: Call) -> Search:
    rewind((*call.args, *call.kwargs.values()))
    return Search(backend, call, False)


def _skips_at_any_scale(backend: Backend, step: Step, call: Call) -> bool:
    if step.on_any_rank(step.checkpoint.has_iterator):
        return False
    with step.at_lowest_scale():
        search = _search(backend, call)
        has_bad_gradient = any(result.role == "gradient" for result in search.run()[0])
    return step.on_any_rank(has_bad_gradient or search.journal.has_skipped_step)


def _replayed(backend: Backend, step: Step, call: Call) -> NonfiniteReport:
    search = _search(backend, call)
    search.journal.ignores_scaler = step.has_scaler
    try:
        plain = [result for result in search.run()[0] if not step.was_given(result.values)]
    except Exception as error:
        # The step was seen to be bad, and that finding must not be lost.
        return NonfiniteReport(unchecked=(Unchecked("the step", could_not_follow(error)),))
    report = search.explain(plain) if search.journal.on_any_rank(bool(plain)) else NonfiniteReport()
    if report.origin and (named := _NAMED_RESULT.match(report.origin.reaches)):
        report = replace(report, origin=replace(report.origin, reaches=named[1]))
    return search.finished(report, [])


def _of_update(
    backend: Backend, step: Step, call: Call, spoilt: list[Any], name: str
) -> NonfiniteReport:
    """The old weights are gone, so the update is made again from finite ones like them."""
    report = NonfiniteReport()
    for standing_in in step.stand_ins(spoilt):
        with standing_in as updates:
            for update, (_, frames) in zip(updates, step.updates, strict=True):
                report = _replayed(backend, step, update)
                if step.on_any_rank(report.origin is not None):
                    origin = report.origin and _called_from(report.origin, frames)
                    return replace(report, origin=origin and replace(origin, reaches=name))
            # It may be code after the optimizer, or an update that is written by hand.
            report = _replayed(backend, step, call)
        if step.on_any_rank(report.origin is not None):
            break
    return report


def _called_from(origin: Origin, frames: list[Frame]) -> Origin:
    """Gives an origin in a replayed optimizer the lines that called the real one."""
    if origin.filename is None or origin.lineno is None:
        return origin
    here = Site("", users_frames([Frame(f.f_code, f.f_lasti) for f in live_frames()])).lines
    lines = Location(origin.filename, origin.lineno), *origin.callers
    inner = [line for line in lines if line not in here]
    line, *callers = dict.fromkeys([*inner, *Site("", users_frames(frames)).lines])
    return replace(origin, filename=line.filename, lineno=line.lineno, callers=tuple(callers))


def _annotated(
    report: NonfiniteReport, step: Step, lost: list[str], is_spoilt: bool
) -> NonfiniteReport:
    notes = [*report.notes, *step.notes]
    if is_spoilt:
        method = (
            " The cause was found by making the update again, with finite values in place of the "
            "bad ones."
        )
        notes.append(
            "The loss and the gradients were finite, and the update made the weights bad. The old "
            f"weights are gone, and were not put back: {listed(lost)}. Nor was the optimizer's "
            f"state, so go on from a checkpoint.{method if report.origin else ''}"
        )
    elif lost:
        notes.append(
            f"These had been overwritten when the step went bad, and were not put back: "
            f"{listed(lost)}. Their old values are gone, so the replay began with the new ones."
        )
    unchecked = report.unchecked
    if report.ok:
        reason = (
            "it was not finite, but its replay was. It may read something that is not put back, "
            "such as a captured iterator, a file or the clock. Or it began before the watched "
            "function, which should hold both the forward and the backward pass"
        )
        unchecked = (Unchecked("the step", reason),)
    return replace(report, notes=tuple(notes), unchecked=unchecked)


def _message(step: Step, report: NonfiniteReport, number: int) -> str:
    reports = step.of_all_ranks(report)
    began = [
        rank
        for rank, each in reports.items()
        if each.origin and not _COLLECTIVE.search(each.origin.op or "")
    ]
    if not began:
        return f"Step {number} is not finite.\n\n{report}"
    # A fault of the forward pass goes first, since a collective may have passed it on.
    shown = reports[min(began, key=lambda rank: reports[rank].origin.phase == "backward")]
    ranks = listed([f"rank {rank}" for rank in began])
    return f"Step {number} is not finite. It began on {ranks}.\n\n{shown}"
