"""A run that is diagnosed between its steps matches an undiagnosed run bit for bit.

Set EDGEWISE_TWINS to a whole number to try that many times as many seeds, with --whole-sweeps.
"""

import os
import random
import sys

import numpy as np
import pytest
import torch

from tests.core import programs_jax, programs_torch
from tests.core.diagnostics import ALL, EAGER, lines_of, needs_inductor, needs_nnx
from tests.core.programs import PYTHON_PIECES, WAYS
from tests.core.snapshots import assert_same, global_state, snapshot

BUGS = {"check_grad": "gradient", "find_nonfinite": "nan", "find_promotions": "promotion"}


class Family:
    def __init__(self, name, seeds, programs, diagnostics, marks=(), **options):
        self.name, self.seeds, self.programs = name, seeds, programs
        self.diagnostics, self.marks, self.options = diagnostics, marks, options

    def sweep(self):
        if self.programs is programs_jax:
            return pytest.mark.sweep("family", "seed", kind="jax")
        if self.options.get("compiled"):
            return pytest.mark.sweep("family", "seed", kind=self.options.get("backend", "compiled"))
        return pytest.mark.sweep("seed", keep=4)

    def generate(self, seed):
        """A program, and what comes before each step: a diagnostic and a bug, or nothing."""
        rng = random.Random(f"{self.name} {seed}")
        program = self.programs.generate(rng, **self.options)
        visits = [(name, None) for name in self.diagnostics] + list(BUGS.items())
        if self.programs is programs_jax and seed % 2 == 0:
            # Finding the wrong element takes longer in JAX than all the other visits together.
            visits.remove(("check_grad", "gradient"))
        rng.shuffle(visits)
        # With no step before it, a diagnostic meets empty caches and an optimizer with no state.
        return program, [None] * rng.randrange(3) + visits + [None]

    def batch(self, step, bug=None):
        rng = np.random.default_rng(step)
        x, y = rng.uniform(0.5, 2, (6, 3)), rng.normal(size=(6, 2))
        if bug == "nan":
            x[2, 1] = -1
        return self.programs.batch(x, y, bug)


FAMILIES = [
    Family("torch", 16, programs_torch, EAGER),
    Family("compiled model", 2, programs_torch, ALL, compiled="model"),
    Family("compiled step", 1, programs_torch, ALL, compiled="step"),
    Family(
        "inductor", 1, programs_torch, EAGER, [needs_inductor], compiled="model", backend="inductor"
    ),
    Family("jax", 1, programs_jax, ALL, style="eager"),
    Family("jit", 1, programs_jax, ALL, style="jit"),
    Family("donating", 2, programs_jax, ALL, style="donating"),
    Family("nnx", 1, programs_jax, ALL, [needs_nnx], style="nnx"),
    Family("nnx.jit", 1, programs_jax, ALL, [needs_nnx], style="nnx.jit"),
]
SCRIPTS = [
    pytest.param(family, seed, id=f"{family.name}-{seed}", marks=[*family.marks, family.sweep()])
    for family in FAMILIES
    for seed in range(family.seeds * int(os.environ.get("EDGEWISE_TWINS", "1")))
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Starts a fresh copy of a program, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(program, name):
        if "torch.compile(" in program.source(name):
            # Copies share PyTorch's own functions, and so their count of recompilations.
            torch.compiler.reset()
        return program.load(tmp_path, name)

    yield load
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def read(script, loss=None):
    return snapshot(script.read_state() | {"loss": loss, "process": global_state()})


def train(script, family, step):
    loss = script.step(family.batch(step), *script.arguments)
    assert np.isfinite(loss.item())
    return read(script, loss)


def assert_only_the_compiler_is_unchecked(report, family):
    """The model counts its compiled calls, and Inductor has its own RNG for dropout."""
    (entry,) = report.unchecked
    assert not report.culprits, str(report)
    if family.name == "inductor":
        assert "Turn dropout off" in entry.reason, str(report)
    else:
        assert all(name.endswith("compiled_calls") for name in entry.what.split(", ")), str(report)


def assert_right_answer(report, script, name, bug):
    context = f"{name} with the bug {bug} in {script.filename}:\n{report}"
    assert not report.unchecked, context
    assert report.ok == (bug is None), context
    if name == "find_perturbation":
        assert report.changed is False, context
        assert lines_of(*report.statements) == script.lines_marked("print"), context
    elif bug == "nan":
        assert lines_of(report.origin) == script.lines_marked("nan"), context
        assert (report.origin.op, report.origin.index) == ("log", (2, 1)), context
    elif bug == "promotion":
        assert lines_of(*report.promotions) == script.lines_marked("promotion"), context
    elif bug == "gradient":
        assert report.verdict == "wrong", context
        for mismatch in report.mismatches:
            # Only what comes before the bug is wrong: the first layer, and in JAX the batch.
            assert "first" in mismatch.path or mismatch.path == "['x']", context
            assert mismatch.claimed == pytest.approx(2 * mismatch.measured, rel=0.01), context


# PyTorch says so when a NaN makes the scaler skip the optimizer's very first step.
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step:UserWarning")
@pytest.mark.parametrize(("family", "seed"), SCRIPTS)
def test_a_diagnosed_run_gets_the_right_answers_and_matches_a_plain_run(family, seed, load):
    program, visits = family.generate(seed)
    plain = load(program, "undiagnosed")
    expected = [train(plain, family, step) for step in range(len(visits))]

    script = load(program, "diagnosed")
    for step, visit in enumerate(visits):
        when = f"in {script.filename} at step {step} of {visits}"
        if visit:
            name, bug = visit
            before = read(script)
            report = ALL[name](script.step, family.batch(step, bug), *script.arguments)
            assert_same(before, read(script), f"right after {name} {when}")
            if name == "find_precision_loss" and family.options.get("compiled"):
                assert_only_the_compiler_is_unchecked(report, family)
            else:
                assert_right_answer(report, script, name, bug)
        assert_same(expected[step], train(script, family, step), when)
    if family.options.get("compiled"):
        assert script.read_state()["model"].compiled_calls == len(visits)


def test_the_seeds_cover_every_way_and_every_piece():
    for programs, own in [
        (programs_torch, programs_torch.TENSOR_PIECES),
        (programs_jax, programs_jax.ARRAY_PIECES),
    ]:
        families = [family for family in FAMILIES if family.programs is programs]
        generated = [
            family.generate(seed)[0] for family in families for seed in range(family.seeds)
        ]
        assert {way for program in generated for way in program.ways.values()} == set(WAYS)
        names = {name for program in generated for name in program.ways}
        assert names >= {piece.name for piece in own}
        if programs is programs_torch:
            assert names >= {"scaler", "scheduler", "accumulated", *(p.name for p in PYTHON_PIECES)}


@pytest.mark.parametrize("family", [FAMILIES[0], FAMILIES[5]], ids=lambda family: family.name)
def test_two_copies_match_until_one_takes_an_extra_step(family, load):
    program, _ = family.generate(0)
    first, second, third = (
        [train(script, family, step) for step in steps]
        for name, steps in {"first": [0, 1], "second": [0, 1], "third": [0, 0, 1]}.items()
        for script in [load(program, name)]
    )
    assert first == second
    assert first[-1] != third[-1]
