"""Applies the verdicts on custom rules to the survey of the function that calls them.

A wrong rule corrupts every array behind it, and there its error is mixed with correct terms. So
a few of those arrays are measured, to confirm that the error reaches them, and the rest set aside.
"""

from functools import cached_property

from edgewise._checks.grad.glance import is_plainly_off
from edgewise._checks.grad.isolation import IsolatedRules, WrongRule
from edgewise._checks.grad.stairs import LOST_AMONG_JUMPS
from edgewise._checks.grad.survey import LOCATED
from edgewise._checks.grad.vectors import Leaf
from edgewise._core.location import short_place


class Rules:
    """Decides which of a survey's mismatches the custom rules explain."""

    def __init__(self, isolated: IsolatedRules) -> None:
        self.isolated, self.survey = isolated, isolated.survey
        self._has_measured = False

    def look_first(self) -> None:
        """A few runs tell that a model is plainly wrong, where a search takes a hundred."""
        survey = self.survey
        is_model = self.isolated.check is not None and len(survey.inputs.leaves) > LOCATED
        if not is_model or not self.isolated.subject.custom_rules():
            return
        directions = survey.group_directions()
        if any(is_plainly_off(survey.inputs, survey.autodiffs[0], each) for each in directions):
            self.explain()

    def explain(self) -> None:
        """Takes the arrays behind a wrong rule out of the search."""
        if self.is_searched_in_full:
            return
        survey = self.survey
        if not self._has_measured:
            self._has_measured = True
            for wrong in self.isolated.wrong:
                for leaf in filter(survey.is_open, wrong.nearest):
                    survey.add_expected_error(leaf)
        survey.set_aside |= self.explained - survey.wrong

    def excuse_rounding_kernels(self) -> None:
        """Between a kernel's jumps, an array behind it shows only its other paths' derivative."""
        survey = self.survey
        behind_wrong_rules = {leaf for wrong in self.confirmed for leaf in wrong.behind}
        has_jumps = self.isolated.has_jumps or LOST_AMONG_JUMPS in survey.doubts.values()
        if survey.wrong and has_jumps:
            operands = [x for call in self.isolated.calls for x in call.operands.values()]
            behind = {leaf for operand in operands for leaf in operand.behind}
            for leaf in (survey.wrong & behind) - behind_wrong_rules:
                survey.withdraw(leaf, LOST_AMONG_JUMPS)

    def excuse_built_in_rounding(self) -> None:
        """If each rule is right by itself, the digits were lost in a built-in operation."""
        survey = self.survey
        blamed = survey.wrong & survey.unstable.keys()
        if blamed and self.isolated.all_pass:
            for leaf in blamed:
                survey.withdraw(leaf, survey.unstable[leaf])

    @cached_property
    def is_searched_in_full(self) -> bool:
        """A function of a few arrays is little more than its rule, so each gets its own pattern."""
        arrays = len(self.survey.inputs.leaves)
        if arrays <= LOCATED or not self.isolated.wrong:
            return True
        return any(arrays <= len(w.call.operands) for w in self.isolated.wrong)

    @property
    def confirmed(self) -> list[WrongRule]:
        """A rule may be wrong only for changes of its operands that the function never makes."""
        if not (found := self.survey.wrong):
            return []
        return [wrong for wrong in self.isolated.wrong if found & set(wrong.nearest)]

    @property
    def explained(self) -> set[Leaf]:
        """The arrays that need no search."""
        if not self.confirmed or self.is_searched_in_full:
            return set()
        return {leaf for wrong in self.confirmed for leaf in wrong.behind}

    def why_set_aside(self, leaf: Leaf) -> str:
        doubts = self.survey.doubts
        cause = next(x for x in (*self.confirmed, *self.isolated.wrong) if leaf in x.behind)
        if cause not in self.confirmed:
            # What was measured behind it has since turned out to have another cause.
            reasons = (doubts[near] for near in cause.nearest if near in doubts)
            return next(
                reasons, "its gradient passes through a custom rule that could not be verified"
            )
        return (
            f"the gradient passes through the wrong rule at {short_place(cause.call.rule)}. "
            "Fix that rule, or remove it if it is wrong on purpose, and check again"
        )
