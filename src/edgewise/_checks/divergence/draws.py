"""Finds the random numbers that reach an output, and that the other side does not have."""

import re
from collections.abc import Collection, Iterator

from edgewise._checks.divergence.findings import Suspect
from edgewise._checks.divergence.record import Node, ancestors
from edgewise._checks.divergence.report import DivergenceReport
from edgewise._checks.divergence.sides import Side, Sides
from edgewise._checks.divergence.suspects import interleaved, suspects_at
from edgewise._core.dtypes import FLOAT32
from edgewise._core.location import short_place
from edgewise._core.report import Unchecked

_MAY_BE_DROPOUT = re.compile("bernoulli|dropout|attention|rnn")
_SET_THE_SEED = (
    "If they decide samples that the other side scores, set the seed inside the function, so that "
    "each call samples the same ones, and score those. Otherwise pass the same draws to both"
)
_IN_16_BITS = (
    ". If you have done that, 16 bits may be the cause, since float64 then sorts tied logits "
    "another way and gives other continuous samples: compare in float32"
)
_SEEDS = (
    "The same seed is not enough: another device, compiled code and fused attention each draw "
    "their own"
)


def unshared_draws(
    sides: Sides, handed_over: Collection[Node], compiled: Side | None = None
) -> DivergenceReport | None:
    """The draws of a `compiled` side are its own, even if op by op the other side makes them."""
    made = [[node for node in side.record.nodes if node.drawn_by] for side in sides]
    suspects, unchecked = list[list[Suspect]](), []
    for side, own, others in zip(sides, made, made[::-1], strict=True):
        repeated = {node.summary.key for node in others}
        known = (node for node in own if node.summary.key in repeated or node in handed_over)
        # The numbers of a draw, or its mask, and not what dropout makes of its input.
        shared = {node.origin and node.origin[0] for node in known if side is not compiled}
        reaching = ancestors(node for nodes in side.record.makers.values() for node in nodes)
        alone = [n for n in own if n in reaching and n.origin and n.origin[0] not in shared]
        alone = list(filter(_varies, alone))
        suspects.append(suspects_at(side.name, alone))
        for first in suspects[-1][:1]:
            advice = _advice(alone[0], do_both_draw=bool(others))
            is_narrow = side.record.precision.eps > FLOAT32.eps
            advice += _IN_16_BITS if is_narrow and advice == _SET_THE_SEED else ""
            reason = f"the {side.name} draws random numbers that the other side lacks. {advice}"
            unchecked.append(Unchecked(f"`{first.op}` on line {first.lineno}", reason))
    if not sides.on_any_rank(bool(unchecked)):
        return None
    return DivergenceReport("undecided", interleaved(*suspects), unchecked=tuple(unchecked))


def about_idle_draws(sides: Sides, handed_over: Collection[Node]) -> Iterator[str]:
    """For two that agree. A layer that is dropped at random may have been kept this time."""
    for side, other in (sides, sides[::-1]):
        draws = [node for node in side.record.nodes if node.drawn_by and _varies(node)]
        if not any(node.drawn_by for node in other.record.nodes):
            for site in [x.site for x in draws if x not in handed_over and x.site][:1]:
                yield (
                    f"Only the {side.name} draws random numbers, at {short_place(site.lines[0])}. "
                    "They made no difference in this call, but may in another."
                )


def _advice(draw: Node, do_both_draw: bool) -> str:
    if _MAY_BE_DROPOUT.search(draw.drawn_by):
        advice = "If that is dropout, switch it off. Otherwise pass the same draws to both"
    elif do_both_draw:
        advice = "Draw them once, and pass them to both"
    else:
        advice = _SET_THE_SEED
    return f"{advice}. {_SEEDS}" if do_both_draw else advice


def _varies(node: Node) -> bool:
    """False for the mask of a dropout that keeps everything. Equal tokens are still random."""
    summary = node.summary
    is_uniform = not summary.peak or (summary.size > 1 and summary.low == summary.high)
    return node.kind == "decide" or not is_uniform
