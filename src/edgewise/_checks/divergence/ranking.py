"""For two models that differ all along, as a quantised copy does: the error that each module adds.

The candidate runs once with each array replaced by the reference's as soon as it is computed. What
a module then gets wrong is its own error. The reference runs once for each module with only that
error added, which shows how much of it reaches the result.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.divergence import thresholds
from edgewise._checks.divergence.alignment import counterparts
from edgewise._checks.divergence.frontier import Frontier
from edgewise._checks.divergence.live import LiveSide
from edgewise._checks.divergence.logits import log_softmax
from edgewise._checks.divergence.pairs import Pair
from edgewise._checks.divergence.record import Node, Values, leaves_read_by
from edgewise._checks.divergence.recorder import ResultsOnly
from edgewise._checks.divergence.report import ModuleGap
from edgewise._checks.divergence.sides import Sides
from edgewise._core.compare import Comparison, norm_of, ratio
from edgewise._core.memory import has_room_on_host
from edgewise._core.ops import WideOp

Edit = Callable[[NDArray[Any]], NDArray[Any]]

_ROUNDING = ("round", "floor", "trunc", "quantize")
# The reference's arrays are kept in float32, and so are the errors that the candidate adds.
_BYTES_KEPT = 8


@dataclass
class Part:
    """A module, or else a weight or a line, with the candidate's arrays that it computes."""

    weights: tuple[str, ...]
    nodes: list[Node] = field(default_factory=list)
    error: float = 0.0
    share: float | None = None

    @property
    def size(self) -> float:
        return self.error if self.share is None else self.share


def differ_all_along(frontiers: Sequence[Frontier]) -> bool:
    """Whether a side has several ops with other weights, or that round, or that are kernels."""
    for own in frontiers:
        cleared = own.cleared(own.holders)
        # A loop over layers has all their weights in one array.
        causes = {
            (cause.key or cause.origin, node.site.steps)
            for node in own.heights
            if node.site and node not in cleared and (not node.is_move or _is_cause(own, node))
            for cause in (node, *leaves_read_by(node))
            if _is_cause(own, cause)
        }
        if len(causes) >= thresholds.SEVERAL_CAUSES:
            return True
    return False


def _is_cause(frontier: Frontier, node: Node) -> bool:
    if node.is_leaf:
        is_shared = node in frontier.graph.twins or node in frontier.graph.within
        return node.is_telling and not is_shared and node not in frontier.graph.holders
    is_rounded = node.dtype.startswith("float8") or any(word in node.op for word in _ROUNDING)
    return node.is_kernel or is_rounded


