"""What the diagnostics owe to every stack: no false alarm, the planted bug, and no harm."""

import re
from pathlib import Path

import pytest
import torch

from edgewise import (
    find_nonfinite,
    find_perturbation,
    find_precision_loss,
    find_promotions,
)
from tests.cases.casebook import marked_lines
from tests.core.diagnostics import assert_ok
from tests.frameworks import check
from tests.stacks import bugs
from tests.stacks.states import assert_same_bits, bits, differences, has_nan, left_as_it_was


def place(finding):
    return (finding.filename, finding.lineno)


def assert_right(report):
    assert report.ok, str(report)
    assert report.checked, str(report)
    assert (report.resolution or 0) < 1, str(report)


def assert_born_in(report, bug, phase="forward"):
    assert report.origin is not None, str(report)
    assert [place(report.origin)] == marked_lines(bug), str(report)
    assert phase in (None, report.origin.phase), str(report)
    assert not report.only_when_compiled, str(report)
    assert not report.ok


def assert_wrong_in(report, upstream, checks_rules_alone=True):
    """The rule is named, and of the model only the weights whose path matches `upstream`."""
    assert report.verdict == "wrong", str(report)
    assert bugs.__file__ in [rule.filename for rule in report.rules], str(report)
    wrong_rules = [bugs.__file__] if checks_rules_alone else []
    assert [rule.filename for rule in report.wrong_rules] == wrong_rules, str(report)
    paths = [m.path for m in report.mismatches if m.argnum in (0, None)]
    assert paths, str(report)
    assert all(re.search(upstream, path) for path in paths), str(report)


def assert_promotes_only_in(report, packages):
    """Some releases mix dtypes on purpose in ways that cannot be told from an accident."""
    assert not report.unchecked, str(report)
    assert all(set(packages) & set(Path(p.filename).parts) for p in report.promotions), str(report)
    assert report.ok == (not report.promotions)


def assert_upcast(report):
    """Returns the finding on the planted line."""
    found = [p for p in report.promotions if [place(p)] == marked_lines(bugs.upcast)]
    assert len(found) == 1, str(report)
    assert (found[0].before, found[0].after) in [
        ("bfloat16", "float32"),
        ("bfloat16", "float64"),
        ("float32", "float64"),
    ]
    return found[0]


def report_on(error):
    """The report that `find_nonfinite` attached to an exception of `fn`."""
    assert str(error.report) in "\n".join(error.__notes__)
    return error.report


class Run:
    """A training run. A subclass is built from the bug to plant, and has three methods.

    `step()` and `forward()` each give a function and its arguments: a whole training step, and a
    forward pass whose first argument is the model. `state()` gives all that training changes.
    """

    # A pattern for the path of each weight that comes before the bug.
    upstream = "first"
    # Whether `find_nonfinite` may take the gradient of the forward pass itself.
    takes_grad = True
    # Whether `check_grad` checks a custom rule by itself. If not, it only lists the rule.
    checks_rules_alone = True

    def train(self):
        fn, *args = self.step()
        return fn(*args)

    def diagnose(self, diagnostic, call, **options):
        with left_as_it_was(self.state):
            return diagnostic(*call, **options)


def _start(build, bug):
    torch.manual_seed(0)
    return build(bug)


def _train_around(build, pause):
    run = _start(build, bugs.no_bug)
    run.train()
    pause(run)
    halfway = bits(run.state())
    results = [run.train() for _ in range(3)]
    assert differences(halfway, bits(run.state())), "training changes nothing"
    assert not has_nan(run.state())
    return bits([results, run.state()])


def assert_training_is_unchanged(build, pause):
    assert_same_bits(_train_around(build, lambda run: None), _train_around(build, pause))


def a_healthy_step_is_ok_and_leaves_the_run_unchanged(build):
    def pause(run):
        assert_ok(run.diagnose(find_nonfinite, run.step()))
        if run.takes_grad:
            assert_ok(run.diagnose(find_nonfinite, run.forward(), grad=True))
        assert_ok(run.diagnose(find_promotions, run.step()))

    assert_training_is_unchanged(build, pause)


def a_correct_gradient_passes_and_leaves_the_run_unchanged(build):
    assert_training_is_unchanged(
        build, lambda run: assert_right(run.diagnose(check, run.forward()))
    )


