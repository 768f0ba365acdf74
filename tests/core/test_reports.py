"""What every report promises, whichever diagnostic made it."""

import dataclasses
import functools
import itertools
import json
import math
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch

from edgewise import (
    GradientError,
    GradientReport,
    find_divergence,
    find_nonfinite,
    find_perturbation,
    find_precision_loss,
    find_promotions,
)
from edgewise._core.report import wrapped
from tests.core.diagnostics import ALL, each_eager_diagnostic
from tests.frameworks import check


def divide(x, squares):
    norm = jnp.sqrt(squares)
    jax.debug.print("{}", norm)
    return x / norm


def perturbed():
    x = jnp.arange(1.0, 257.0)
    return find_perturbation(divide, x, x * x)


def unrepeatable():
    scales = itertools.count(1)
    return check(lambda x: x * next(scales), jnp.ones(2))


def tensor(*values):
    return torch.tensor(values, requires_grad=True)


OK = {name: lambda d=diagnose: d(jnp.sin, jnp.ones(2)) for name, diagnose in ALL.items()} | {
    "kink": lambda: check(torch.relu, tensor(0.0, 1.0))
}
NOT_OK = {
    "wrong gradient": lambda: check(lambda x: x * x.detach(), tensor(1.0, 2.0)),
    "wrong complex gradient": lambda: check(lambda z: z * z.detach(), tensor(1 + 2j)),
    "undecided gradient": unrepeatable,
    "NaN": lambda: find_nonfinite(lambda x: x.log(), tensor(1.0, -1.0)),
    "infinity": lambda: find_nonfinite(lambda x: jnp.exp(x), jnp.array([1.0, 100.0])),
    "complex NaN": lambda: find_nonfinite(lambda z: z / z, tensor(0j)),
    "NaN input": lambda: find_nonfinite(jnp.sin, jnp.array([jnp.nan])),
    "promotion": lambda: find_promotions(lambda x: x.half() * x, tensor(1.0, 2.0)),
    "perturbation": perturbed,
    "divergence": lambda: find_divergence(torch.sin, torch.log, tensor(0.3, -1.7, 2.1)),
    "precision": lambda: find_precision_loss(lambda x: x.exp() - 1, tensor(1e-6), by_line=True),
}
each_report = pytest.mark.parametrize("name", OK | NOT_OK)


@functools.cache
def two_reports_of(name):
    """Both calls are made from one line, since a report may include the stack of its call."""
    return [(OK | NOT_OK)[name]() for _ in range(2)]


def report_of(name):
    return two_reports_of(name)[0]


def assert_plain(data):
    if type(data) is dict:
        assert all(type(key) is str for key in data)
        data = list(data.values())
    if type(data) in (list, tuple):
        for item in data:
            assert_plain(item)
    else:
        assert type(data) in (str, int, float, bool, type(None)), repr(data)


def assert_it_holds(data, value):
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            assert_it_holds(data[field.name], getattr(value, field.name))
    elif isinstance(value, tuple):
        for pair in zip(data, value, strict=True):
            assert_it_holds(*pair)
    # JSON has no complex numbers, NaNs or infinities, so their spelling is free.
    elif not isinstance(value, complex | float) or (
        isinstance(value, float) and math.isfinite(value)
    ):
        assert data == value


@each_report
def test_ok_is_a_plain_boolean_and_notes_are_a_tuple_of_strings(name):
    report = report_of(name)
    assert report.ok is (name in OK)
    assert isinstance(report.notes, tuple)
    assert all(isinstance(note, str) for note in report.notes)


@each_report
def test_to_dict_gives_every_field_as_plain_data(name):
    report = report_of(name)
    assert_plain(report.to_dict())
    data = json.loads(json.dumps(report.to_dict()))
    assert data["ok"] is report.ok
    assert_it_holds(data, report)


@each_report
def test_the_same_call_gives_the_same_report(name):
    first, second = two_reports_of(name)
    assert str(first) == str(second)
    # XLA's text has tables of stack frames, which depend on what JAX has traced before.
    fields = first.to_dict().keys() - {"silent_code", "printing_code"}
    for field in fields:
        # As JSON, in which a NaN equals itself.
        assert json.dumps(first.to_dict()[field]) == json.dumps(second.to_dict()[field]), field


@pytest.mark.parametrize("name", OK)
def test_raise_if_failed_does_nothing_if_ok(name):
    assert report_of(name).raise_if_failed() is None


@pytest.mark.parametrize("name", NOT_OK)
def test_raise_if_failed_raises_with_the_report(name):
    report = report_of(name)
    with pytest.raises(AssertionError) as caught:
        report.raise_if_failed()
    assert caught.value.report is report
    assert str(report) in str(caught.value)
    assert isinstance(caught.value, GradientError) == isinstance(report, GradientReport)


@pytest.mark.parametrize("name", NOT_OK)
def test_the_truth_of_a_failed_report_warns_at_the_callers_line(name):
    report = report_of(name)
    with pytest.warns(UserWarning, match=r"\.ok\b") as caught:
        assert bool(report) is True
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("name", OK)
def test_the_truth_of_an_ok_report_does_not_warn(name):
    report = report_of(name)
    with warnings.catch_warnings(action="error"):
        assert bool(report) is True


@each_eager_diagnostic
def test_ipython_prints_the_report_and_not_its_fields(diagnose):
    pretty = pytest.importorskip("IPython.lib.pretty").pretty
    report = diagnose(torch.sin, torch.ones(2, requires_grad=True))
    assert pretty(report) == str(report)


@pytest.mark.parametrize("words_before", range(8, 18))
def test_a_line_does_not_break_inside_code(words_before):
    text = "word " * words_before + "set `allow_tf32 = False` or `x = 1` first"
    assert "`allow_tf32 = False`" in wrapped(text)
    assert "`x = 1`" in wrapped(text)
    assert wrapped(text).split() == text.split()
    assert max(map(len, wrapped(text).splitlines())) <= 88
