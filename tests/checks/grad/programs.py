"""Seeded random programs around one kernel, which is correct or has a bug of a chosen size."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

from tests.checks.grad.small_functions import FLOATS
from tests.frameworks import FRAMEWORKS, check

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
    # A large loss must not excuse an error of its gradient.
    lambda xp, a, b: 100 + xp.log(xp.exp(xp.arcsinh(a)).sum(1)).mean(),
]
PARTS = {
    "a factor": lambda rng, rows, columns: np.s_[:],
    "a tile": lambda rng, rows, columns: tuple(
        slice(start := 8 * rng.integers(-(-n // 8)), start + 8) for n in (rows, columns)
    ),
    "a ragged last block": lambda rng, rows, columns: np.s_[:, (columns - 1) // 16 * 16 :],
    "a row": lambda rng, rows, columns: np.s_[rng.integers(rows)],
}
# How far above the stated resolution a bug is planted.
JUST_ABOVE = 1.1


@dataclass
class Program:
    """`seed` chooses everything. The function takes two arrays; the kernel acts on the first."""

    framework: str
    seed: int

    def __post_init__(self):
        rng = self.rng = np.random.default_rng([self.seed, len(self.framework)])
        self.fw = FRAMEWORKS[self.framework]
        self.shape = tuple(int(n) for n in rng.choice([1, 2, 5, 17, 40, 100], 2))
        self.dtype = str(rng.choice(FLOATS))
        self.mode = str(rng.choice(["reverse", "forward"], p=[0.7, 0.3]))
        self.steps = [STEPS[i] for i in rng.integers(len(STEPS), size=rng.integers(1, 8))]
        self.ending = ENDINGS[rng.integers(len(ENDINGS))]
        self.place = rng.integers(len(self.steps))
        self.values = [rng.normal(size=self.shape) * 10 ** rng.uniform(-2, 0.3) for _ in "ab"]

    def around(self, kernel, xp):
        def run(a, b):
            for position, step in enumerate(self.steps):
                a = step(xp, kernel(a) if position == self.place else a, b)
            return self.ending(xp, a, b)

        return run

    def check(self, kernel, mode=None):
        args = [self.fw.array(values, self.dtype) for values in self.values]
        return check(self.around(kernel, self.fw.xp), *args, mode=mode or self.mode)

    def identity(self, factors, only_in=None, fw=None):
        """Its rule multiplies by `factors`, in every dtype or in one."""
        fw = fw or self.fw

        def derivative(x):
            is_buggy = only_in is None or str(x.dtype).removeprefix("torch.") == only_in
            return fw.constant(factors if is_buggy else np.ones(self.shape))

        return fw.with_slope(lambda x: x * 1, derivative)

    def error_of(self, factors):
        """The relative error that such a rule causes in the Jacobian for the first array."""
        fw, generator = FRAMEWORKS["torch"], torch.Generator(torch.get_default_device())
        a, b = (fw.array(values, "float64") for values in self.values)
        rows = []
        for tried in (np.ones(self.shape), factors):
            y = self.around(self.identity(tried, fw=fw), torch)(a, b)
            y = y["rows"] if isinstance(y, dict) else y
            signs = torch.randint(2, (64, *y.shape), generator=generator.manual_seed(0)) * 2.0 - 1
            rows.append(torch.cat([torch.autograd.grad(y, a, s, True)[0] for s in signs.double()]))
        return float((rows[1] - rows[0]).norm() / rows[0].norm())


def with_fault_above_resolution(framework, seed):
    """The report of the correct program, that of a copy with a bug, and what the bug is."""
    program = Program(framework, seed)
    rng, part = program.rng, np.zeros(program.shape)
    correct = program.check(program.identity(part + 1))
    if not (stated := [array.resolution for array in correct.checked if array.argnum == 0]):
        return correct, None, ""
    kind = str(rng.choice(list(PARTS)))
    part[PARTS[kind](rng, *program.shape)] = rng.choice([-1, 1])
    size = JUST_ABOVE * stated[0] / program.error_of(1 + part)
    only_in = program.dtype if rng.random() < 0.5 else None
    buggy = program.check(program.identity(1 + size * part, only_in))
    return correct, buggy, f"{kind} in {only_in or 'every dtype'}"


def with_other_arithmetic(framework, seed):
    """The report of a correct program whose kernel works in other dtypes, and what those are."""
    program = Program(framework, seed)
    fw, rng = program.fw, program.rng
    forward, backward = (str(rng.choice(FLOATS[: 3 + (framework == "torch")])) for _ in "fb")
    sums, is_hidden = rng.random(2) < 0.5

    def within(dtype, function):
        """A hidden kernel runs in NumPy, where the check cannot upcast it."""

        def seen(*xs):
            return fw.cast(function(fw.xp, *(fw.cast(x, dtype) for x in xs)), _dtype(xs[0]))

        def hidden(*xs):
            inner_dtype = getattr(ml_dtypes, dtype, dtype)
            return fw.on_host(lambda *xs: function(np, *(x.astype(inner_dtype) for x in xs)), *xs)

        return hidden if is_hidden else seen

    def mix(xp, x):
        return x + x.mean(1, keepdims=True) if sums else x

    kernel = fw.with_backward(
        within(forward, lambda xp, x: mix(xp, x + xp.tanh(x))),
        within(backward, lambda xp, grad, x: mix(xp, grad) * (2 - xp.tanh(x) ** 2)),
    )
    hidden = "hidden " * bool(is_hidden)
    return program.check(kernel, "reverse"), f"{hidden}{forward}, {backward} in {program.dtype}"


def _dtype(x):
    return str(x.dtype).removeprefix("torch.")