def _assert_traced(build, bug, phase):
    plain = _start(build, bug)
    plain.train()
    assert has_nan(plain.state()), "the bug makes no NaN"

    run = _start(build, bug)
    assert_born_in(run.diagnose(find_nonfinite, run.step()), bug, phase)
    return run


def a_nan_in_the_forward_pass_is_traced_to_its_line(build):
    # In a whole step it also comes by way of the gradient, so either phase is true.
    run = _assert_traced(build, bugs.nan_in_forward, phase=None)
    if run.takes_grad:
        report = run.diagnose(find_nonfinite, run.forward())
        assert_born_in(report, bugs.nan_in_forward, "forward")


def a_nan_in_the_backward_pass_is_traced_to_its_line(build):
    run = _assert_traced(build, bugs.nan_in_backward, "backward")
    if run.takes_grad:
        report = run.diagnose(find_nonfinite, run.forward(), grad=True)
        assert_born_in(report, bugs.nan_in_backward, "backward")


def a_wrong_rule_is_named_with_the_weights_before_it(build):
    run = _start(build, bugs.wrong_gradient)
    assert_wrong_in(run.diagnose(check, run.forward()), run.upstream, run.checks_rules_alone)


def an_upcast_is_named(build):
    run = _start(build, bugs.upcast)
    assert_upcast(run.diagnose(find_promotions, run.step()))


def a_healthy_step_loses_no_digits_and_leaves_the_run_unchanged(build):
    def pause(run):
        assert_ok(run.diagnose(find_precision_loss, run.step()))

    assert_training_is_unchanged(build, pause)


def a_line_that_loses_digits_is_named(build):
    run = _start(build, bugs.lost_digits)
    report = run.diagnose(find_precision_loss, run.forward())
    assert [place(c) for c in report.culprits] == marked_lines(bugs.lost_digits), str(report)


def a_step_without_prints_is_unperturbed_and_leaves_the_run_unchanged(build):
    def pause(run):
        report = run.diagnose(find_perturbation, run.step())
        assert_ok(report)
        assert (report.changed, report.statements) == (False, ()), str(report)

    assert_training_is_unchanged(build, pause)


def a_print_that_changes_the_result_is_named(build):
    calls = [build(bug).forward() for bug in (bugs.silent_ratio, bugs.printed_ratio)]
    assert differences(*(bits(fn(*args)) for fn, *args in calls)), "the print changes nothing"

    run = build(bugs.printed_ratio)
    report = run.diagnose(find_perturbation, run.forward())
    assert report.changed, str(report)
    assert {place(c) for c in report.culprits} == {*marked_lines(bugs.printed_ratio)}, str(report)


STEP_PROMISES = [
    a_healthy_step_is_ok_and_leaves_the_run_unchanged,
    a_nan_in_the_forward_pass_is_traced_to_its_line,
    a_nan_in_the_backward_pass_is_traced_to_its_line,
    an_upcast_is_named,
]
GRADIENT_PROMISES = [
    a_correct_gradient_passes_and_leaves_the_run_unchanged,
    a_wrong_rule_is_named_with_the_weights_before_it,
]
PRECISION_PROMISES = [
    a_healthy_step_loses_no_digits_and_leaves_the_run_unchanged,
    a_line_that_loses_digits_is_named,
]
PROMISES = [*STEP_PROMISES, *GRADIENT_PROMISES, *PRECISION_PROMISES]
JAX_STEP_PROMISES = [
    *STEP_PROMISES,
    a_step_without_prints_is_unperturbed_and_leaves_the_run_unchanged,
]
JAX_PROMISES = [
    *JAX_STEP_PROMISES,
    *GRADIENT_PROMISES,
    *PRECISION_PROMISES,
    a_print_that_changes_the_result_is_named,
]
each_promise = pytest.mark.parametrize("assert_promise", PROMISES)
# JAX compiles for seconds in each, so an ordinary run asks only a few of each library.
_OF_GRADIENTS = pytest.mark.sweep("assert_promise", kind="gradients")
_OF_THE_REST = pytest.mark.sweep("assert_promise", keep=2)
each_jax_promise = pytest.mark.parametrize(
    "assert_promise",
    [
        pytest.param(promise, marks=_OF_GRADIENTS if promise in GRADIENT_PROMISES else _OF_THE_REST)
        for promise in JAX_PROMISES
    ],
)
