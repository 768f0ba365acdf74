"""The programs with known answers, each against its version without prints."""

import shutil
from functools import partial

import jax
import numpy as np
import pytest
import torch

from edgewise import find_perturbation
from tests.cases.casebook import cases_about, marked_lines
from tests.checks.perturbation.answers import blamed, on_gpu

CAUSES = {
    "fma": "fused multiply-add",
    "reciprocal": "algebraic rewrite",
    "rsqrt": "algebraic rewrite",
    "loop_inlining": "loop inlining",
    "library_fusion": "fused reduction",
}


def values_of(case, fn, args):
    """Each result, in float64, which holds the values of every other float dtype exactly."""
    if case.framework == "jax":
        return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(fn(*args))]
    return [fn(*args).double().numpy(force=True)]


def assert_true_values(found, before, after):
    """Each difference in `found` has the figures that these two runs give."""
    pairs = [(a, b) for a, b in zip(before, after, strict=True) if a.tobytes() != b.tobytes()]
    assert len(found) == len(pairs)
    for difference, (old, new) in zip(found, pairs, strict=True):
        is_changed = old.view(np.int64) != new.view(np.int64)
        assert (difference.count, difference.size) == (is_changed.sum(), old.size)
        assert difference.appeared == (np.isfinite(old) & ~np.isfinite(new)).sum()
        assert difference.vanished == (~np.isfinite(old) & np.isfinite(new)).sum()
        at = difference.index
        np.testing.assert_equal((difference.before, difference.after), (old[at], new[at]))
        if np.isfinite([old, new]).all():
            assert abs(new - old)[at] == abs(new - old).max()
            assert difference.scaled_error == abs(new - old).max() / np.abs([old, new]).max()


def true_cause(case, fn, args):
    if case.framework == "torch":
        return "graph break"
    if case.mechanism == "fma" and (on_gpu() or jax.__version_info__ >= (0, 12, 1)):
        # There, some multiply-adds are fused even in unoptimized machine code.
        unoptimized = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
        one, other = (values_of(case, unoptimized(f), args) for f in (fn, fn.plain))
        if [x.tobytes() for x in one] != [x.tobytes() for x in other]:
            return "kernel fusion"
    return CAUSES[case.mechanism]


# Other cases have the same mechanisms, and the site's examples run programs like these.
SAMPLED = ("argmax_flips_", "bin_index_", "training_run_")
CASES = [
    pytest.param(case, marks=[pytest.mark.sweep("case")] * case.build.__name__.startswith(SAMPLED))
    for case in cases_about("perturb")
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_known_case_agrees_with_its_version_without_prints(case, capfd):
    if case.framework == "torch" and not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    fn, args = case.build()
    report = find_perturbation(fn, *args)
    printed = capfd.readouterr().out.splitlines()
    assert [line for line in printed if not line.startswith("find_perturbation: tried")] == []
    compile_ = jax.jit if case.framework == "jax" else torch.compile
    printing, silent = (values_of(case, compile_(f), args) for f in (fn, fn.plain))
    changed = [x.tobytes() for x in printing] != [x.tobytes() for x in silent]
    assert (report.changed, report.ok) == (changed, not changed)
    assert blamed(report) == marked_lines(case.build) * changed
    assert report.cause == (true_cause(case, fn, args) if changed else None)
    jax.effects_barrier()
    assert_true_values(report.differences, silent, printing)
    with jax.disable_jit():
        eager = values_of(case, fn.plain, args)
    assert_true_values(report.eager_to_silent, eager, silent)
    assert_true_values(report.eager_to_printing, eager, printing)
    assert "" != report.silent_code != report.printing_code
