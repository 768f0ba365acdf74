"""What a run stored in the objects that were there before it, and what those held then."""

from collections.abc import Iterator
from functools import cached_property
from inspect import getattr_static
from typing import Any

from edgewise._core.location import is_frameworks
from edgewise._core.objects import is_library_code
from edgewise._core.places import Place
from edgewise._core.undo.journal import Journal
from edgewise._core.undo.snapshot import Snapshot

# What counters, flags and ids are made of.
_FLAGS = {int, bool, str, bytes, type(None)}
# The step to a dict's keys, or to the length of another container.
_KEYS, _LENGTH = " (its keys)", " (its length)"
# The step to an item whose key cannot be written.
_SOME_ITEM = "[…]"


def new_values(journal: Journal) -> Iterator[tuple[Place, Any, Any]]:
    """Each value that the run stored: its place, itself, and the earlier value there or None."""
    added_to_shared = {id(value) for edit in journal.edits for _, value in edit.added}
    stand_ins = journal.stand_in_ids
    for old in journal.changed():
        is_shared = not old.has_its_contents() and journal.threads.own_contents_of(
            old.item, journal
        )
        now = Snapshot(old.item)
        before = {step: value for step, value in old.parts() if step != _SOME_ITEM}
        for step, value in now.parts():
            if not step or id(value) in stand_ins or (step in before and before[step] is value):
                continue
            if step.startswith(journal.compiler_attributes) and journal.is_array(old.item):
                continue
            # A value that has only moved is no new one, but the object now holds another there.
            is_in_place = journal.keeps_all_values and step != _SOME_ITEM and not is_shared
            if id(value) in old.held and not is_in_place:
                continue
            if step[0] == ".":
                is_ours = journal.is_our_attribute(old, step[1:])
            else:
                is_ours = not is_shared or id(value) in added_to_shared
            is_a_flag = type(value) in _FLAGS and _is_bookkeeping(journal, old, step)
            is_a_memo = journal.keeps_all_values and _is_cached_by_library(old, step)
            if is_ours and not is_a_flag and (journal.is_array(value) or not is_a_memo):
                yield _place_in(journal, old, step), value, before.get(step)
        if not is_shared and _has_lost_items(old, now) and not _is_bookkeeping(journal, old, ""):
            step, outline = _outline(now)
            yield _place_in(journal, old, step), outline, _outline(old)[1]


def old_values(journal: Journal) -> Iterator[tuple[Place, Any, Any]]:
    """All that the call's objects held before the run, each with its holder."""
    for old in journal.snapshots.values():
        parts = list(old.parts())
        if old.values:
            parts.append(_outline(old))
        for step, value in parts:
            if step:
                yield _place_in(journal, old, step), value, old.item


def _has_lost_items(old: Snapshot, now: Snapshot) -> bool:
    """Whether items were removed. Reordered keys count too, as in an LRU cache."""
    if old.keys is None or now.keys is None:
        return len(now.values) < len(old.values)
    return _steps(now)[: len(old.keys)] != _steps(old)


def _steps(container: Snapshot) -> list[str]:
    return [step for step, _ in container.parts()][: len(container.values)]


def _outline(container: Snapshot) -> tuple[str, int | str]:
    if container.keys is None:
        return _LENGTH, len(container.values)
    return _KEYS, "".join(_steps(container))


def _is_bookkeeping(journal: Journal, holder: Snapshot, step: str) -> bool:
    """Whether a place holds a package's own counter or id, as its globals and privates do."""
    if not journal.keeps_all_values:
        return True
    root = _place_in(journal, holder, step).root
    if root.is_captured and root.step in journal.package_globals:
        return root.step not in journal.own_names
    # As `torch.autocast` does, which notes what it must restore.
    is_context = is_frameworks(holder.kind.__module__) and hasattr(holder.kind, "__exit__")
    return is_context or (step.startswith("._") and is_library_code(holder.kind))


def _is_cached_by_library(holder: Snapshot, step: str) -> bool:
    """Whether `step` is a library's `cached_property`, such as the shape of a JAX mesh."""
    descriptor = getattr_static(holder.kind, step[1:], None) if step[0] == "." else None
    return isinstance(descriptor, cached_property) and is_library_code(holder.kind)


def _place_in(journal: Journal, holder: Snapshot, step: str) -> Place:
    if place := journal.place_of(holder.item):
        return place.then(step, place.rank)
    name = journal.cell_names.get(id(holder.item), step)
    return Place(None, name, is_captured=True, rank=len(journal.found))
