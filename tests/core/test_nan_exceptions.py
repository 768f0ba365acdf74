"""Where a NaN makes the function raise, the exception says where the NaN came from."""

import pytest
import torch
from torch import nn

from edgewise import find_nonfinite
from tests.core.diagnostics import Cases, assert_born_in, each

CASES = Cases()


def on_the_cpu(*values):
    # On a GPU some of these are assertions in a kernel, after which the device is lost.
    return torch.tensor(values, device="cpu")


pytestmark = pytest.mark.any_device


@CASES.add
def sampling(x):
    logits = (x * 100).half().square()  # <- here
    return torch.multinomial(logits.softmax(-1), 1)


@CASES.add
def a_normal_distribution(x):
    mean = x.log()  # <- here
    return torch.distributions.Normal(mean, 1.0, validate_args=True).log_prob(x)


@CASES.add
def a_categorical_distribution(x):
    logits = x.sqrt()  # <- here
    return torch.distributions.Categorical(logits=logits, validate_args=True).entropy()


@CASES.add
def binary_cross_entropy(x):
    scores = x.log()  # <- here
    return nn.functional.binary_cross_entropy(scores.sigmoid(), torch.ones_like(x))


@CASES.add
def a_factorization(x):
    variances = x.sqrt()  # <- here
    return torch.linalg.cholesky(variances.diag())


@CASES.add
def a_guard_in_the_step(x):
    loss = x.log().mean()  # <- here
    if not loss.isfinite():
        raise ValueError("the loss is not finite")
    return loss


@each(CASES)
def test_the_exception_comes_through_with_the_origin(case):
    x = on_the_cpu(1.0, -3.0)
    with pytest.raises((RuntimeError, ValueError)) as plain:
        case(x)
    with pytest.raises(plain.type) as caught:
        find_nonfinite(case, x)
    assert (caught.type, caught.value.args) == (plain.type, plain.value.args)
    assert_born_in(caught.value.report, case)
    assert str(caught.value.report) in "\n".join(caught.value.__notes__)


def test_an_exception_that_no_nan_caused_is_given_no_origin():
    with pytest.raises(RuntimeError, match="size") as caught:
        find_nonfinite(torch.add, on_the_cpu(1.0, 2.0), on_the_cpu(1.0, 2.0, 3.0))
    report = getattr(caught.value, "report", None)
    assert report is None or report.origin is None
