"""The API page has an anchor for each field, and links to the guides and the tables of values."""

import dataclasses
import inspect
import re
import typing

import pytest

import edgewise as ew
from edgewise._checks.grad import patterns, report
from edgewise._checks.perturbation.report import _CAUSES
from tests.reader.built_site import parsed

PAGE = parsed("reference/api.html")
CLASSES = [name for name in ew.__all__ if dataclasses.is_dataclass(getattr(ew, name))]
DIAGNOSTICS = [name for name in ew.__all__ if name.startswith(("check_", "find_"))]


@pytest.mark.parametrize("name", CLASSES)
def test_every_field_has_an_anchor(name):
    fields = {field.name for field in dataclasses.fields(getattr(ew, name))}
    assert {field for field in fields if not PAGE.find(id=f"edgewise.{name}.{field}")} == set()


@pytest.mark.parametrize("name", DIAGNOSTICS)
def test_a_diagnostic_links_to_its_guide_and_its_report(name):
    entry = PAGE.find(id=f"edgewise.{name}")
    returned = typing.get_type_hints(getattr(ew, name))["return"].__name__
    assert entry.parent.select(f"a[href='#edgewise.{returned}']")
    assert entry.find_parent("section").select("a[href^='../guides/']")


def test_every_value_has_its_meaning():
    names = re.findall(r'Pattern\(\s*"([^"]+)"', inspect.getsource(patterns))
    values = {
        "verdict": typing.get_args(typing.get_type_hints(ew.GradientReport)["verdict"]),
        "pattern": [*names, "ignored cotangent", "ignored tangent", "seed"],
        "kind": report._KINKS,
        "cause": _CAUSES,
    }
    for field, expected in values.items():
        listed = {code.text for code in PAGE.select(f"#values-of-{field} td:first-child code")}
        assert listed - {"None"} == set(expected)
        assert PAGE.select(f"dt[id$='.{field}'] + dd a[href='#values-of-{field}']")
