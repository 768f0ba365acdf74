"""Finds the random numbers that reach an output, and that only one side draws."""

from edgewise._checks.divergence.frontier import ancestors
from edgewise._checks.divergence.locate import interleaved, suspects_at
from edgewise._checks.divergence.record import Node
from edgewise._checks.divergence.report import DivergenceReport, Suspect
from edgewise._checks.divergence.sides import Side, Sides
from edgewise._core.report import Unchecked


def unshared_draws(sides: Sides, compiled: Side | None = None) -> DivergenceReport | None:
    """The draws of a `compiled` side are its own, even if op by op the other side makes them."""
    made = [[node for node in side.record.nodes if node.is_draw] for side in sides]
    suspects, unchecked = list[list[Suspect]](), []
    for side, own, others in zip(sides, made, made[::-1], strict=True):
        repeated = {node.summary.key for node in others if side is not compiled}
        # The numbers of a draw, or its mask, and not what dropout makes of its input.
        shared = {node.origin and node.origin[0] for node in own if node.summary.key in repeated}
        reaching = ancestors(node for nodes in side.record.makers.values() for node in nodes)
        alone = [n for n in own if n in reaching and n.origin and n.origin[0] not in shared]
        suspects.append(suspects_at(side.name, list(filter(_varies, alone))))
        for first in suspects[-1][:1]:
            reason = (
                f"the {side.name} draws random numbers that the other side cannot repeat. "
                "Switch dropout off, or pass the same draws to both. The same seed is not "
                "enough: another device, compiled code and fused attention each draw their own"
            )
            unchecked.append(Unchecked(f"`{first.op}` on line {first.lineno}", reason))
    if not sides.on_any_rank(bool(unchecked)):
        return None
    return DivergenceReport("undecided", interleaved(*suspects), unchecked=tuple(unchecked))


def _varies(node: Node) -> bool:
    """False for the mask of a dropout that keeps everything."""
    summary = node.summary
    return bool(summary.peak) and (summary.size == 1 or summary.low != summary.high)
