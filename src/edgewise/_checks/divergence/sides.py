"""One of the two programs, and the ways to run it. Every run is undone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence.record import Node, Reading, Recorder
from edgewise._checks.divergence.summary import Summary, as_real
from edgewise._core.backend import Backend
from edgewise._core.call import Call
from edgewise._core.dtypes import TF32
from edgewise._core.loss import Grad
from edgewise._core.ops import Observer
from edgewise._core.outputs import Output, Outputs
from edgewise._core.report import Unchecked

Name = Literal["reference", "candidate"]
Observing = TypeVar("Observing", bound=Recorder)
# The outputs of one run, by name. Each is a real array on the host.
Values = dict[str, Output]


@dataclass
class Record:
    """What a run in float64 showed."""

    recorder: Recorder
    values: Values = field(default_factory=dict)
    # By the name of an output.
    makers: dict[str, list[Node]] = field(default_factory=dict)
    # The ops that ran in their own dtypes.
    kernels: list[Unchecked] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return self.recorder.nodes

    @property
    def leaves(self) -> list[Node]:
        return [node for node in self.nodes if node.is_leaf]


class Side:
    # Of the run as it is, and of the latest plain one in float64.
    native: Values
    record: Record

    def __init__(self, name: Name, backend: Backend, call: Call, grad: Grad) -> None:
        self.name, self.backend, self.call, self.grad = name, backend, call, grad
        self.journal = backend.Journal(call)
        self.journal.keeps_all_values = True
        self.reading = Reading()
        self.unchecked: list[Unchecked] = []
        self._known: dict[tuple[int, str], Summary] = {}

    def values_of(self, run: Callable[[], Outputs]) -> Values:
        with self.journal.undoing():
            return self._on_host(run())

    def run(self, observer: Observer | None = None) -> Values:
        """As it is, or for an observer op by op."""

        def run() -> Outputs:
            outputs = self.backend.run(self.journal, self.grad, observer)
            self.unchecked = outputs.unchecked
            return outputs

        self.journal.progress.stage = f"the {self.name}"
        return self.values_of(run)

    def recorder(self, kind: type[Observing], reading: Reading | None = None) -> Observing:
        recorder = kind(self.backend, self.journal, reading or self.reading)
        recorder.known = self._known
        return recorder

    def in_float64(self, recorder: Recorder) -> Record:
        record, journal = Record(recorder), self.journal
        journal.progress.stage = f"the {self.name} in float64"
        with journal.undoing():
            outputs = self.backend.run_in_float64(journal, self.grad, recorder)
            record.values = self._on_host(outputs)
            record.makers = {name: recorder.makers_of(x.item) for name, x in outputs.named.items()}
            record.kernels = [item for item in outputs.unchecked if item not in self.unchecked]
            for leaf in record.leaves:
                place = None if leaf.array is None else journal.place_of(leaf.array)
                leaf.name = str(place or "")
        return record

    def on_host(self, array: Any) -> NDArray[Any]:
        return as_real(np.asarray(self.backend.arrays.dense(array)))

    def _on_host(self, outputs: Outputs) -> Values:
        named = outputs.on_host(self.backend.arrays).named
        return {name: x._replace(item=as_real(x.item)) for name, x in named.items()}


class Sides(NamedTuple):
    reference: Side
    candidate: Side

    def on_any_rank(self, condition: bool) -> bool:
        """Ranks that communicate must make the same runs."""
        first, second = (side.journal.on_any_rank(condition) for side in self)
        return first or second

    @property
    def communicate(self) -> bool:
        return any(side.journal.communicates for side in self)

    @property
    def natives(self) -> list[Values]:
        return [side.native for side in self]

    @property
    def in_float64(self) -> list[Values]:
        return [side.record.values for side in self]

    @property
    def eps(self) -> float:
        return max(side.record.recorder.precision.eps for side in self)

    @property
    def about_tf32(self) -> str:
        """Nothing unless a side uses TF32, and that is coarser than every dtype."""
        notes = filter(None, (side.journal.gpu.about_tf32 for side in self))
        return next(notes, "") if self.eps < TF32.eps else ""

    @property
    def eps_as_they_run(self) -> float:
        return TF32.eps if self.about_tf32 else self.eps
