"""The released API, which must stay compatible. Add to it at each release, and never remove."""

import dataclasses
import inspect
from importlib import import_module
from inspect import Parameter

import pytest

import edgewise

_CLAIMS = {
    "claim": """text, holds, *, device=None, feature=None, versions=(), environment=None,
        program=None""",
    "raises": "expected, match",
    "warns": "expected, match",
    "ClaimError": None,
}
_DISPLAY = {"show_source": "*definitions", "show_table": "header, rows"}
_RECIPES = {
    "batch_norm": "x, mean, variance, axis, offset=None, scale=None, epsilon=0.001",
    "clip": "x, low, high, *, at_bounds=1.0",
    "linear": "x, weight, bias=None",
}
# The parameters of a record are its fields.
RECORDS = {
    "CheckedArray": "argnum, path, shape, resolution, element_resolution",
    "Difference": """*, output, count, size, ulps=None, scaled_error=None, appeared=0, vanished=0,
        index=None, before=None, after=None""",
    "GradientReport": """*, verdict, mode, order, mismatches=(), kinks=(), unchecked=(), checked=(),
        measured_in=None, rules=(), notes=()""",
    "Kink": "*, argnum, path, index, part, output, claimed, kind, left, right",
    "Location": "filename, lineno",
    "Mismatch": """*, argnum, path, index, part, output, claimed, measured, sides=None,
        pattern=None, advice='', cuts=()""",
    "NonfiniteReport": "origin=None, only_when_compiled=False, unchecked=(), notes=()",
    "Origin": """*, phase, filename=None, lineno=None, op=None, argnum=None, path=None, value,
        dtype, index, operands=(), is_elementwise=False, steps=(), module='', callers=(), reaches,
        advice""",
    "PerturbationReport": """*, changed, culprits=(), cause=None, statements=(), differences=(),
        eager_to_silent=(), eager_to_printing=(), silent_code='', printing_code='', unchecked=()""",
    "Promotion": "filename, lineno, op, before, after, cause, advice, count, module, callers",
    "PromotionReport": "promotions, unchecked=()",
    "Statement": "filename, lineno, callers=()",
    "Unchecked": "what, reason",
}
MODULES = {
    "edgewise": {
        "check_grad": """fn, *args, argnums=None, order=1, mode='reverse', raise_exception=True,
            kwargs=None, framework=None""",
        "find_nonfinite": "fn, *args, argnums=None, grad=False, kwargs=None, framework=None",
        "find_perturbation": "fn, *args, kwargs=None, framework=None",
        "find_promotions": "fn, *args, kwargs=None, framework=None",
        "GradientError": "report",
        **RECORDS,
        **_CLAIMS,
        **_DISPLAY,
    },
    "edgewise.claims": _CLAIMS,
    "edgewise.display": _DISPLAY,
    "edgewise.recipes.jax": {
        **_RECIPES,
        "map_by_name": "fn, **trees",
        "scale_by_distance_over_gradients": "reps_rel=1e-06, eps=1e-08, global_scale=1.0",
    },
    "edgewise.recipes.torch": _RECIPES,
}
PROPERTIES = {
    "GradientReport": ["ok", "resolution", "element_resolution"],
    "Location": ["source"],
    "NonfiniteReport": ["ok"],
    "Origin": ["source"],
    "PerturbationReport": ["ok"],
    "Promotion": ["source"],
    "PromotionReport": ["ok"],
    "Statement": ["source"],
}
BASES = {
    "ClaimError": AssertionError,
    "GradientError": AssertionError,
    "Promotion": edgewise.Location,
    "Statement": edgewise.Location,
}


def parameters_of(text):
    return inspect.signature(eval(f"lambda {' '.join(text.split())}: None")).parameters


def breaks(released, current):
    """The names of the parameters that would break a call which used to work."""

    def facts(parameters):
        return {
            name: (p.kind, repr(p.default), position if p.kind <= p.VAR_POSITIONAL else None)
            for position, (name, p) in enumerate(parameters.items())
        }

    old, new = facts(released), facts(current)
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    required = [n for n, p in current.items() if p.default is p.empty and p.kind not in variadic]
    changed = [name for name in old if old[name] != new.get(name)]
    return changed + [name for name in required if name not in old]


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in MODULES for name in MODULES[module]]
)
def test_a_name_is_exported_and_accepts_the_released_parameters(module, name):
    imported, released = import_module(module), MODULES[module][name]
    assert name in imported.__all__
    assert callable(item := getattr(imported, name))
    if released is not None:
        assert breaks(parameters_of(released), inspect.signature(item).parameters) == []


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_keeps_its_fields_in_order(name):
    released = list(parameters_of(RECORDS[name]))
    fields = [field.name for field in dataclasses.fields(getattr(edgewise, name))]
    assert [field for field in fields if field in released] == released


@pytest.mark.parametrize("name", PROPERTIES)
def test_a_record_keeps_its_properties(name):
    for attribute in PROPERTIES[name]:
        found = inspect.getattr_static(getattr(edgewise, name), attribute)
        assert hasattr(found, "__get__"), attribute
        assert not callable(found), attribute


@pytest.mark.parametrize("name", BASES)
def test_a_class_keeps_its_base(name):
    assert issubclass(getattr(edgewise, name), BASES[name])


def test_the_package_has_a_version():
    assert isinstance(edgewise.__version__, str)


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        ("a, b=1, *, c=2", []),
        ("a, b=1, new=0, *, newer=0, c=2", []),
        ("a, *, c=2", ["b"]),
        ("a, b=True, *, c=2", ["b"]),
        ("a, *, b=1, c=2", ["b"]),
        ("a, new=0, b=1, *, c=2", ["b"]),
        ("a, b=1, *, c=2, new", ["new"]),
    ],
)
def test_an_addition_passes_and_a_change_does_not(current, broken):
    assert breaks(parameters_of("a, b=1, *, c=2"), parameters_of(current)) == broken
