import pytest

from tests.checks.training.in_torch import PROGRAMS
from tests.checks.training.programs import assert_found, checked


@pytest.mark.parametrize(("program", "allowed", "kind"), PROGRAMS.bugs)
def test_a_bug_is_found_at_its_line_and_its_fix_is_ok(program, allowed, kind):
    assert_found(program, allowed, kind)


@pytest.mark.parametrize("program", PROGRAMS.healthy_programs)
def test_what_people_do_on_purpose_is_ok(program):
    report = checked(program)
    assert report.ok, report
