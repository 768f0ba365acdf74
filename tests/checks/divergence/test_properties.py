"""One change in a result or in a gradient is never ok, and a program without one always is.

`EDGEWISE_PROGRAMS` sets the number of seeds, and then all of them run.
"""

import copy
import math
import os

import numpy as np
import pytest
import torch

from edgewise import find_divergence
from tests.checks.divergence import random_programs as programs
from tests.checks.divergence.answers import assert_same
from tests.frameworks import FRAMEWORKS

SEEDS = int(os.environ.get("EDGEWISE_PROGRAMS", 100))
# Seed 361 makes the smallest change that counts, in an element that is tiny beside the others.
HARD = {"torch": [361], "jax": []}
# JAX gets fewer, since it compiles each new shape of each operation.
COUNTS, SAMPLED = {"torch": SEEDS, "jax": SEEDS // 10}, {"torch": 40, "jax": 3}


def marks_of(name, seed):
    if seed in HARD[name] or "EDGEWISE_PROGRAMS" in os.environ:
        return ()
    return pytest.mark.sweep("seed", keep=SAMPLED[name])


each_seed = pytest.mark.parametrize(
    ("fw", "seed"),
    [
        pytest.param(FRAMEWORKS[name], seed, id=f"{name}-{seed}", marks=marks_of(name, seed))
        for name, count in COUNTS.items()
        for seed in sorted({*range(count), *HARD[name]})
    ],
)


def assert_tolerances_hold(report, first, second):
    for path, expected in first.items():
        if expected.dtype.kind == "f":
            options = {"rtol": report.gap.rtol, "atol": report.gap.atol}
            torch.testing.assert_close(second[path], expected, **options)
            torch.testing.assert_close(expected, second[path], **options)
    assert report.gap.rtol < 1e-4, str(report)
    assert all(each.atol <= 1e-4 * each.typical for each in report.tolerances), report.tolerances


@each_seed
def test_one_change_in_a_result_is_never_ok(fw, seed):
    rng = np.random.default_rng(seed)
    program, x = programs.random_program(rng), fw.constant(programs.random_inputs(rng))
    reference, expected = (
        programs.function_of(fw, program, 0),
        programs.outputs_of(fw, program, 0, x),
    )

    report = find_divergence(reference, programs.function_of(fw, copy.deepcopy(program), 1), x)
    assert_same(report)
    assert_tolerances_hold(report, expected, programs.outputs_of(fw, program, 1, x))
    if len(expected) == 2 and program.leaves[0].kind == "masked" and not program.is_stored:
        values = next(iter(expected.values()))[program.leaves[0].kept]
        assert report.gap.atol <= 1e-4 * np.abs(values).max(), str(report)

    # Some changes have no effect, such as rolling an array of one element.
    changes = (programs.with_one_change(program, rng) for _ in range(100))
    changed = next(
        c for c in changes if programs.plainly_differ(expected, programs.outputs_of(fw, c, 1, x))
    )
    report = find_divergence(reference, programs.function_of(fw, changed, 1), x)
    assert not report.ok, (changed, str(report))


RULES = {
    "doubled": lambda xp, g, here: 2 * g,
    "zero": lambda xp, g, here: 0 * g,
    "one element": lambda xp, g, here: xp.where(here, 1.02 * g, g),
    "rolled": lambda xp, g, here: xp.roll(g, 1),
    "negated": lambda xp, g, here: -g,
}
# Under a plain sum the first two have no gradient at all.
HEADS = [
    lambda xp, h: xp.exp(h) / xp.exp(h).sum(-1)[:, None],
    lambda xp, h: h - h.mean(),
    lambda xp, h: xp.tanh(h).sum(),
]


@each_seed
def test_one_change_in_a_gradient_is_never_ok(fw, seed):
    """The candidate has other names for its weights, and may transpose or fuse them."""
    rng, xp = np.random.default_rng(seed), fw.xp
    rows, width = (int(rng.choice(options)) for options in ([1, 3, 4], [3, 4]))
    shapes = {"left": (rows, width), "right": (rows, width), "bias": (width,), "gain": ()}
    arrays = {name: rng.uniform(0.2, 1, shape) for name, shape in shapes.items()}
    head, x = HEADS[rng.integers(len(HEADS))], fw.constant(rng.normal(size=(5, rows)))
    layout, target = (
        rng.choice(["renamed", "transposed", "fused", "stacked"]),
        rng.choice([*shapes]),
    )

    def forward(w):
        return head(xp, xp.sin(x @ w["left"]) * (x @ w["right"]) * w["gain"] + w["bias"])

    def ported(rule):
        def candidate(own):
            w = dict(zip(shapes, programs.unpacked(own, layout), strict=True))
            here = fw.constant(np.arange(math.prod(shapes[target])).reshape(shapes[target])) == 0
            changed = fw.with_backward(lambda v: v * 1, lambda g, v: rule(xp, g, here))
            return forward(w | {target: changed(w[target])})

        return candidate

    weights = {name: fw.array(values) for name, values in arrays.items()}
    own = [fw.array(values) for values in programs.packed([*arrays.values()], layout)]
    plain = ported(lambda xp, g, here: g)

    def compare(candidate):
        return find_divergence(forward, candidate, weights, candidate_args=[own], grad=True)

    assert_same(compare(plain))

    def always_shows(wrong):
        pairs = ([programs.gradient(fw, f, own, i) for f in (plain, wrong)] for i in range(4))
        return all(np.abs(a - b).max() > 1e-4 * np.abs(a).max() for a, b in pairs)

    wrong = next(filter(always_shows, (ported(RULES[name]) for name in rng.permutation([*RULES]))))
    assert not compare(wrong).ok, (target, layout)
