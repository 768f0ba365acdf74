"""Which edits of a page change the fingerprint of a claim, and so void its records."""

import pytest

from edgewise_site.fingerprints import with_fingerprints

CODE = """\
x = 1
claim("Another.", x)
with raises(KeyError, "a"):
    table[x]
y = 2
"""


def fingerprint(code, first_line=1):
    line = first_line + code[: code.index("raises(")].count("\n")
    return with_fingerprints([{"line": line}], [(first_line, code)])[0]["fingerprint"]


@pytest.mark.parametrize(
    ("old", "new", "is_unchanged"),
    [
        ("x = 1", "x = 3", False),
        ("table[x]", "table[0]", False),
        ('"a"', '"b"', False),
        ("Another", "Reworded", True),
        ("y = 2", "y = 3", True),
        ("x = 1", '"""Prose."""\n# A comment.\n\nx = 1', True),
    ],
)
def test_a_fingerprint_covers_the_claim_and_the_code_that_feeds_it(old, new, is_unchanged):
    assert (fingerprint(CODE.replace(old, new), first_line=40) == fingerprint(CODE)) == is_unchanged


def test_a_claim_in_a_function_depends_on_its_callers():
    code = 'def f(x):\n    with raises(KeyError, "a"):\n        table[x]\nf(1)\n'
    assert fingerprint(code) != fingerprint(code.replace("f(1)", "f(2)"))
