"""Compares the outputs of the plain run with those in float64, and says what each may be off by.

Gradients and updates that one line makes are measured together, as one vector. A gradient that is
zero by symmetry, as that of a bias before a softmax, is all noise and would else be an alarm.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgewise._checks.precision import thresholds
from edgewise._checks.precision.lineage import Census, Lineage
from edgewise._checks.precision.report import Deviation, listed
from edgewise._checks.precision.vectors import Flat, Reading, Sketch, copied, has_nan, ratio
from edgewise._core.arrays import Arrays
from edgewise._core.dtypes import FLOAT32, FLOAT64, PRECISIONS, TF32, Precision, coarsest
from edgewise._core.outputs import Output, Outputs
from edgewise._core.undo.journal import Journal

WIDTH = 256
# The noise of float64 itself, in its epsilons, where terms cancel to zero.
_NOISE = 64
# A change below this share of the dtype's epsilon is no update that anyone meant.
_LEAST_UPDATE = 2.0**-16
# A value that is not finite counts as this many times the array's norm.
_NOT_FINITE = 1e3


def ordinary(precision: Precision) -> float:
    """The relative error that one line may cause."""
    is_half = precision.eps > FLOAT32.eps
    return thresholds.ORDINARY * precision.eps if is_half else _ORDINARY_IN_FLOAT32


_ORDINARY_IN_FLOAT32 = thresholds.ORDINARY_IN_FLOAT32 * FLOAT32.eps


@dataclass
class Measured:
    """One output."""

    name: str
    role: str
    dtype: str
    size: int
    lineage: Lineage
    reading: Reading
    # Of its values in float64, and of the plain run's difference from those.
    norm: float
    distance: float
    has_nan: bool
    sketch: Sketch = field(default_factory=lambda: np.zeros(0))
    # A sketch of the plain run's values.
    plain: Sketch = field(default_factory=lambda: np.zeros(0))
    # For an input that was updated: how far it should move and does, and a sketch of the input.
    due_to_move: float | None = None
    moved: float = 0.0
    before: Sketch | None = None
    # A bare result that stays at an input, which is a lost update only if it is carried.
    stays: bool = False

    @property
    def is_noise(self) -> bool:
        """In float64 nothing is left of it."""
        noise = _NOISE * FLOAT64.eps / max(self.lineage.precision.eps, FLOAT32.eps)
        return self.norm <= noise * self.distance < math.inf and self.distance > 0

    def is_repeated_in(self, run: dict[str, Flat]) -> bool:
        """Whether a second plain run is far closer to the first than to float64."""
        again = self.reading.sketch(run[self.name], WIDTH) if self.name in run else None
        if again is None or again.shape != self.plain.shape:
            return False
        # A GPU adds up in any order, so a few epsilons are no difference.
        precision = coarsest(self.lineage.precision, *[TF32] * self.lineage.has_tf32)
        slack = max(self.distance / 4, ordinary(precision) * self.norm)
        return bool(np.linalg.norm(again - self.plain) <= slack)


@dataclass(eq=False)
class Result:
    """What is judged: one output, or several together."""

    parts: list[Measured]
    # The error is then relative to the update, and not to the values.
    is_update: bool = False
    # The limit is then that for the operations that do not use TF32.
    ignores_tf32: bool = False

    @property
    def name(self) -> str:
        # The states of an optimizer have one name, and are told apart by primes.
        name = listed([re.sub(r"(?<=\])'+$", "", p.name) for p in self.worst_first], most=1)
        return f"the update of {name}" if self.is_update else name

    @property
    def worst_first(self) -> list[Measured]:
        return sorted(self.parts, key=lambda part: -part.distance)

    @property
    def scale(self) -> float:
        return math.hypot(*(p.due_to_move or 0 if self.is_update else p.norm for p in self.parts))

    @property
    def error(self) -> float:
        return ratio(math.hypot(*(part.distance for part in self.parts)), self.scale)

    @property
    def precision(self) -> Precision:
        has_tf32 = not self.ignores_tf32 and any(part.lineage.has_tf32 for part in self.parts)
        return coarsest(*(part.lineage.precision for part in self.parts), *[TF32] * has_tf32)

    @property
    def limit(self) -> float:
        if self.is_update:
            return 1 - thresholds.STALLED
        is_carried = any(part.due_to_move is not None for part in self.parts)
        has_gradient = any(part.lineage.has_gradient for part in self.parts)
        limit = ordinary(self.precision) * (thresholds.IN_GRADIENTS if has_gradient else 1)
        return max(limit, thresholds.CARRIED if is_carried else 0)

    def deviation(self) -> Deviation:
        return Deviation(self.name, self.precision.name, self.error, self.limit)

    def change_in(self, outputs: Outputs, arrays: Arrays) -> Sketch:
        """How another run differs from the first in float64, relative to `scale`."""
        changes = []
        for part in self.parts:
            flat = arrays.flat(outputs.named[part.name].item) if part.name in outputs.named else ()
            is_there = len(flat) == part.size
            changes.append((part.reading.sketch(flat, WIDTH) if is_there else 0) - part.sketch)
        return np.concatenate(changes) / (self.scale or 1)

    def is_stalled_by(self, change: Sketch) -> bool:
        due = np.concatenate([p.sketch - p.before for p in self.parts if p.before is not None])
        moved = np.linalg.norm(due + change * self.scale)
        return bool(moved < thresholds.STALLED * np.linalg.norm(due))


def measure(
    journal: Journal, arrays: Arrays, name: str, wide: Output, plain: Flat, lineage: Lineage
) -> Measured:
    """After the undoing, when the inputs have their old values."""
    flat, dtype = wide.item, wide.dtype
    reading = Reading(flat, dtype in PRECISIONS or "float" in dtype)
    norm, distance = reading.norm(flat), reading.distance(plain, flat)
    reading.filler = _NOT_FINITE * (norm or 1) if distance == math.inf else 0.0
    part = Measured(name, wide.role, dtype, len(flat), lineage, reading, norm, distance, False)
    part.has_nan = reading.is_floating and has_nan(flat)
    origins = [origin for origin in lineage.origins if arrays.dtype_of(origin) == dtype]
    olds = [arrays.flat(origin) for origin in origins if _is_carried(journal, part, origin)]
    if olds and distance:
        part.due_to_move, old = min(
            ((reading.distance(old, flat), old) for old in olds), key=lambda pair: pair[0]
        )
        part.moved, part.before = reading.distance(plain, old), reading.sketch(old, WIDTH)
    elif part.role == "result" and distance > _LEAST_UPDATE * norm * _precision(part).eps:
        part.stays = any(
            reading.distance(plain, old) < thresholds.STALLED * reading.distance(flat, old)
            for old in map(arrays.flat, origins)
        )
    # Nothing else keeps the user's arrays.
    part.lineage = lineage._replace(origins=())
    part.sketch, part.plain = reading.sketch(flat, WIDTH), reading.sketch(plain, WIDTH)
    return part


def _is_carried(journal: Journal, part: Measured, origin: Any) -> bool:
    """A bare result that is close to an argument may as well be that of a residual layer."""
    if part.role != "result" or part.lineage.has_gradient:
        return part.role != "gradient"
    place = journal.place_of(origin)
    return bool(place and place.path) and part.name != "the result"


def judged(parts: list[Measured]) -> list[Result]:
    together: dict[object, list[Measured]] = defaultdict(list)
    for part in parts:
        is_pooled = part.lineage.has_gradient or part.due_to_move is not None
        key = part.role, part.dtype, part.lineage.maker
        together[key if is_pooled and part.lineage.maker else part.name].append(part)
    results = [Result(group) for group in together.values()]
    results = [result for result in results if not all(part.is_noise for part in result.parts)]
    return [*results, *_lost_updates(parts, together.values())]


def _lost_updates(parts: list[Measured], groups: Iterable[list[Measured]]) -> Iterator[Result]:
    updated = [
        part
        for part in parts
        if (part.due_to_move or 0) > _LEAST_UPDATE * part.norm * _precision(part).eps
    ]
    # Kahan's summation keeps what is lost in a second array, which is zero in float64.
    kept = {part.size for part in parts if part.is_noise and part.role != "gradient"}
    lost = {
        part.name
        for part in updated
        if part.moved < thresholds.STALLED * (part.due_to_move or 0) and part.size not in kept
    }
    # In float32 some weight's gradient is always too small to move it, and that does no harm.
    fine = {part.name for part in updated if _precision(part).eps <= FLOAT32.eps}
    lost -= fine if fine - lost else set()
    for group in groups:
        if stalled := [part for part in group if part.name in lost]:
            yield Result(stalled, is_update=True)


def _precision(part: Measured) -> Precision:
    return PRECISIONS.get(part.dtype, FLOAT64)


def kept_for_later(
    outputs: Outputs, census: Census, arrays: Arrays
) -> dict[str, tuple[Output, Lineage]]:
    """Of the run in float64, before it is undone. A twin is not the user's, and needs no copy."""
    found = {}
    for name, output in outputs.named.items():
        dtype = output.dtype or arrays.dtype_of(output.item)
        flat, is_twin = arrays.flat(output.item), arrays.dtype_of(output.item) != dtype
        own = Output(flat if is_twin else copied(flat), output.role, dtype)
        found[name] = own, census.lineage_of(output.item)
    return found
