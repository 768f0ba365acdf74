"""What happens outside the operations of one framework: earlier, in NumPy, or in the other one."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from edgewise import find_nonfinite, find_precision_loss, find_promotions
from edgewise._checks.nonfinite.advice import ADVICE

LOWEST = float("-inf")


def length(x):
    return x.square().sum().sqrt()


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_backward_pass_alone_names_the_operation_and_asks_for_the_forward_pass(is_scaled):
    x = torch.zeros(2, requires_grad=True)
    loss = length(x)
    origin = find_nonfinite((lambda: (2 * loss).backward()) if is_scaled else loss.backward).origin
    assert (origin.op, origin.is_derivative, origin.operands) == ("sqrt", True, ())
    assert (origin.filename, origin.advice) == (__file__, ADVICE["no forward"])
    assert ".sqrt()" in find_nonfinite(length, x, grad=True).origin.source


def test_a_nan_of_an_earlier_forward_pass_is_not_blamed_on_the_data():
    loss = (-torch.ones(2, requires_grad=True)).sqrt().exp().sum()
    assert find_nonfinite(loss.backward).origin.advice == ADVICE["no forward"]


def test_a_nan_is_reported_though_it_has_no_gradient():
    def standardized(x):
        return torch.full_like(x, torch.nan) if x.std() == 0 else x / x.std()

    report = find_nonfinite(standardized, torch.zeros(4, requires_grad=True), grad=True)
    assert report.origin.op == "full_like"
    assert "The gradient was not checked" in report.notes[0]


class Stats:
    def __init__(self):
        self.best, self.scale, self.totals, self.by_name = 1.0, 1.0, np.ones(2), {"loss": 1.0}

    def reset(self, x):
        self.best = math.inf
        self.scale = float("-inf")
        self.totals.fill(np.inf)
        lowest = LOWEST
        for name in self.by_name:
            self.by_name[name] = lowest

    def overflow_in_numpy(self, x):
        self.best = math.inf
        self.scale = np.exp(1000.0)

    def overflow_into_a_float(self, x):
        self.scale = float(np.exp(1000.0))

    def overflow_in_python(self, x):
        self.scale = self.scale * 1e200 * 1e200

    def divide_in_place(self, x):
        self.totals /= 0


def test_an_infinity_that_the_code_spells_out_is_on_purpose(fw):
    report = find_nonfinite(Stats().reset, fw.constant([1.0]))
    assert report.ok, str(report)
    assert "look intentional" in report.notes[0]


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("overflow_in_numpy", "scale"),
        ("overflow_into_a_float", "scale"),
        ("overflow_in_python", "scale"),
        ("divide_in_place", "totals"),
    ],
)
def test_an_infinity_that_is_computed_into_the_state_is_not_ok(fw, method, name):
    report = find_nonfinite(getattr(Stats(), method), fw.constant([1.0]))
    assert [item.what for item in report.unchecked] == [name]


def test_a_jax_step_that_is_fed_tensors_is_known_by_its_arrays():
    weights = jnp.ones(2)

    def step(batch):
        return jnp.log(weights * batch.numpy(force=True))

    assert find_nonfinite(step, -torch.ones(2)).origin.op == "log"


class Evaluator:
    def step(self, batch):
        return self.score(batch.numpy(force=True))

    def score(self, values):
        return jnp.log(values)


def compiled_step():
    log = jax.jit(jnp.log)
    return lambda batch: log(batch.numpy(force=True))


@pytest.mark.parametrize("step", [Evaluator().step, compiled_step()], ids=["method", "jit"])
@pytest.mark.parametrize("diagnostic", [find_nonfinite, find_precision_loss, find_promotions])
def test_a_jax_step_with_no_array_of_its_own_must_be_given_its_framework(step, diagnostic):
    assert "pass framework='jax'" in str(diagnostic(step, -torch.ones(2)).unchecked)
    assert find_nonfinite(step, -torch.ones(2), framework="jax").origin.op == "log"


def test_pytorch_code_that_only_mentions_jax_is_pytorch_code():
    def step(x):
        return jax.tree.map(torch.tanh, [x]) if x.ndim else jnp.tanh(x)

    assert find_nonfinite(step, torch.ones(2)).ok


def test_a_function_of_a_compiled_extension_is_not_taken_for_state_or_for_the_origin():
    def fn(x):
        cdist([[0.0]], [[1.0]])
        return x * torch.tensor(torch.nan)

    report = find_nonfinite(fn, torch.ones(2))
    assert "fill value" in report.origin.advice
    assert not report.notes
