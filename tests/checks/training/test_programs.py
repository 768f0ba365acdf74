"""The verdict on each training program with a known answer."""

import pytest

from tests.checks.training import in_jax, in_torch
from tests.checks.training.programs import assert_found, checked

TORCH, JAX = in_torch.PROGRAMS, in_jax.PROGRAMS


@pytest.mark.parametrize(("program", "allowed", "kind"), TORCH.bugs + JAX.bugs)
def test_a_bug_is_found_at_its_line_and_its_fix_is_ok(program, allowed, kind):
    assert_found(program, allowed, kind)


@pytest.mark.parametrize("program", TORCH.healthy_programs + JAX.healthy_programs)
def test_what_people_do_on_purpose_is_ok(program):
    report = checked(program)
    assert report.ok, report