class Ranking:
    def __init__(
        self, sides: Sides, frontiers: Sequence[Frontier], pair: Pair, is_logits: bool
    ) -> None:
        """`pair` is the result that the errors are followed to."""
        self.sides, self.frontiers, self.pair, self.is_logits = sides, frontiers, pair, is_logits
        self.counterparts = counterparts(frontiers)
        self._paired = {*self.counterparts, *self.counterparts.values()}
        self.notes: list[str] = []
        reference, candidate = sides
        needed = _BYTES_KEPT * sum(node.summary.size for node in self.counterparts)
        if isinstance(reference, LiveSide) and isinstance(candidate, LiveSide):
            if has_room_on_host(needed) and not sides.communicate:
                self.parts = self._measured(reference, candidate)
                return
            why = "There is no room to keep the reference's activations, or ranks share them"
        else:
            why = "A trace holds no activations"
        self.parts = sorted(self._grouped(self._changes_of_weights()), key=lambda part: -part.error)
        rest = "The two differ in many places, and the first need not be the one that matters"
        if self.modules:
            rest = f"Own error is the change of its weights here, at {thresholds.PROBES} elements"
        self.notes.append(f"{why}, so the error that each module adds was not measured. {rest}.")

    @property
    def modules(self) -> tuple[ModuleGap, ...]:
        """Empty unless several add an error."""
        if len(self.parts) < thresholds.SEVERAL_CAUSES:
            return ()
        order = sorted(part.nodes[0].index for part in self.parts)
        return tuple(
            ModuleGap(
                module=site.module,
                weights=part.weights,
                filename=site.lines[0].filename,
                lineno=site.lines[0].lineno,
                steps=site.steps,
                position=order.index(part.nodes[0].index),
                error=part.error,
                share=part.share,
            )
            for part in self.parts
            if (site := part.nodes[0].site)
        )

    @property
    def worst_nodes(self) -> tuple[Node, Node] | None:
        """On each side, unless the first module that differs is about as bad."""
        if not self.modules:
            return None
        worst, first = self.parts[0], min(self.parts, key=lambda part: part.nodes[0].index)
        if (first.share or 0 if worst.share else first.error) * thresholds.STANDS_OUT > worst.size:
            return None
        return self.counterparts[worst.nodes[0]], worst.nodes[0]

    def _measured(self, reference: LiveSide, candidate: LiveSide) -> list[Part]:
        kept: dict[Node, NDArray[Any]] = {}
        errors: dict[Node, float] = {}
        added: dict[Node, NDArray[Any]] = {}

        def keep(node: Node, values: NDArray[Any]) -> NDArray[Any]:
            kept[node] = values.astype(np.float32)
            return values

        def correct(node: Node, values: NDArray[Any]) -> NDArray[Any]:
            due = kept.get(self.counterparts[node])
            if due is None or due.size != values.size:
                return values
            compared = Comparison(due.ravel(), values.ravel())
            error = ratio(compared.distance, compared.norm)
            if error > thresholds.LEAST_ADDED_ERROR:
                errors[node] = error
                added[node] = _finite(values.reshape(due.shape) - due).astype(np.float32)
            return due.reshape(values.shape).astype(values.dtype)

        def add(node: Node, values: NDArray[Any]) -> NDArray[Any]:
            return values + added[node] if values.shape == added[node].shape else values

        with np.errstate(all="ignore"):
            _run_with(reference, {n: partial(keep, n) for n in self.counterparts.values()})
            _run_with(candidate, {n: partial(correct, n) for n in self.counterparts})
        kept.clear()
        parts = sorted(self._grouped(errors), key=lambda part: -part.error)
        if len(parts) < thresholds.SEVERAL_CAUSES:
            return []
        # A head's error is small beside its logits, and nothing damps it, so the last always runs.
        last = max(parts, key=lambda part: part.nodes[-1].index)
        followed = [last, *(part for part in parts if part is not last)][: thresholds.MOST_FOLLOWED]
        whole = self._distance(1, self.sides.candidate.record.values)
        for part in followed:
            values = _run_with(
                reference, {self.counterparts[n]: partial(add, n) for n in part.nodes}
            )
            part.share = ratio(self._distance(0, values), whole)
        return self._credible(parts)

    def _credible(self, parts: list[Part]) -> list[Part]:
        """A scale that was moved from one layer into the next looks like a large error in both."""
        kept = [part for part in parts if (part.share or 0) <= thresholds.CANCELS]
        are_all_followed = all(part.share is not None for part in kept)
        if are_all_followed and sum(part.size for part in kept) * thresholds.ACCOUNTS_FOR < 1:
            return []
        if len(parts) > len(kept) >= thresholds.SEVERAL_CAUSES:
            self.notes.append(
                f"The ranking leaves out {len(parts) - len(kept)} of the modules, whose changes "
                "mostly cancel each other, as when a scale is moved from one into the next."
            )
        return sorted(kept, key=lambda part: (part.share is None, -part.size))

    def _distance(self, position: int, values: Values) -> float:
        """From the reference's result."""
        records = self.sides.in_float64
        if not self.pair.is_in(position, records[position], values):
            return math.nan
        first, second = self.pair.side(0, records[0]), self.pair.side(position, values)
        if self.pair.is_exact:
            return float((first != second).sum())
        with np.errstate(all="ignore"):
            if self.is_logits:
                first, second = log_softmax(first), log_softmax(second)
            return norm_of(_finite(second - first).ravel())

    def _changes_of_weights(self) -> dict[Node, float]:
        """How the gap grows from array to array would blame the layers that only magnify it."""
        errors: dict[Node, float] = {}
        for node, counterpart in self.counterparts.items():
            versions = list(self._region(node))
            for weight in (each for each in self._causes(0, counterpart) if each.is_leaf):
                due = weight.summary.placed
                alike = (each.summary.placed for each in versions if each.shape == weight.shape)
                change = min((norm_of(own - due) for own in alike), default=0)
                error = ratio(change, norm_of(due) or math.inf)
                if error > errors.get(node, thresholds.LEAST_ADDED_ERROR):
                    errors[node] = error
        return errors

    def _region(self, node: Node) -> Iterator[Node]:
        """It, and what it is computed from since the last arrays that have counterparts."""
        seen, stack = {node}, [node]
        while stack:
            yield (current := stack.pop())
            stack += (
                new := [p for p in current.parents if p not in self._paired and p not in seen]
            )
            seen.update(new)

    def _causes(self, position: int, node: Node) -> list[Node]:
        return [each for each in self._region(node) if _is_cause(self.frontiers[position], each)]

    def _grouped(self, errors: dict[Node, float]) -> list[Part]:
        groups = defaultdict[object, Part]()
        for node in sorted(errors, key=lambda node: node.index):
            causes = self._causes(1, node) + self._causes(0, self.counterparts[node])
            names = [leaf.name for leaf in causes if leaf.name]
            own = tuple(leaf.name for leaf in self._causes(1, node) if leaf.name) or tuple(names)
            site = node.site
            key = own or (site and site.lines[0]), site and (site.module, site.steps)
            part = groups.setdefault(key, Part(tuple(sorted(own))))
            part.nodes.append(node)
            part.error = max(part.error, errors[node])
        return list(groups.values())


def _finite(values: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.isfinite(values), values, 0)


class _Editor(ResultsOnly):
    # By the step of an op: its outputs that are to be edited.
    edits: dict[int, list[tuple[Node, Edit]]]

    def adjusted(self, op: WideOp, result: Any) -> Any:
        result = super().adjusted(op, result)
        # With other values the program may take another way.
        edits = [(node, edit) for node, edit in self.edits.get(self.step, ()) if node.op == op.name]
        outputs = op.outputs(result)
        edited = {
            n.origin[1]: self.flow.edited(outputs[n.origin[1]], f) for n, f in edits if n.origin
        }
        return self.flow.with_outputs(op, result, edited)


def _run_with(side: LiveSide, edits: dict[Node, Edit]) -> Values:
    editor = side.recorder(_Editor)
    editor.edits = defaultdict(list)
    for node, edit in edits.items():
        if node.origin:
            editor.edits[node.origin[0]].append((node, edit))
    return side.in_float64(editor).values
