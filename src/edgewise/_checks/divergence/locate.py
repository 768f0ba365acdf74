"""For two programs that differ in float64: where they part, and how."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product, zip_longest

from edgewise._checks.divergence import patterns, thresholds
from edgewise._checks.divergence.frontier import Frontier
from edgewise._checks.divergence.pairs import Pair
from edgewise._checks.divergence.record import Node
from edgewise._checks.divergence.report import Suspect
from edgewise._checks.divergence.sides import Name, Record, Sides
from edgewise._checks.divergence.twins import Graph, Search
from edgewise._core.location import Location, Site

_VALUES_SHOWN = 3


def suspect_at(side: Name, site: Site) -> Suspect:
    line, *callers = site.lines
    return Suspect(
        side=side,
        filename=line.filename,
        lineno=line.lineno,
        op=site.op,
        callers=tuple(callers),
        module=site.module,
        steps=site.steps,
    )


def suspects_at(side: Name, nodes: Sequence[Node]) -> list[Suspect]:
    """One for each line."""
    found: dict[Location, Suspect] = {}
    for node in nodes:
        if node.site and node.site.lines[0] not in found:
            largest = node.summary.probes[: min(_VALUES_SHOWN, node.summary.size)]
            found[node.site.lines[0]] = replace(
                suspect_at(side, node.site),
                shape=node.shape,
                values=tuple(largest.tolist()),
                constants=_constants_on_line(node, nodes),
            )
    return list(found.values())[: thresholds.MOST_SUSPECTS]


def _constants_on_line(first: Node, nodes: Sequence[Node]) -> tuple[float, ...]:
    """Such as an epsilon, which a layer's default may set without a word in the source."""
    lines = first.site.lines if first.site else ()
    same = (node for node in nodes if node.site and node.site.lines == lines)
    return tuple(dict.fromkeys(x for node in same for x in node.constants.values()))[:_VALUES_SHOWN]


def interleaved(reference: Sequence[Suspect], candidate: Sequence[Suspect]) -> tuple[Suspect, ...]:
    return tuple(s for pair in zip_longest(candidate, reference) for s in pair if s)


class Parting:
    def __init__(
        self, sides: Sides, differing: list[Pair], shaken: Sequence[Record], floor: float
    ) -> None:
        self.sides = sides
        self.graphs = [Graph(side, run, floor) for side, run in zip(sides, shaken, strict=True)]
        self.frontiers = [
            Frontier(
                graph,
                [n for p in differing for name in p.names[i] for n in side.record.makers[name]],
            )
            for i, (side, graph) in enumerate(zip(sides, self.graphs, strict=True))
        ]
        for graph, other in (self.graphs, self.graphs[::-1]):
            graph.find_twins(other)
        if sides.on_any_rank(not self._part_in_whole_arrays()):
            self._search_for_pieces()
        self.nodes = [own.suspects(other) for own, other in (self.frontiers, self.frontiers[::-1])]

    def _part_in_whole_arrays(self) -> bool:
        """Whether the frontiers lead straight to two versions of one array that disagree.

        They are then no harmless other way to the same end, and no later piece could clear them.
        """
        own, other = self.graphs
        arrays = product(*(frontier.whole_arrays() for frontier in self.frontiers))
        return any(own.is_near_miss(first, other, second) for first, second in arrays)

    def _search_for_pieces(self) -> None:
        pieces = [frontier.pieces() for frontier in self.frontiers]
        for i, side in enumerate(self.sides):
            side.in_float64(
                side.recorder(Search).prepare(self.graphs[i], self.graphs[1 - i], pieces[1 - i])
            )

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        pairs = zip(self.sides, self.nodes, strict=True)
        return interleaved(*(suspects_at(side.name, nodes) for side, nodes in pairs))

    @property
    def agreed(self) -> tuple[Suspect, ...]:
        """The nearest array behind a first suspect that an op computed on both sides."""
        # Of a piece and the array that holds it, only the piece knows of the other.
        for i in sorted((1, 0), key=lambda i: not self.graphs[i].within):
            behind = (
                x for node in self.nodes[i][:1] for x in self.frontiers[i].agreed_before(node)
            )
            for before, others in behind:
                if before not in self.graphs[i].twins:
                    # A broadcast holds the right numbers too, among the wrong ones.
                    others = [node for node in others if node in self.frontiers[1 - i].holders]
                if computed := [node for node in others if node.site and not node.is_move]:
                    shared = replace(computed[-1], summary=before.summary)
                    reference, candidate = (shared, before) if i else (before, shared)
                    return *suspects_at("reference", [reference]), *suspects_at(
                        "candidate", [candidate]
                    )
        return ()

    def causes(self) -> Iterator[str]:
        yield from patterns.of_broadcasts(self.frontiers, self.nodes)
        yield from patterns.of_weights(self.frontiers, self.nodes)
