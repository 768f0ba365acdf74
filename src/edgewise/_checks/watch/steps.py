"""One step of a watched run: saved as it begins, tested as it ends, and put back if it is bad.

A `Sentry` lasts as long as the run, and keeps only what it has learned. A `Step` holds the copies.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any

import numpy as np

from edgewise._checks.watch.checkpoint import Checkpoint, Walker
from edgewise._core.arrays import Arrays
from edgewise._core.call import Call
from edgewise._core.location import Frame
from edgewise._core.objects import Snapshot, contents, is_code
from edgewise._core.places import Place

Roots = list[tuple[Place, Any]]


class Finding(IntEnum):
    """Ranks agree on the highest."""

    SOUND = 0
    # A result has an infinity and no NaN, which only a replay can tell from a mask.
    INFINITY = 1
    # A loss scaler has skipped several steps in a row.
    SKIPS = 2
    BAD = 3


class Stop(BaseException):
    """Ends a bad step before its optimizer writes. It passes any ``except Exception``."""


class Sentry(Walker):
    arrays: Arrays

    def __init__(self) -> None:
        super().__init__()
        self.begun = 0
        # The signs of the infinities that belong in a result, by its position and shape.
        self.masks: dict[object, set[float]] = {}

    def begin(self, roots: Roots, left_out: Iterable[Any] = ()) -> "Step":
        raise NotImplementedError


class Step:
    def __init__(self, sentry: Sentry, roots: Roots, left_out: Iterable[Any]) -> None:
        sentry.begun += 1
        self.sentry, self.roots = sentry, roots
        self.checkpoint = Checkpoint(sentry, left_out)
        self.checkpoint.add(roots)
        # Whether it had anything to test.
        self.has_looked = False
        self.has_scaler = False
        # The optimizers that were let through, each with the stack that called it.
        self.updates: list[tuple[Any, list[Frame]]] = []
        # What the report must say, beyond what its replay finds.
        self.notes: list[str] = []
        self._doubted: dict[object, set[float]] = {}

    def generators(self) -> Callable[[], None]:
        """A function that puts the random generators where they are now."""
        states = [(set_state, get_state()) for get_state, set_state in self.checkpoint.generators]

        def put_back() -> None:
            for set_state, state in states:
                set_state(state)

        return put_back

    # What a backend fills in

    def run(self, call: Call) -> Any:
        """Calls the step. Raises `Stop` if it goes bad halfway."""
        return call.fn(*call.args, **call.kwargs)

    def finish(self, result: Any) -> Finding:
        raise NotImplementedError

    def are_finite(self, items: Sequence[Any]) -> bool:
        """In one synchronisation. It may say no of large values that are finite."""
        raise NotImplementedError

    def inputs(self) -> Iterable[Any]:
        """The arrays that the step reached, with the values that they had before it."""
        raise NotImplementedError

    def overwritten(self) -> list[Any]:
        """The arrays that `restore` cannot put back."""
        raise NotImplementedError

    def spoilt(self) -> list[Any]:
        """Those of them that are no longer finite."""
        return []

    def restore(self) -> None:
        self.checkpoint.restore()

    def repeated(self, call: Call) -> Call:
        """The call for a replay, which ends where the step was stopped."""
        return call

    def stand_ins(self, spoilt: list[Any]) -> Iterator[AbstractContextManager[list[Call]]]:
        """Each block gives the spoilt arrays other finite values, and the optimizers' calls."""
        return iter(())

    def at_lowest_scale(self) -> AbstractContextManager[object]:
        return nullcontext()

    def of_all_ranks(self, item: Any) -> dict[int, Any]:
        """What each rank passes, by its number. Empty for a run in one process."""
        return {}

    def on_any_rank(self, condition: bool) -> bool:
        return any([condition, *self.of_all_ranks(condition).values()])

    # Results, in either framework

    def judge_results(self, items: Sequence[Any]) -> Finding:
        arrays, masks = self.sentry.arrays, self.sentry.masks
        keyed = {(i, np.shape(x)): x for i, x in enumerate(filter(arrays.is_floating, items))}
        tested = {key: without(masks[key], x) if key in masks else x for key, x in keyed.items()}
        self.has_looked |= bool(tested)
        if self.are_finite(list(tested.values())):
            return Finding.SOUND
        for key, item in keyed.items():
            if arrays.is_finite(tested[key]):
                continue
            values = arrays.host(item)
            if np.isnan(values).any() or np.iscomplexobj(values):
                return Finding.BAD
            signs = set(np.sign(values[np.isinf(values)]).tolist())
            # A weight or a gradient has the shape of an input.
            is_mask = signs == {-1} and values.ndim and not self._inputs_like(values)
            (masks if is_mask or self.was_given(values) else self._doubted)[key] = signs
        return Finding.INFINITY if self._doubted else Finding.SOUND

    def floats_in(self, values: list[Any], found: Checkpoint) -> list[Any]:
        """The numbers of Python and NumPy in results that have been walked."""
        holders = [values, *(x for x in found.seen.values() if not is_code(x))]
        holders = [x for x in holders if id(x) not in self.checkpoint.seen]
        held = [part for holder in holders for _, part in Snapshot(holder).parts()]
        return [x for x in held if isinstance(x, float | np.floating | np.ndarray)]

    def was_given(self, values: Any) -> bool:
        """Whether its infinities are those of an input, as in a best loss that starts at inf."""
        inputs = map(self.sentry.arrays.host, self._inputs_like(values))
        return not np.isnan(values).any() and any(np.array_equal(values, x) for x in inputs)

    def _inputs_like(self, values: Any) -> list[Any]:
        holders = [x for x in self.checkpoint.seen.values() if isinstance(x, dict | list | tuple)]
        held = [x for holder in holders for x in contents(holder)[1]]
        numbers = [x for x in (*held, *(x for _, x in self.roots)) if isinstance(x, float)]
        floating = filter(self.sentry.arrays.is_floating, self.inputs())
        return [x for x in (*floating, *numbers) if np.shape(x) == values.shape]

    @property
    def doubts_only_minus_infinity(self) -> bool:
        return all(signs == {-1} for signs in self._doubted.values())

    def accept_masks(self) -> None:
        self.sentry.masks |= self._doubted


def without(signs: set[float], item: Any) -> Any:
    """With zero for the infinities of these signs. A NaN stays."""
    item = item if hasattr(item, "clip") else np.asarray(item)
    item = item.clip(min=0) if -1 in signs else item
    return item.clip(max=0) if 1 in signs else item
