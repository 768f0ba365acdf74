"""Tries small changes to a suspect op, to see whether one makes the two sides agree.

A change is kept if it gives the op's result a twin. It is then made wherever that line runs again
and needs it, and the run goes on to the results.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence import thresholds
from edgewise._checks.divergence.patterns import leaves_read_by, name_of, relation
from edgewise._checks.divergence.record import Enough, Node, Recorder
from edgewise._checks.divergence.summary import summarize
from edgewise._checks.divergence.twins import Graph
from edgewise._core.ops import WideOp
from edgewise._core.report import number

# For each product or sum: the position of an operand that has the axis that is summed over.
_SUMS = dict.fromkeys(["mm", "bmm", "mv", "dot", "dot_general", "sum", "reduce_sum"], 0) | {
    "addmm": 1,
    "baddbmm": 1,
}
# For each op: the operands that can be left out, and the value that does so.
_TERMS = {"add": ((1, 0), 0), "addmm": ((0,), 0), "convolution": ((2,), 0), "mul": ((1, 0), 1)}
_TILES = (16, 8, 32, 64, 128)


@dataclass(frozen=True, eq=False)
class Mend:
    # The name of the pattern, and what is done, as it goes on from "if".
    kind: str
    change: str
    edit: Callable[[NDArray[Any]], NDArray[Any]]
    # Of the operand to edit. None for the result.
    position: int | None = None
    # Whether a twin is proof enough. Any op's result can be scaled until it has one.
    is_telling: bool = False


@dataclass
class Plan:
    graph: Graph
    other: Graph
    # The nodes to try, and those of the other side that they may be related to.
    targets: Sequence[Node]
    partners: Sequence[Node]
    # Those that the other side has near its suspects.
    constants: Sequence[float]
    # Each change, with the step of its op.
    tried: set[tuple[int, str]] = field(default_factory=set)


class Mender(Recorder):
    chosen: tuple[Node, Mend] | None = None
    _has_helped, _misses = False, 0

    def prepare(self, plan: Plan) -> "Mender":
        self.plan = plan
        self._targets = {node.origin[0]: node for node in plan.targets if node.origin}
        self._recorded = {node.origin: node for node in plan.graph.nodes}
        return self

    def look(self, node: Node, values: Callable[[], NDArray[Any]], op: WideOp) -> None:
        """Gives up soon on a mend after which nothing has a new twin."""
        if not self.chosen or self._has_helped or self.chosen[1].is_telling:
            return
        known, other = self._recorded.get(node.origin), self.plan.other
        if known and known.is_telling and not known.is_move and known is not self.chosen[0]:
            twins = other.like(
                summarize(values()).features, self.plan.graph.tolerances[known.index]
            )
            self._has_helped = any(twin not in other.twins for twin in twins)
            self._misses += 1
            if self._misses > thresholds.PATIENCE:
                raise Enough

    def run(self, op: WideOp, read: dict[int, list[Node]]) -> Any:
        if self.chosen:
            return self._again(op, *self.chosen)
        if self.step > max(self._targets, default=0):
            raise Enough
        if (node := self._targets.get(self.step)) and node.op == op.name and op.is_repeatable:
            for mend in self._mends(op, node, read):
                is_new = (self.step, mend.change) not in self.plan.tried
                self.plan.tried.add((self.step, mend.change))
                if is_new and (mended := self._tried(op, node, mend)):
                    self.chosen = node, mend
                    return self.flow.with_outputs(op, op.run(), mended)
        return op.run()

    def _again(self, op: WideOp, first: Node, mend: Mend) -> Any:
        node = self._recorded.get((self.step, first.origin[1] if first.origin else 0))
        if node and node.site and first.site and node.op == op.name == first.op:
            is_alike = node.site.lines == first.site.lines and node.shape == first.shape
            needs_it = is_alike and not self._tried(op, node, None)
            if needs_it and (mended := self._tried(op, node, mend)):
                return self.flow.with_outputs(op, op.run(), mended)
        return op.run()

    def _tried(self, op: WideOp, node: Node, mend: Mend | None) -> dict[int, Any] | None:
        """The output with the mend, if that has a twin."""
        operands, position = list(op.operands), node.origin[1] if node.origin else 0
        if mend and mend.position is not None:
            operands[mend.position] = self.flow.edited(operands[mend.position], mend.edit)
        try:
            output = op.rerun(operands)[position]
        except (RuntimeError, ValueError):
            # A constant may be a probability, or have another range that it must be in.
            return None
        if mend and mend.position is None:
            output = self.flow.edited(output, mend.edit)
        summary, tolerances = summarize(self.arrays.host(output)), self.plan.graph.tolerances
        scale = max(summary.peak / node.summary.peak, 1) if node.summary.peak else 1
        twins = self.plan.other.like(summary.features, tolerances[node.index] * scale)
        return {position: output} if summary.is_telling and twins else None

    def _mends(self, op: WideOp, node: Node, read: dict[int, list[Node]]) -> Iterator[Mend]:
        shapes = {i: tuple(getattr(op.operands[i], "shape", ())) for i in read}

        def called(position: int) -> str:
            makers = [self.plan.graph.nodes[maker.index] for maker in read[position]]
            leaves = [
                x for m in makers for x in ([m] if m.is_leaf else m.is_move * leaves_read_by(m))
            ]
            return name_of(leaves[0]) if leaves else f"operand {position}"

        for i, shape in reversed(shapes.items()) if op.name in _SUMS else ():
            if len(shape) > 1 and shape[-1] == shape[-2] > 1:
                turn = partial(np.swapaxes, axis1=-1, axis2=-2)
                yield Mend("A transpose", f"{called(i)} is transposed", turn, i, True)
        shape = shapes.get(_SUMS.get(op.name, -1), ())
        for axis, length in enumerate(shape):
            is_summed = length not in node.shape or axis == len(shape) - 1
            for tail in dict.fromkeys([*(length % t for t in _TILES), 1]) if is_summed else ():
                if 0 < tail < length / 2:
                    change = f"the last {tail} of the {length} terms of the sum are dropped"
                    cut = partial(_without_tail, axis=axis, tail=tail)
                    yield Mend("A part is left out", change, cut, _SUMS[op.name], True)
        for i, old in node.constants.items():
            for new in dict.fromkeys(self.plan.constants):
                if not math.isclose(old, new, rel_tol=thresholds.RELATED) and math.isfinite(new):
                    change = f"{number(old)} is replaced by {number(new)}"
                    yield Mend(
                        "A constant differs",
                        change,
                        partial(np.full_like, fill_value=new),
                        i,
                        op.name not in _TERMS,
                    )
        for partner in self.plan.partners:
            factor, shift = relation(node.summary, partner.summary) or (1, 0)
            if factor != 1:
                change = f"the result is multiplied by {number(factor)}"
                yield Mend("A constant factor", change, partial(np.multiply, factor))
            elif shift:
                yield Mend(
                    "A shift", f"{number(shift)} is added to the result", partial(np.add, shift)
                )
        positions, idle = _TERMS.get(op.name, ((), 0))
        for i in (i for i in positions if read.get(i)):
            fill = partial(np.full_like, fill_value=idle)
            yield Mend("A part is left out", f"{called(i)} is dropped", fill, i)


def _without_tail(values: NDArray[Any], axis: int, tail: int) -> NDArray[Any]:
    values = values.copy()
    np.moveaxis(values, axis, 0)[-tail:] = 0
    return values
