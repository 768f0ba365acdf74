"""Names what a bad step has changed and watch could not restore."""

from collections.abc import Iterator
from typing import Any

from edgewise._checks.watch.steps import WatchedStep
from edgewise._core.report import listed
from edgewise._core.undo.journal import Journal


def of_bad_update(
    step: WatchedStep, spoilt: list[Any], overwritten: list[Any], has_origin: bool
) -> str:
    state = step.state
    names = listed(state.names_of(spoilt)) or "the weights of another rank"
    lost = listed(state.names_of(overwritten))
    gone = f"The old weights are gone, and were not put back: {lost}."
    if step.was_stopped:
        return f"Before it was stopped, the step had put a NaN or an infinity in {names}. {gone}"
    method = (
        " The cause was found by making the update again, with finite values in place of the bad "
        "ones."
    )
    return (
        "The loss and the gradients were finite, and the update put a NaN or an infinity in "
        f"{names}. {gone} Nor was the optimizer's state.{method if has_origin else ''}"
    )


def of_bad_step(step: WatchedStep, overwritten: list[Any], replay: Journal | None) -> Iterator[str]:
    """The replay ran under a diagnostic's journal, which sees what the cheap save has missed."""
    state = step.state
    names = state.names_of(overwritten)
    if replay:
        known = set(map(id, overwritten))
        changed = [item for key, item in replay.ever_changed.items() if key not in known]
        names += replay.names_of(filter(step.has_missed, changed))
    if names:
        optimizer = " Nor was the state of the optimizer that had run." if step.has_updated else ""
        yield (
            "These had been overwritten when the step went bad, and were not put back: "
            f"{listed(list(dict.fromkeys(names)))}.{optimizer} The replay began with their new "
            "values."
        )
    if too_large := [
        name for name in state.names_of(item for item, _ in state.too_large) if name not in names
    ]:
        yield (
            f"These are too large to save at each step: {listed(too_large)}. If the step edits "
            "them, those edits may have stayed."
        )
    yield from state.notes_on_threads()
    if replay and (open_files := replay.outside_state.open_files):
        names = replay.names_of(replay.found[key] for key in open_files)
        yield f"These open files are as the step left them: {listed(names)}."
    if replay and replay.files.touched:
        paths = listed([str(path) for path in replay.files.touched])
        yield f"The step writes or deletes files, which watch does not restore: {paths}."
