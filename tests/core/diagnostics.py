"""The diagnostics by name, and assertions about their reports."""

import shutil
from importlib import metadata

import jax
import pytest
from packaging.version import Version

from edgewise import (
    find_divergence,
    find_nonfinite,
    find_perturbation,
    find_precision_loss,
    find_promotions,
)
from tests import standin
from tests.cases.casebook import marked_lines
from tests.frameworks import FRAMEWORKS, check


def against_itself(fn, *args, **options):
    return find_divergence(fn, fn, *args, **options)


# In PyTorch, find_perturbation hands an eager function to Inductor, which takes seconds.
EAGER = {"check_grad": check, "find_nonfinite": find_nonfinite, "find_promotions": find_promotions}
EAGER["find_precision_loss"] = find_precision_loss
EAGER["find_divergence"] = against_itself
ALL = EAGER | {"find_perturbation": find_perturbation}

each_eager_diagnostic = pytest.mark.parametrize("diagnose", EAGER.values(), ids=list(EAGER))
each_diagnostic = pytest.mark.parametrize("diagnose", ALL.values(), ids=list(ALL))
in_each_framework_each_diagnostic = pytest.mark.parametrize(
    ("fw", "diagnose"),
    [
        pytest.param(FRAMEWORKS[framework], diagnose, id=f"{framework}-{name}")
        for framework, diagnostics in {"torch": EAGER, "jax": ALL}.items()
        for name, diagnose in diagnostics.items()
    ],
)

HAS_NNX = jax.__version_info__ < (0, 12, 2) or Version(metadata.version("flax")) > Version(
    "0.12.12"
)
needs_nnx = pytest.mark.skipif(not HAS_NNX, reason="this flax.nnx cannot be imported on this JAX")
needs_all_layouts = pytest.mark.skipif(
    standin.is_active(), reason="the stand-in has no sparse or nested tensors"
)
needs_inductor = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")


def each(cases):
    """Runs a test for each of these functions or classes, as `case`."""
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.__name__)


class Cases(list):
    def add(self, case):
        self.append(case)
        return case


def lines_of(*places):
    return [(place.filename, place.lineno) for place in places]


def assert_ok(report):
    assert report.ok, str(report)
    assert not report.unchecked, str(report)


def assert_born_in(report, function):
    """The origin is the marked line of `function`."""
    assert report.origin is not None, str(report)
    assert not report.only_when_compiled, str(report)
    assert lines_of(report.origin) == marked_lines(function), str(report)


def assert_born_in_or_unchecked(report, function):
    if report.origin is not None or not report.unchecked:
        assert_born_in(report, function)
    assert not report.ok
