"""Tries the verdicts in order: different, compiler, precision, same."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from edgewise._checks.divergence import patterns, precision, thresholds
from edgewise._checks.divergence.allowances import Allowances
from edgewise._checks.divergence.compiled import smallest_span
from edgewise._checks.divergence.explain import explained
from edgewise._checks.divergence.gaps import gap_of, tolerances
from edgewise._checks.divergence.live import LiveSide
from edgewise._checks.divergence.locate import Locator
from edgewise._checks.divergence.logits import logit_gap
from edgewise._checks.divergence.pairing import Pairing
from edgewise._checks.divergence.pairs import Pair
from edgewise._checks.divergence.randomness import about_unused_randomness, unshared_randomness
from edgewise._checks.divergence.record import Values
from edgewise._checks.divergence.report import DivergenceReport
from edgewise._checks.divergence.rounding import unshared_leaves
from edgewise._checks.divergence.sides import Side, Sides
from edgewise._checks.divergence.unseen import about_unseen
from edgewise._core.dtypes import BFLOAT16, FLOAT32
from edgewise._core.report import Unchecked, listed, percent

_IN_THE_TRACE = (
    "The run in the trace is the one that {}, and a trace cannot be rerun to find the line. Save "
    "the trace where the results are correct, and run the comparison where they are wrong."
)
# Every rank must stop at the same verdict, or some would wait in a collective for the others.
_ON_ANOTHER_RANK = DivergenceReport(
    "undecided",
    unchecked=(Unchecked("the programs", "they differ on another rank. See that rank's report"),),
)


class Judge:
    """Gives the verdict. Each method for a verdict returns None if that verdict does not apply."""

    def __init__(self, sides: Sides) -> None:
        """Each side has run as it is, and in float64."""
        self.sides, pairing = sides, Pairing(sides)
        self.pairs, self.notes, self.unchecked = pairing.pairs, pairing.notes, pairing.unchecked
        self.extra_items = tuple(pairing.extra_items)
        self.natives, self.eps = sides.natives, sides.eps
        self.allowances = Allowances(sides, self.pairs)
        self.exact, self.allowed = self.allowances.exact, self.allowances.allowed
        self.unseen = self.allowances.unseen
        self.notes += [about_unseen(sides, each) for each in self.unseen]
        # The gap of each pair in the programs' own dtypes.
        self.gaps = {pair: pair.gap(self.natives) for pair in self.pairs}

    def report(self) -> DivergenceReport:
        report = _first(self._in_float64, self._of_lengths, self._as_they_run)
        report = DivergenceReport("undecided") if report is None else report
        unchecked = (*report.unchecked, *self.unchecked)
        is_sampled = any(self.allowances.samples)
        logits = report.logits or logit_gap(self.sides, self.pairs, is_sampled, is_any_head=False)
        is_large = logits is not None and logits.largest_change > thresholds.NOTABLE_CHANGE
        if report.verdict == "same" and is_large and self.eps > FLOAT32.eps:
            self.notes.append(
                "Rounding to 16 bits explains this change in the log-probabilities, but the change "
                "may still matter. Large logits lose the most precision, so try running the last "
                "layer in float32."
            )
        notes = (*report.notes, *self.notes)
        return replace(report, unchecked=unchecked, notes=notes, logits=logits)

    @property
    def _worst(self) -> Pair:
        return max(self.pairs, key=self.gaps.__getitem__)

    # Different

    def _in_float64(self) -> DivergenceReport | None:
        sides = self.sides
        if not sides.on_any_rank(bool(self.allowances.differing())):
            return None
        if (report := _first(self._unrepeatable, self._unshared_randomness)) is not None:
            return report
        self.allowances.read_alike()
        if not sides.on_any_rank(bool(self.allowances.differing())):
            return None
        self.allowances.measure()
        differing = self.allowances.differing()
        if guessed := [pair for pair in differing if pair.is_guess]:
            differing = [pair for pair in differing if not pair.is_guess]
            self._leave_guesses(guessed, say_so=not differing)
        if not sides.on_any_rank(bool(differing)):
            return None
        # A wrong value corrupts the gradients too, and a wrong gradient the new weights.
        differing = [pair for pair in differing if pair.role == differing[0].role]
        gap = max((pair.gap(sides.in_float64) for pair in differing), default=0)
        floor = min(gap * thresholds.NEGLIGIBLE_SHARE, FLOAT32.eps, self.eps)
        if sides.on_any_rank(bool(differing) and any(not each.agrees for each in self.unseen)):
            is_here = differing and self.unseen
            return self._of_unseen_side(differing) if is_here else _ON_ANOTHER_RANK
        if self.unseen:
            floor = thresholds.ordinary_gap(FLOAT32.eps)
        locator = Locator(
            sides,
            differing,
            self.allowances.perturbed,
            floor + thresholds.FLOAT64_NOISE / 10,
            self.allowances.samples,
        )
        return self._different(differing, locator) if differing else _ON_ANOTHER_RANK

    def _unshared_randomness(self, compiled: Side | None = None) -> DivergenceReport | None:
        report = unshared_randomness(self.sides, set.union(*self.allowances.samples), compiled)
        if report is None or not self.pairs:
            return report
        return replace(report, gap=gap_of(self._worst, self.natives))

    def _of_unseen_side(self, differing: list[Pair]) -> DivergenceReport:
        worst, in_float64 = max(differing, key=self.gaps.__getitem__), self.sides.in_float64
        errors = (self.allowances.own_error(worst, position) for position in (0, 1))
        in_bfloat16 = max(*errors, self.eps) * BFLOAT16.eps / self.eps
        if not worst.is_exact and self.gaps[worst] <= min(in_bfloat16, thresholds.BLIND):
            reason = (
                "the difference is larger than rounding in its dtype explains. The program that "
                "edgewise cannot see into may compute in 16 bits or in TF32, or may have a small "
                "bug. Run that program in float32 to find out which"
            )
            return self._undecided(worst, reason)
        found = patterns.of_outputs(worst, in_float64, self.allowed[worst])
        advice = (
            "No line is named, because edgewise can follow only one of the programs. If the other "
            "is PyTorch or JAX code, record it with `save_trace`. Otherwise compare earlier "
            "results, such as each layer's output."
        )
        gap = gap_of(worst, self.natives)
        return DivergenceReport("different", gap=gap, patterns=(*found, *self.extra_items, advice))

    def _leave_guesses(self, guessed: list[Pair], say_so: bool) -> None:
        left_out = set(guessed)
        self.pairs[:] = [pair for pair in self.pairs if pair not in left_out]
        reason = (
            "these arrays differ, but may have been paired wrongly. Neither their names nor their "
            "initial values identify them, so they were paired in order. Initialize the weights "
            "randomly, or give them the same names in both programs"
        )
        if say_so:
            self.unchecked.append(Unchecked(listed([pair.name for pair in guessed]), reason))

    def _different(self, differing: list[Pair], locator: Locator) -> DivergenceReport:
        in_float64 = self.sides.in_float64
        real = [
            pair
            for pair in differing
            if pair.gap(in_float64) <= thresholds.UNFAITHFUL * max(self.gaps[pair], self.eps)
        ]
        worst = max(real or differing, key=lambda pair: pair.gap(in_float64))
        if not real:
            reason = (
                "the programs agree in their own dtypes, and diverge only in float64. They may "
                "depend on rounding, or on a custom kernel whose writes to memory edgewise cannot "
                "see"
            )
            return self._undecided(worst, reason)
        if "complex" in worst.outputs(0, in_float64[0])[0].dtype:
            self.notes.append(
                f"Since {worst.name} is complex, this report gives it an extra last axis: index 0 "
                "is the real part, and index 1 the imaginary part."
            )
        report = explained(locator, worst, real, self.allowed[worst])
        return replace(report, patterns=(*report.patterns, *self.extra_items))

    def _of_lengths(self) -> DivergenceReport | None:
        if not self.sides.on_any_rank(bool(self.extra_items)):
            return None
        if (report := _first(self._unrepeatable, self._unshared_randomness)) is not None:
            return report
        if not self.extra_items:
            return _ON_ANOTHER_RANK
        return DivergenceReport("different", patterns=self.extra_items)

    def _undecided(self, pair: Pair, reason: str) -> DivergenceReport:
        unchecked = (Unchecked(pair.name, reason),)
        return DivergenceReport("undecided", gap=gap_of(pair, self.natives), unchecked=unchecked)

    def _unrepeatable(self) -> DivergenceReport | None:
        unchecked, limit = [], thresholds.ordinary_gap(self.sides.eps_as_they_run)
        for position, side in enumerate(self.sides):
            if not self.sides.on_any_rank(not self._was_repeated(position, limit)):
                continue
            again = side.run_again()
            if moved := [
                p.name for p in self.pairs if p.shift(position, side.native, again) > limit
            ]:
                unchecked.append(side.not_repeatable(f"{listed(moved)} of the {side.name}"))
        if self.sides.on_any_rank(bool(unchecked)):
            return DivergenceReport("undecided", unchecked=tuple(unchecked))
        return None

    def _was_repeated(self, position: int, limit: float) -> bool:
        """Whether the run in float64 gave the same results, and so serves as a second run."""
        side, exact = self.sides[position], self.exact[position]
        # Where that run lacks an output, the other run's stands in.
        is_complete = not any(output is exact.get(name) for name, output in side.native.items())
        if not is_complete or side.leaves_changes:
            return False
        # Two runs that are each within half of the limit are within the limit of each other.
        return self._error(position, side.native) <= limit / 2

    # The same in float64

    def _as_they_run(self) -> DivergenceReport | None:
        if not self.pairs:
            return None
        sides, eps = self.sides, self.sides.eps_as_they_run
        far, gap = max(math.sqrt(eps), thresholds.FAR_EPS * eps), self.gaps[self._worst]
        # TF32 is ordinary only in the operations that use it, which takes a closer look.
        if sides.on_any_rank(gap > thresholds.ordinary_gap(self.eps)):
            causes = self._unrepeatable, partial(self._compiler, far), partial(self._precision, far)
            if (report := _first(*causes)) is not None:
                return report
            if sides.about_tf32:
                self.notes.append(f"TF32 can explain this difference. {sides.about_tf32}")
        # What rounding hides in float64, only the values as they run can show.
        blind = [pair for pair in self.pairs if self.allowed[pair] > thresholds.BLIND]
        blind = [pair for pair in blind if self.gaps[pair] > thresholds.BLIND / 2]
        noisy = {pair: None for pair in self.pairs if self._is_noisy_update(pair)}
        left = [pair for pair in self.pairs if self.gaps[pair] > far and pair not in noisy]
        if not left and not blind:
            return self._same(noisy)
        reason = (
            "rounding explains the difference, but the difference is so large that it could also "
            "hide a bug. The program amplifies small errors, or chooses between values that are "
            "almost tied. Compare an earlier "
            f"value{', or run both in float32' if self.eps > FLOAT32.eps else ''}"
        )
        return self._undecided(max(left or blind, key=self.gaps.__getitem__), reason)

    def _is_noisy_update(self, pair: Pair) -> bool:
        """Adam makes a full step of the rounding noise in a gradient that should be zero."""
        if (
            self.gaps[pair] <= thresholds.ordinary_gap(self.eps)
            or self.allowed[pair] > thresholds.WORTH_A_NOTE
        ):
            return False
        own = zip(self.sides, pair.names, strict=True)
        makers = [side.record.makers[name] for side, names in own for name in names]
        are_updates = all(any(node.is_update for node in nodes) for nodes in makers)
        return are_updates and pair.role != "gradient" and not pair.is_exact

    def _error(self, position: int, values: Values) -> float:
        """The largest error in `values` of one side, against the same side in float64."""
        exact = self.exact[position]
        return max((pair.shift(position, exact, values) for pair in self.pairs), default=0)

    def _compiler(self, far: float) -> DivergenceReport | None:
        sides, share, worst = self.sides, thresholds.ACCOUNTS_FOR, self._worst
        eager = [side.run_uncompiled() for side in sides]
        if not all(worst.is_in(i, self.natives[i], own) for i, own in enumerate(eager)):
            eager = self.natives
        gap = self.gaps[worst]
        moved = [worst.shift(i, eager[i], side.native) for i, side in enumerate(sides)]
        position = 1 if moved[1] >= moved[0] else 0
        side, own = sides[position], eager[position]
        # Compiled code rounds in other places, which is no bug while it is about as accurate.
        is_worse = self._error(position, side.native) > share * self._error(position, own)
        # The compiler may choose TF32 for an operation that does without it eagerly.
        is_worse &= not sides.about_tf32 or gap > thresholds.ordinary_gap(sides.eps_as_they_run)
        if not sides.on_any_rank(worst.gap(eager) * share < gap and (gap > far or is_worse)):
            return None
        if side.compiler_changes_draws and (report := self._unshared_randomness(side)) is not None:
            return report
        report = DivergenceReport("compiler", gap=gap_of(worst, self.natives))
        if not isinstance(side, LiveSide):
            return replace(report, notes=(_IN_THE_TRACE.format("changes when it is compiled"),))
        if sides.communicate:
            return report
        span = smallest_span(side, lambda values: worst.shift(position, own, values) * share > gap)
        note = (
            "The difference disappears when the program is compiled in smaller pieces, so no line "
            "is named."
        )
        return replace(report, suspects=span, notes=() if span else (note,))

    def _precision(self, far: float) -> DivergenceReport | None:
        sides, worst = self.sides, self._worst
        gap = gap_of(worst, self.natives)
        least = gap.size / thresholds.ACCOUNTS_FOR
        errors = [worst.shift(i, self.exact[i], side.native) for i, side in enumerate(sides)]
        order = (0, 1) if errors[0] > errors[1] and not sides.communicate else (1, 0)
        for i in order:
            if not sides.on_any_rank(errors[i] > least):
                continue
            if not isinstance(side := sides[i], LiveSide):
                if gap.size > far:
                    self.notes.append(_IN_THE_TRACE.format("loses precision"))
            elif (report := precision.by_lines(side)) is not None:
                return replace(report, gap=gap)
        for i, side in enumerate(sides):
            if not isinstance(side, LiveSide):
                continue

            def diverges(values: Values, i: int = i) -> bool:
                return worst.shift(i, self.exact[i], values) > 2 * least

            may_be = gap.size > far and side.reading.rounded and not sides.communicate
            # A trace is rounded whole, which says nothing about the dtypes that it has.
            may_be = may_be and not sides[1 - i].reading.rounded
            if (
                may_be
                and (report := precision.by_weights(side, sides[1 - i], diverges)) is not None
            ):
                return replace(report, gap=gap)
        return None

    def _why_rounding_hides(self) -> tuple[str, str]:
        """The cause, and any advice."""
        sides = self.sides
        if self.unseen:
            return "The program that edgewise cannot see into cannot run in float64", ""
        if kernels := [item.what for side in sides for item in side.record.kernels]:
            return f"{listed(kernels)} cannot run in float64", ""
        for side, other in (sides[::-1], sides):
            if leaves := [leaf for leaf in unshared_leaves(side, other) if leaf.eps > FLOAT32.eps]:
                names = listed(list(map(patterns.name_of, leaves)))
                return (
                    f"The {side.name} has {names} in {leaves[0].dtype}, with no exact counterpart "
                    "in the other program",
                    " To count that rounding as a difference too, cast both programs to float32.",
                )
        return "Some rounded numbers have no exact counterpart in the other program", ""

    def _same(self, noisy: Collection[Pair]) -> DivergenceReport:
        if noisy:
            self.notes.append(
                "In the programs' own dtypes, the updates of "
                f"{listed([pair.name for pair in noisy])} differ by more than ordinary rounding, "
                "because an optimizer such as Adam amplifies the rounding error of a gradient near "
                "zero. In float64 the updates agree."
            )
        hidden = max((self.allowed[pair] for pair in self.pairs if not pair.is_exact), default=0)
        if hidden > thresholds.WORTH_A_NOTE:
            cause, advice = self._why_rounding_hides()
            # A gap is measured against an element and a typical one together.
            size = percent(2 * min(hidden, thresholds.BLIND))
            self.notes.append(
                f"{cause}. That could hide a bug that changes values by up to {size}.{advice}"
            )
        if summed := [name for p in self.pairs if p.has_checksums for name in p.names[0]]:
            self.notes.append(
                f"The trace has only checksums of {listed(summed)}, so only the checksums were "
                "compared. No tolerance can be derived from a checksum, and it can hide a bug in "
                "elements that are far smaller than the others."
            )
        self.notes += about_unused_randomness(self.sides, set.union(*self.allowances.samples))
        each = tolerances(self.pairs, self.natives, noisy)
        rtol = max((tolerance.rtol for tolerance in each), default=0.0)
        atol = max((tolerance.atol for tolerance in each), default=0.0)
        gap = replace(gap_of(self._worst, self.natives), rtol=rtol, atol=atol)
        return DivergenceReport("same", gap=gap, tolerances=each)


def _first(*tests: Callable[[], DivergenceReport | None]) -> DivergenceReport | None:
    return next((report for test in tests if (report := test()) is not None), None)
