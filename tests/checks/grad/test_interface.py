"""Arguments, the report, and errors."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from edgewise import GradientError, check_grad
from tests.frameworks import check, normal


def test_wrong_and_undecided_raise_and_ok_and_kink_do_not(fw):
    x = fw.array([0.0, 2.0])
    assert check_grad(fw.xp.sin, x).ok
    assert check_grad(fw.relu, x).ok
    for fn, verdict in [(lambda x: x * fw.stop(x), "wrong"), (lambda x: x / x, "undecided")]:
        with pytest.raises(AssertionError, match=f"^{verdict}: ") as caught:
            check_grad(fn, x)
        assert isinstance(caught.value, GradientError)
        assert not caught.value.report.ok
        assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


def test_the_same_call_gives_the_same_frozen_report(fw):
    args = (lambda x: x * fw.stop(x), fw.array(normal(300)))
    report = check(*args)
    assert report == check(*args)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.verdict = "ok"


def test_nested_arguments_keywords_and_argnums(fw):
    def fn(label, tree, x, *, gain):
        return {"out": [fw.stop(tree["layers"][1]) * tree["layers"][0] * x * gain, label, None]}

    args = ("text", {"layers": [fw.array([1.0]), fw.array([2.0])], "n": 3}, fw.array([3.0]))
    kwargs = {"gain": fw.array([4.0])}
    report = check(fn, *args, kwargs=kwargs)
    assert [(m.argnum, m.path, m.index) for m in report.mismatches] == [(1, "['layers'][1]", (0,))]
    assert {(array.argnum, array.path) for array in report.checked} == {
        (1, "['layers'][0]"),
        (2, ""),
        (None, "gain"),
    }
    assert check(fn, *args, kwargs=kwargs, argnums=-1).verdict == "ok"


def test_empty_arrays(fw):
    empty = fw.array(np.zeros((0, 3)))
    assert check(lambda a, b: (a, a.sum() + b), empty, fw.array([1.0])).verdict == "ok"
    report = check(fw.xp.sin, empty)
    assert (report.verdict, report.checked) == ("ok", ())
    assert "no elements" in str(report)


def test_the_users_text_stays_text_in_html(fw):
    key = "<img src=x onerror=alert(1)>"
    report = check(lambda p: p[key] * fw.stop(p[key] * (1 < 2)), {key: fw.array([1.0])})
    assert key in " ".join(str(report).split())
    markup = report._repr_html_()
    assert "<img" not in markup
    assert "(1 &lt; 2)" in markup


def test_an_exception_of_fn_comes_through(fw):
    with pytest.raises(ZeroDivisionError):
        check(lambda x: x * (1 / 0), fw.array([1.0]))


TENSOR = torch.ones(2, requires_grad=True)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((abs, TENSOR), {"mode": "rev"}, ValueError, "'reverse' or 'forward', got 'rev'"),
        ((abs, TENSOR), {"order": 3}, ValueError, "order must be 1 or 2, got 3"),
        ((abs, TENSOR), {"argnums": 1}, ValueError, "among the 1 arguments, got 1"),
        ((abs, TENSOR), {"argnums": "x"}, ValueError, "argnums must be positions"),
        ((abs, TENSOR), {"kwargs": [1]}, TypeError, "kwargs must be a mapping or None, got list"),
        ((abs, TENSOR), {"framework": "tf"}, ValueError, "framework must be .* got 'tf'"),
        ((TENSOR, TENSOR), {}, TypeError, "fn must be callable, got Tensor"),
        ((max, TENSOR, {"a": jnp.ones(2)}), {}, TypeError, r"in argument 1 \['a'\] and a tensor"),
        ((abs, np.ones(2)), {}, TypeError, "got ndarray of float64"),
        ((abs, 1.0), {"framework": "jax"}, ValueError, "nothing to differentiate.* got float"),
        ((abs, jnp.arange(2)), {}, ValueError, "floating-point JAX array, got Array of int32"),
        ((abs, torch.ones(2)), {}, ValueError, "requires_grad=True, got Tensor"),
        ((torch.mul, TENSOR, 2.0), {"argnums": [0, 1]}, ValueError, "argument 1, which has"),
        ((lambda x: x.argmax(), TENSOR), {}, TypeError, "its result has none"),
        ((lambda x: float(x[0]), jnp.ones(2)), {}, TypeError, "its result has none"),
        ((torch.nn.Identity, (TENSOR,)), {}, TypeError, "its result has none"),
        ((torch.autograd.Function, TENSOR), {}, TypeError, r"Function\.apply"),
    ],
)
def test_misuse_names_its_cause(args, options, error, message):
    with pytest.raises(error, match=message):
        check_grad(*args, **options)
