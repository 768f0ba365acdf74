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
from edgewise._checks.divergence.record import Node, Values, leaves_read_by, sources_of
from edgewise._checks.divergence.recorder import ResultsOnly
from edgewise._checks.divergence.report import ModuleGap
from edgewise._checks.divergence.sides import Sides
from edgewise._core.compare import Comparison, norm_of, ratio
from edgewise._core.memory import has_room_on_host, in_units, tolerating_failure
from edgewise._core.ops import WideOp

Edit = Callable[[NDArray[Any]], NDArray[Any]]

_ROUNDING = ("round", "floor", "trunc", "quantize")
# The reference's arrays are kept in float32, and so are the errors that the candidate adds.
_BYTES_KEPT = 8


@dataclass
class Part:
    """A module, or else a weight or a line, with the candidate's arrays that it computes."""

    # The op that the report shows for it.
    start: Node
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
        # The codes of a quantised weight and the mask of a pruned one are whole numbers.
        is_table = node.summary.size > thresholds.PROBES and node.summary.low != node.summary.high
        is_weight = node.is_telling or (is_table and node.is_held)
        return is_weight and not is_shared and node not in frontier.graph.holders
    is_rounded = node.dtype.startswith("float8") or any(word in node.op for word in _ROUNDING)
    is_cut = node.kind == "cast" and "int" in node.dtype and any(p.is_telling for p in node.parents)
    return node.is_kernel or is_rounded or is_cut


class Ranking:
    def __init__(
        self, sides: Sides, frontiers: Sequence[Frontier], pair: Pair, is_logits: bool
    ) -> None:
        """`pair` is the result that the errors are followed to."""
        self.sides, self.frontiers, self.pair, self.is_logits = sides, frontiers, pair, is_logits
        self.counterparts = counterparts(frontiers)
        self._paired = {*self.counterparts, *self.counterparts.values()}
        self.notes: list[str] = []
        self.parts: list[Part] = []
        reference, candidate = sides
        needed = _BYTES_KEPT * sum(node.summary.size for node in self.counterparts)
        if not (isinstance(reference, LiveSide) and isinstance(candidate, LiveSide)):
            self._rank_by_weights("A trace holds no activations")
        elif sides.communicate:
            self._rank_by_weights("The ranks exchange activations")
        elif not has_room_on_host(needed):
            self._rank_by_weights(f"The activations would take {in_units(needed)} on the host")
        else:
            # A program may refuse values that it would never have computed.
            with tolerating_failure():
                self.parts = self._measured(reference, candidate)

    def _rank_by_weights(self, why: str) -> None:
        self.parts = sorted(self._grouped(self._changes_of_weights()), key=lambda x: -x.error)
        sentences = [f"{why}, so the error that each module adds was not measured."]
        if self.modules:
            sentences.append("Own error is here the relative change of a sample of its weights.")
        if not self.worst_nodes:
            sentences.append(
                "The first place where the two differ may not be the one that matters."
            )
        self.notes.append(" ".join(sentences))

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
            if (site := part.start.site)
        )

    @property
    def worst_nodes(self) -> list[list[Node]] | None:
        """For each side, unless the first module that differs is about as bad."""
        if not self.modules:
            return None
        worst, first = self.parts[0], min(self.parts, key=lambda part: part.nodes[0].index)
        if (first.share or 0 if worst.share else first.error) * thresholds.STANDS_OUT > worst.size:
            return None
        counterpart = self.counterparts.get(worst.start)
        return [[counterpart] if counterpart else [], [worst.start]]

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
            if not self._causes(1, node) and not self._causes(0, counterpart):
                continue
            operands = sources_of(counterpart), sources_of(node)
            shapes = [[source.shape for source in own] for own in operands]
            is_plain = all(
                x.is_leaf or x.is_move or x is counterpart for x in self._region(counterpart)
            )
            if node.op != counterpart.op or shapes[0] != shapes[1] or not is_plain:
                # Weights that were folded, merged or packed cannot be compared one by one.
                return {}
            for weight, version in zip(*operands, strict=True):
                if weight.is_leaf and not version.is_telling and weight.is_telling:
                    return {}
                due = weight.summary.placed
                error = ratio(norm_of(version.summary.placed - due), norm_of(due) or math.inf)
                if weight.is_leaf and error > errors.get(node, thresholds.LEAST_ADDED_ERROR):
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

    def _names_of_causes(self, position: int, node: Node) -> tuple[str, ...]:
        return tuple(sorted(leaf.name for leaf in self._causes(position, node) if leaf.name))

    def _start_of(self, node: Node) -> Node:
        """It, unless its error may come from an earlier layer that has no counterpart."""
        own = node.site.module if node.site else ""
        layers = (x for x in self._region(node) if x.is_product or "attention" in x.op)
        earlier = [x for x in layers if x.site and not f"{x.site.module}.".startswith(f"{own}.")]
        return min(earlier, key=lambda x: x.index, default=node) if own else node

    def _grouped(self, errors: dict[Node, float]) -> list[Part]:
        groups: dict[object, Part] = {}
        for node in sorted(errors, key=lambda node: node.index):
            names = self._names_of_causes(1, node) or self._names_of_causes(
                0, self.counterparts[node]
            )
            if (start := self._start_of(node)) is not node:
                names = ()
            key = start.site and (names or start.site.lines[0], start.site.module, start.site.steps)
            part = groups.setdefault(key, Part(start, names))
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
