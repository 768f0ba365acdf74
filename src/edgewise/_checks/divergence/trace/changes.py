"""Keeps gradients and changed state in a trace, and pairs them with those of a live program.

They are as large as the weights, so a trace has only checksums of them. Of a weight it has two
hashes, which find it under another name and with its axes in another order.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import islice, permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence import thresholds, weights
from edgewise._checks.divergence.live import LiveSide
from edgewise._checks.divergence.pairs import Pair, as_it_is
from edgewise._checks.divergence.record import Values
from edgewise._checks.divergence.trace.checksums import checksums
from edgewise._checks.divergence.unpaired import Unpaired, without_variable
from edgewise._core.compare import mask_level
from edgewise._core.layouts import axes_between
from edgewise._core.outputs import Role
from edgewise._core.report import Unchecked, listed

CHECKSUMS = 1021
ROLES: tuple[Role, ...] = ("gradient", "state")


class SavedChange(NamedTuple):
    shape: tuple[int, ...]
    has_checksums: bool
    # Of the weight, if its values tell it apart: in any order, and in their order.
    signature: tuple[int, ...] | None
    digest: str


def describe_changes(side: LiveSide) -> dict[str, SavedChange]:
    found = {}
    for role in ROLES:
        own = Unpaired(side, role, "float64")
        for name, output in own.outputs.items():
            runs = output.item, side.native[name].item
            weight = own.weight(name)
            is_telling = weight is not None and not weights.is_constant(weight)
            found[name] = SavedChange(
                output.item.shape,
                output.item.size > CHECKSUMS and all(map(_can_be_summed, runs)),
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


class SavedChanges:
    """As `Changes`, with a trace for the reference."""

    def __init__(
        self, values: Values, changes: dict[str, SavedChange], candidate: LiveSide, role: Role
    ) -> None:
        self._saved = {name: changes[name] for name, x in values.items() if x.role == role}
        self._live, self._role = Unpaired(candidate, role, "float64"), role
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        # Two layers may have changed their names for each other's, so the weights go first.
        self._pair_by(lambda name: self._saved[name].signature, self._live.signature)
        self._pair_by(str, str)
        self._pair_by(without_variable, without_variable)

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
        saved = self._saved[first]
        if (axes := self._axes(saved, second)) is None:
            return

        def layout(arrays: list[NDArray[Any]]) -> NDArray[Any]:
            arranged = arrays[0].transpose(axes).reshape(saved.shape)
            return checksums(arranged, CHECKSUMS) if saved.has_checksums else arranged

        pair = Pair(([first], [second]), self._role, (as_it_is, layout))
        pair.has_places, pair.has_checksums = not saved.has_checksums, saved.has_checksums
        self.pairs.append(pair)
        del self._saved[first], self._live.outputs[second]

    def _axes(self, saved: SavedChange, name: str) -> tuple[int, ...] | None:
        by_shape = axes_between(self._live.outputs[name].item.shape, saved.shape)
        if saved.signature is None or saved.signature != self._live.signature(name):
            return by_shape
        weight = np.asarray(self._live.weight(name))
        orders = islice(permutations(range(weight.ndim)), thresholds.MOST_ORDERS)
        fitting = (axes for axes in orders if _digest_of(weight.transpose(axes)) == saved.digest)
        return next(fitting, None)
