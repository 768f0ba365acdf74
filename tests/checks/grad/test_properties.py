"""Seeded random programs: each passes as it is, and fails with one fault planted."""

import os

import numpy as np
import pytest

from tests.frameworks import FRAMEWORKS, check

# JAX compiles each program, so it gets fewer. Raise this to search for counterexamples.
SEEDS = int(os.environ.get("EDGEWISE_SEEDS", "60"))
PROGRAMS = [("torch", seed) for seed in {*range(SEEDS), 78}] + [
    ("jax", s) for s in range(SEEDS // 6)
]

# Each is smooth, keeps the shape, and lets every element of `a` reach the result.
STEPS = [
    lambda xp, a, b: a + 0.3 * xp.sin(2 * a),
    lambda xp, a, b: xp.tanh(a / 2) + b,
    lambda xp, a, b: a * (1.5 + xp.cos(b)) / 2,
    lambda xp, a, b: a / xp.sqrt(1 + b * b),
    lambda xp, a, b: xp.log1p(xp.exp(xp.arcsinh(a))) - b / 2,
    lambda xp, a, b: a + xp.tanh(a @ b.T / a.shape[1]) @ b / (4 * len(b)),
    lambda xp, a, b: a - 0.5 * a.mean(0),
    lambda xp, a, b: a / xp.sqrt(1 + (a * a).mean(1))[:, None],
    lambda xp, a, b: a + xp.exp(-b * b).sum(0) / len(b),
]
ENDINGS = [
    lambda xp, a, b: a,
    lambda xp, a, b: (xp.arcsinh(a) + a).mean(),
    lambda xp, a, b: {"rows": (a + xp.tanh(a)).sum(1), "other": 100 * b},
]


def faults(rng, shape):
    one_element = np.ones(shape)
    one_element[tuple(rng.integers(shape))] = 0
    one_row = np.ones(shape)
    one_row[-1] = 1.2
    return [np.full(shape, factor) for factor in (-1, 0, 1.03, 2)] + [one_element, one_row]


@pytest.mark.parametrize(("framework", "seed"), PROGRAMS)
def test_a_random_program_passes_until_a_fault_is_planted(framework, seed):
    fw, rng = FRAMEWORKS[framework], np.random.default_rng([seed, len(framework)])
    shape = tuple(int(n) for n in rng.choice([1, 2, 5, 17, 40], 2))
    dtype = str(rng.choice(["bfloat16", "float16", "float32", "float64"]))
    mode = str(rng.choice(["reverse", "forward"]))
    steps = [STEPS[i] for i in rng.integers(len(STEPS), size=rng.integers(1, 8))]
    ending, planted_at = ENDINGS[rng.integers(len(ENDINGS))], rng.integers(len(steps))
    args = [fw.array(rng.normal(size=shape) * 10 ** rng.uniform(-2, 0.3), dtype) for _ in "ab"]

    def program(slopes):
        identity = fw.with_slope(lambda x: x * 1, lambda x: fw.constant(slopes))

        def run(a, b):
            for position, step in enumerate(steps):
                a = step(fw.xp, identity(a) if position == planted_at else a, b)
            return ending(fw.xp, a, b)

        return run

    report = check(program(np.ones(shape)), *args, mode=mode)
    assert report.verdict == "ok", str(report)
    report = check(program(faults(rng, shape)[rng.integers(6)]), *args, mode=mode)
    assert 0 in {mismatch.argnum for mismatch in report.mismatches}, str(report)
