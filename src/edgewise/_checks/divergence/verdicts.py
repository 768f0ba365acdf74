"""Tries the verdicts in order: different, compiler, precision, same."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller

import numpy as np

from edgewise._checks.divergence import patterns, precision, thresholds
from edgewise._checks.divergence.compiled import smallest_span
from edgewise._checks.divergence.frontier import ancestors
from edgewise._checks.divergence.locate import Parting, interleaved, suspects_at
from edgewise._checks.divergence.pairs import Pair, Pairing, listed
from edgewise._checks.divergence.record import Reading, Recorder
from edgewise._checks.divergence.report import DivergenceReport, Gap, Suspect
from edgewise._checks.divergence.rounding import common_reading, shaken_run
from edgewise._checks.divergence.sides import Record, Side, Sides, Values
from edgewise._core.dtypes import FLOAT32
from edgewise._core.report import Unchecked

_OP_BY_OP = methodcaller("run")


class Comparison:
    def __init__(self, sides: Sides) -> None:
        """Each side has run as it is, and in float64."""
        self.sides, self.pairing = sides, Pairing(sides)
        self.pairs, self.notes = self.pairing.pairs, self.pairing.notes
        self.natives = [side.native for side in sides]
        # In float64, before any weight was rounded to match the other side.
        self.exact = self.wide
        # For each pair: the gap in float64 that rounding explains.
        self.allowed = [self._always_allowed(pair) for pair in self.pairs]
        self.shaken: list[Record] = []

    @property
    def wide(self) -> list[Values]:
        return [side.record.values for side in self.sides]

    def report(self) -> DivergenceReport:
        report = self._in_float64()
        report = self._as_they_run() if report is None else report
        unchecked = (*report.unchecked, *self.pairing.unchecked)
        return replace(report, unchecked=unchecked, notes=(*report.notes, *self.notes))

    def _always_allowed(self, pair: Pair) -> float:
        values = [own[n] for own, names in zip(self.wide, pair.names, strict=True) for n in names]
        eps = (
            min(self.sides.eps, FLOAT32.eps) if all(v.is_array for v in values) else self.sides.eps
        )
        return 0 if pair.is_whole else thresholds.ALWAYS_AGREE_EPS * eps + thresholds.FLOAT64_NOISE

    def _differing(self, values: Sequence[Values], times: float = 1) -> list[Pair]:
        pairs = zip(self.pairs, self.allowed, strict=True)
        return [pair for pair, allowed in pairs if pair.gap(values) > times * allowed]

    def _largest(self, values: Sequence[Values]) -> float:
        return max((pair.gap(values) for pair in self.pairs if not pair.is_whole), default=0)

    # Different

    def _in_float64(self) -> DivergenceReport | None:
        sides = self.sides
        if not sides.on_any_rank(bool(self._differing(self.wide))):
            return None
        if (report := _first(self._unrepeatable, self._draws)) is not None:
            return report
        self._read_alike()
        if not sides.on_any_rank(bool(self._differing(self.wide))):
            return None
        self._allow_for_rounding()
        differing = self._differing(self.wide)
        if not sides.on_any_rank(bool(differing)):
            return None
        # A wrong value spoils the gradients too, and a wrong gradient the new weights.
        differing = [pair for pair in differing if pair.role == differing[0].role]
        gap = max((pair.gap(self.wide) for pair in differing), default=0)
        floor = min(gap * thresholds.NEGLIGIBLE_SHARE, FLOAT32.eps, sides.eps)
        parting = Parting(sides, differing, self.shaken, floor + thresholds.FLOAT64_NOISE / 10)
        return self._different(differing, parting) if differing else None

    def _different(self, differing: list[Pair], parting: Parting) -> DivergenceReport:
        worst = max(differing, key=lambda pair: pair.gap(self.wide))
        gap, allowed = _gap(worst, self.wide), self.allowed[self.pairs.index(worst)]
        if gap.size > thresholds.UNFAITHFUL * max(worst.gap(self.natives), self.sides.eps):
            reason = (
                "the two agree as they run, and part only in float64. They may rely on rounding, "
                "or on a kernel that writes to memory where no op is seen"
            )
            return DivergenceReport(
                "undecided",
                gap=_gap(worst, self.natives),
                unchecked=(Unchecked(worst.name, reason),),
            )
        found = [*parting.plain_causes()] or [
            *parting.mends(lambda values: not self._differing(values, 2))
        ]
        found += filter(None, [patterns.of_outputs(worst, *worst.both(self.wide), allowed)])
        return DivergenceReport("different", parting.suspects, parting.agreed, gap, tuple(found))

    def _unrepeatable(self) -> DivergenceReport | None:
        unchecked = []
        for position, side in enumerate(self.sides):
            again, limit = side.run(), _ordinary(self.sides.eps_as_they_run)
            moved = [p for p in self.pairs if p.shift(position, side.native, again) > limit]
            # Such as a timer.
            for pair in [
                p
                for p in moved
                if p.role == "state" and not any(side.native[n].is_array for n in p.names[position])
            ]:
                self.notes.append(f"{pair.name} changes from run to run, and is not compared.")
                del self.allowed[self.pairs.index(pair)]
                self.pairs.remove(pair)
                moved.remove(pair)
            if moved:
                reason = f"two runs of the {side.name} differ. {side.journal.gpu.why_runs_differ}"
                unchecked.append(Unchecked(listed([pair.name for pair in moved]), reason))
        if self.sides.on_any_rank(bool(unchecked)):
            return DivergenceReport("undecided", unchecked=tuple(unchecked))
        return None

    def _draws(self, only_on: Side | None = None) -> DivergenceReport | None:
        """For draws that reach an output, and that the other side does not make too."""
        made = [[node for node in side.record.nodes if node.is_draw] for side in self.sides]
        suspects, unchecked = list[list[Suspect]](), []
        for side, own, others in zip(self.sides, made, made[::-1], strict=True):
            repeated = {node.summary.key for node in others if side is not only_on}
            # The numbers of a draw, or its mask, and not what dropout makes of its input.
            shared = {
                node.origin and node.origin[0] for node in own if node.summary.key in repeated
            }
            reaching = ancestors(node for nodes in side.record.makers.values() for node in nodes)
            alone = [n for n in own if n in reaching and n.origin and n.origin[0] not in shared]
            suspects.append(
                suspects_at(
                    side.name,
                    [
                        n
                        for n in alone
                        if n.summary.peak
                        and (n.summary.size == 1 or n.summary.low != n.summary.high)
                    ],
                )
            )
            for first in suspects[-1][:1]:
                reason = (
                    f"the {side.name} draws random numbers that the other side cannot repeat. "
                    "Switch dropout off, or pass the same draws to both. The same seed is not "
                    "enough: another device, compiled code and fused attention each draw their own"
                )
                unchecked.append(Unchecked(f"`{first.op}` on line {first.lineno}", reason))
        if not self.sides.on_any_rank(bool(unchecked)):
            return None
        return DivergenceReport("undecided", interleaved(*suspects), unchecked=tuple(unchecked))

    def _read_alike(self) -> None:
        sides = self.sides
        readings = [common_reading(*sides), common_reading(*sides[::-1])]
        for side, reading in zip(sides, readings, strict=True):
            if sides.on_any_rank(reading != Reading()):
                side.reading = reading
                side.record = side.in_float64(side.recorder(Recorder))

    def _allow_for_rounding(self) -> None:
        sides, always = self.sides, list(self.allowed)
        for seed in range(thresholds.MOST_TRIALS):
            shaken = [shaken_run(*sides, seed), shaken_run(*sides[::-1], seed)]
            self.shaken = self.shaken or shaken
            for k, pair in enumerate(self.pairs):
                moved = sum(pair.shift(i, self.wide[i], run.values) for i, run in enumerate(shaken))
                self.allowed[k] = max(self.allowed[k], always[k] + thresholds.RESULT_MARGIN * moved)
            is_doubtful = self._differing(self.wide) and not self._differing(
                self.wide, thresholds.DOUBTFUL
            )
            if not sides.on_any_rank(bool(is_doubtful)):
                break

    # The same in float64

    def _as_they_run(self) -> DivergenceReport:
        sides, eps = self.sides, self.sides.eps_as_they_run
        gap, far = self._largest(self.natives), max(math.sqrt(eps), thresholds.FAR_EPS * eps)
        flips = [pair for pair in self.pairs if pair.is_whole and pair.gap(self.natives)]
        # TF32 is ordinary only in the operations that use it, which takes a closer look.
        if not sides.on_any_rank(gap > _ordinary(sides.eps) or bool(flips)):
            return self._same()
        causes = self._unrepeatable, partial(self._compiler, far), partial(self._precision, far)
        if (report := _first(*causes)) is not None:
            return report
        worst = max(self.pairs, key=lambda pair: pair.gap(self.natives))
        if sides.about_tf32:
            self.notes.append(f"TF32 can explain this gap. {sides.about_tf32}")
        if self._largest(self.natives) <= far and not flips:
            return self._same()
        reason = (
            "rounding explains the gap, but it is too large to tell whether there is a fault too. "
            "The program magnifies small errors, or makes a close choice: compare an earlier value"
        )
        unchecked = Unchecked(worst.name, reason)
        return DivergenceReport("undecided", gap=_gap(worst, self.natives), unchecked=(unchecked,))

    def _error(self, position: int, values: Values) -> float:
        """Of one side, against itself in float64."""
        return max(pair.shift(position, self.exact[position], values) for pair in self.pairs)

    def _compiler(self, far: float) -> DivergenceReport | None:
        sides, share = self.sides, thresholds.ACCOUNTS_FOR
        eager = [side.run(_OP_BY_OP) if side.journal.is_compiled else side.native for side in sides]
        worst = max(self.pairs, key=lambda pair: pair.gap(self.natives))
        gap = worst.gap(self.natives)
        moved = [worst.shift(i, eager[i], side.native) for i, side in enumerate(sides)]
        position = int(moved[1] >= moved[0])
        side, own = sides[position], eager[position]
        # Compiled code rounds in other places, which is no fault while it is about as exact.
        is_worse = self._error(position, side.native) > share * self._error(position, own)
        # The compiler may choose TF32 for an operation that does without it eagerly.
        is_worse &= not sides.about_tf32 or gap > _ordinary(sides.eps_as_they_run)
        if not sides.on_any_rank(worst.gap(eager) * share < gap and (gap > far or is_worse)):
            return None
        if side.backend.compiler_changes_draws and (report := self._draws(side)) is not None:
            return report
        report = DivergenceReport("compiler", gap=_gap(worst, self.natives))
        if sides.communicate:
            return report
        span = smallest_span(side, lambda values: worst.shift(position, own, values) * share > gap)
        note = "The gap is gone once the compiled program is cut into parts, so no line is named."
        return replace(report, suspects=span, notes=() if span else (note,))

    def _precision(self, far: float) -> DivergenceReport | None:
        sides, worst = self.sides, max(self.pairs, key=lambda pair: pair.gap(self.natives))
        gap = _gap(worst, self.natives)
        least = gap.size / thresholds.ACCOUNTS_FOR
        errors = [worst.shift(i, self.exact[i], side.native) for i, side in enumerate(sides)]
        order = (0, 1) if errors[0] > errors[1] and not sides.communicate else (1, 0)
        for i in order:
            is_off = sides.on_any_rank(errors[i] > least)
            if is_off and (report := precision.by_lines(sides[i])) is not None:
                return replace(report, gap=gap)
        for i, side in enumerate(sides):

            def parts(values: Values, i: int = i) -> bool:
                return worst.shift(i, self.exact[i], values) > 2 * least

            may_be = gap.size > far and side.reading.rounded and not sides.communicate
            if may_be and (report := precision.by_weights(side, sides[1 - i], parts)) is not None:
                return replace(report, gap=gap)
        return None

    def _same(self) -> DivergenceReport:
        worst = max(self.pairs, key=lambda pair: pair.gap(self.natives))
        gap = _gap(worst, self.natives)
        if (hidden := max(self.allowed)) > thresholds.WORTH_A_NOTE:
            kernels = [item.what for side in self.sides for item in side.record.kernels]
            cause = (
                f"{listed(kernels)} cannot run in float64"
                if kernels
                else "Some rounded numbers have no exact counterpart on the other side"
            )
            self.notes.append(f"{cause}. That could hide a fault with a gap of up to {hidden:.1g}.")
        # |a - b| <= gap * (max(|a|, |b|) + scale), which has the form of `allclose`.
        rtol = _rounded_up(2 * gap.size)
        atol = _rounded_up(2 * max(pair.gap(self.natives) * pair.scale for pair in self.pairs))
        return DivergenceReport("same", gap=replace(gap, rtol=rtol, atol=atol))


def _ordinary(eps: float) -> float:
    """The gap that needs no explanation, as the two run."""
    is_half = eps > FLOAT32.eps
    return eps * (thresholds.ORDINARY_EPS_IN_16_BITS if is_half else thresholds.ORDINARY_EPS)


def _first(*tests: Callable[[], DivergenceReport | None]) -> DivergenceReport | None:
    return next((report for test in tests if (report := test()) is not None), None)


def _gap(pair: Pair, values: Sequence[Values]) -> Gap:
    first, second = pair.both(values)
    if not first.size:
        return Gap(output=pair.name, size=0.0, index=(), reference=0.0, candidate=0.0)
    gaps = pair.gaps(first, second)
    index = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    ends = {"reference": float(first[index]), "candidate": float(second[index])}
    return Gap(output=pair.name, size=float(gaps[index]), index=index, **ends)


def _rounded_up(value: float) -> float:
    """To one digit."""
    if not value:
        return 0.0
    exponent = math.floor(math.log10(value))
    return float(f"{math.ceil(value / 10**exponent)}e{exponent}")
