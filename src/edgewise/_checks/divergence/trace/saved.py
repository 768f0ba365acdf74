"""A side that was read from a trace. It answers with the runs that were made when it was saved."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgewise._checks.divergence.record import Reading, Record, Values
from edgewise._checks.divergence.rounding import is_in_16_bits
from edgewise._checks.divergence.sides import Side
from edgewise._checks.divergence.trace import archive
from edgewise._checks.divergence.trace.changes import SavedChange
from edgewise._checks.divergence.trace.encoding import decode_array, decode_graph, with_summaries
from edgewise._checks.divergence.trace.inputs import Inputs, difference_between
from edgewise._checks.divergence.trace.versions import described
from edgewise._core.dtypes import PRECISIONS
from edgewise._core.loss import Grad, loss_for
from edgewise._core.outputs import Output
from edgewise._core.report import Unchecked


class SavedSide(Side):
    def __init__(self, path: Path) -> None:
        super().__init__("reference")
        self.path, document = path, archive.read(path)
        with archive.reporting_damage(path):
            self._decode(document)

    def _decode(self, document: dict[str, Any]) -> None:
        outputs, nodes = document["outputs"], decode_graph(document["graph"])
        self.native = {name: _output(each, "native") for name, each in outputs.items()}
        self.record = Record(
            nodes,
            {value: PRECISIONS[name] for value, name in document["constants"]},
            self.reading,
            {name: _output(each, "float64") for name, each in outputs.items()},
            {name: [nodes[index] for index in each["makers"]] for name, each in outputs.items()},
            [Unchecked(*each) for each in document["kernels"]],
        )
        self.changes = {
            name: SavedChange(tuple(shape), has_checksums, signature and tuple(signature), digest)
            for name, (shape, has_checksums, signature, digest) in document["changes"].items()
        }
        self._again, self._uncompiled = (self._with(document[x]) for x in ("again", "uncompiled"))
        self._shaken = [self._moved(each) for each in document["shaken"]]
        self.unchecked = [Unchecked(*each) for each in document["unchecked"]]
        self.framework: str = document["framework"]
        self.setting = described(document)
        self._grad, self._loss_shape = document["grad"], document["loss_shape"]
        self._inputs: dict[str, Inputs] = {x: document["inputs"][x] for x in ("args", "kwargs")}
        self._why_runs_differ: str = document["why_runs_differ"]
        self._about_tf32: str = document["about_tf32"]
        self._compiler_changes_draws: bool = document["compiler_changes_draws"]
        self._notes = tuple(f"When the trace was saved: {note}" for note in document["notes"])

    def _with(self, differing: dict[str, Any]) -> Values:
        values = {name: x for name, x in self.native.items() if name not in differing}
        for name, encoded in differing.items():
            if encoded is not None:
                values[name] = self.native[name]._replace(item=decode_array(encoded))
        return values

    def _moved(self, run: dict[str, Any]) -> Record:
        values = {}
        for name, (unit, shares) in run["moved"].items():
            output, shift = self.record.values[name], unit * decode_array(shares).astype(np.float64)
            values[name] = output._replace(item=output.item + shift) if shift.any() else output
        nodes = with_summaries(self.record.nodes, run["summaries"])
        return replace(self.record, nodes=nodes, values=values)

    def require_inputs(self, kind: str, given: Inputs) -> None:
        """`kind` is ``"args"`` or ``"kwargs"``."""
        if difference := difference_between(self._inputs[kind], given):
            raise ValueError(
                f"{self.path} was saved with other inputs: {difference}. If the candidate is "
                f"meant to take other arguments, pass them as candidate_{kind}"
            )

    def loss_like_its_own(self, grad: object) -> Grad:
        """A trace that has gradients is compared with its gradients, unasked."""
        loss = loss_for(grad, is_random=True)
        if loss and not self._grad:
            raise ValueError(f"{self.path} has no gradients: save it with grad, or leave grad out")
        if self._grad == "function" and not callable(grad):
            raise ValueError(f"{self.path} was saved with a function for grad: pass that here too")
        if loss := loss or loss_for(self._grad, is_random=True):
            loss.first_shape = None if self._loss_shape is None else tuple(self._loss_shape)
            loss.has_had_gradients = True
        return loss

    def run_again(self) -> Values:
        return self._again

    def run_uncompiled(self) -> Values:
        return self._uncompiled

    def run_shaken(self, reading: Reading) -> Record:
        return replace(self._shaken[-1 if is_in_16_bits(reading) else 0], reading=reading)

    def not_repeatable(self, what: str) -> Unchecked:
        return Unchecked(what, self._why_runs_differ)

    @property
    def about_tf32(self) -> str:
        return self._about_tf32.replace("On this GPU", "On the trace's GPU")

    @property
    def compiler_changes_draws(self) -> bool:
        return self._compiler_changes_draws

    @property
    def notes(self) -> tuple[str, ...]:
        return self._notes


def _output(saved: dict[str, Any], run: str) -> Output:
    own = saved[run]
    values = decode_array(own["values"])
    return Output(values, saved["role"], own["dtype"], None, own["text"], saved["is_array"])
