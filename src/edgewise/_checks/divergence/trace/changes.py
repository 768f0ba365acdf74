"""Keeps gradients and changed state in a trace, and pairs them with those of a live program.

They are as large as the weights, so a trace has only checksums of them. Of a weight it has two
hashes, which find it under another name and with its axes in another order.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import islice, permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence import thresholds, weights
from edgewise._checks.divergence.live import LiveSide
from edgewise._checks.divergence.pairs import Pair, as_it_is
from edgewise._checks.divergence.record import Record
from edgewise._checks.divergence.summary import summarize
from edgewise._checks.divergence.trace.checksums import checksums
from edgewise._checks.divergence.unpaired import Unpaired, without_variable
from edgewise._core.compare import mask_level
from edgewise._core.layouts import axes_between
from edgewise._core.outputs import GRADIENT_OF, Output, Role
from edgewise._core.report import Unchecked, listed

# An array gets the most checksums that leave this many elements for each. The smallest stay whole.
_COUNTS, _IN_EACH = (1021, 31, 7), 4
# How many steps `torch.compile`, DDP or an adapter may put before the name of a weight.
_MOST_WRAPPERS = 4
ROLES: tuple[Role, ...] = ("gradient", "state")


class SavedChange(NamedTuple):
    shape: tuple[int, ...]
    # Zero if it is stored whole.
    checksums: int
    # Of the weight, if its values tell it apart: in any order, and in their order.
    signature: tuple[int, ...] | None
    digest: str


def describe_changes(side: LiveSide) -> dict[str, SavedChange]:
    found = {}
    for role in ROLES:
        own = Unpaired(side, role, "float64")
        for name, output in own.outputs.items():
            runs = output.item, side.native[name].item
            counts = (count for count in _COUNTS if count * _IN_EACH <= output.item.size)
            weight = own.weight(name)
            is_telling = weight is not None and not weights.is_constant(weight)
            found[name] = SavedChange(
                output.item.shape,
                next(counts, 0) if all(map(_can_be_summed, runs)) else 0,
                own.signature(name) if is_telling else None,
                _digest_of(weight) if weight is not None and is_telling else "",
            )
    return found


def _can_be_summed(values: NDArray[Any]) -> bool:
    """A NaN or a mask would hide all other elements of its sum."""
    is_finite = values.dtype.kind == "f" and bool(np.isfinite(values).all())
    return is_finite and mask_level(values.ravel()) == np.inf


def _digest_of(weight: NDArray[Any]) -> str:
    return hashlib.blake2b(np.ascontiguousarray(weight, "<f8").data, digest_size=8).hexdigest()


def _inner_path(name: str, depth: int = 0) -> str:
    return ".".join(name.removeprefix(GRADIENT_OF).split(".")[depth:])


def _is_one_path(first: str, second: str) -> bool:
    """But for a wrapper or a variable before one of them."""
    first, second = f".{_inner_path(first)}", f".{_inner_path(second)}"
    return first.endswith(second) or second.endswith(first)


class SavedChanges:
    """As `Changes`, with a trace for the reference."""

    def __init__(
        self, record: Record, changes: dict[str, SavedChange], candidate: LiveSide, role: Role
    ) -> None:
        self._saved = {name: changes[name] for name, x in record.values.items() if x.role == role}
        self._live, self._role = Unpaired(candidate, role, "float64"), role
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        # Two layers may have changed their names for each other's, so the weights go first.
        self._pair_by(lambda name: self._saved[name].signature, self._live.signature)
        self._pair_by(str, str)
        self._pair_by(without_variable, without_variable)
        for depth in range(1, _MOST_WRAPPERS + 1):
            self._pair_by(_inner_path, partial(_inner_path, depth=depth))
            self._pair_by(partial(_inner_path, depth=depth), _inner_path)
        self._pair_with_unchanged(record)

    @property
    def unchecked(self) -> Iterator[Unchecked]:
        for name, left in (("reference", self._saved), ("candidate", self._live.outputs)):
            if left:
                reason = (
                    f"only the {name} {'changes' if self._role == 'state' else 'computes'} it, or "
                    "the other side has it under another name and with other weights. Return what "
                    "should agree from both functions"
                )
                yield Unchecked(listed(list(left)), reason)

    def _pair_by(
        self, of_saved: Callable[[str], Hashable], of_live: Callable[[str], Hashable]
    ) -> None:
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for name in self._saved:
            groups[of_saved(name)][0].append(name)
        for name in self._live.outputs if self._saved else ():
            groups[of_live(name)][1].append(name)
        for key, (firsts, seconds) in groups.items():
            if key and len(firsts) == len(seconds) == 1:
                self._pair(firsts[0], seconds[0])

    def _pair(self, first: str, second: str) -> None:
        if (axes := self._axes(self._saved[first], second)) is not None:
            self._add(first, [second], axes)
            del self._live.outputs[second]

    def _add(
        self, first: str, seconds: list[str], axes: tuple[int, ...], unchanged: Output | None = None
    ) -> None:
        saved = self._saved.pop(first)

        def layout(arrays: list[NDArray[Any]]) -> NDArray[Any]:
            arranged = arrays[0].transpose(axes).reshape(saved.shape)
            return checksums(arranged, saved.checksums) if saved.checksums else arranged

        pair = Pair(([first], seconds), self._role, (as_it_is, layout), unchanged)
        pair.has_places, pair.has_checksums = not saved.checksums, bool(saved.checksums)
        self.pairs.append(pair)

    def _pair_with_unchanged(self, record: Record) -> None:
        """What one side updates or differentiates differs, if the other reads it and does not."""
        live = self._live
        for name, saved in list(self._saved.items()):
            arrays = [x for path, x in live.only_read.items() if _is_one_path(str(path), name)]
            array = arrays[0] if len(arrays) == 1 else None
            if array is None or (output := live.as_output(array)).item.shape != saved.shape:
                continue
            if self._role == "gradient":
                if not getattr(array, "requires_grad", False) or array.grad is not None:
                    continue
                output = output._replace(item=np.zeros_like(output.item))
            self._add(name, [], tuple(range(len(saved.shape))), output)
        read = [leaf for leaf in record.leaves if leaf.name and leaf.name not in record.values]
        for name, output in list(live.outputs.items()) if self._role == "state" else ():
            before = live.weight(name)
            keys = [leaf.key for leaf in read if _is_one_path(leaf.name, name)]
            if before is not None and keys and keys == [summarize(before).key]:
                self.pairs.append(
                    Pair(([], [name]), "state", unchanged=output._replace(item=before))
                )
                del live.outputs[name]

    def _axes(self, saved: SavedChange, name: str) -> tuple[int, ...] | None:
        by_shape = axes_between(self._live.outputs[name].item.shape, saved.shape)
        if saved.signature is None or saved.signature != self._live.signature(name):
            return by_shape
        weight = np.asarray(self._live.weight(name))
        orders = islice(permutations(range(weight.ndim)), thresholds.MOST_ORDERS)
        fitting = (axes for axes in orders if _digest_of(weight.transpose(axes)) == saved.digest)
        return next(fitting, None)
