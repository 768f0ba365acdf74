"""A claim's mark shows the hidden code that its check needs, and no other."""

import html

import pytest

from edgewise_site.hidden_code import statements_of, with_whole_check

SHOWN = "import math\nfrom edgewise import claim\nx = 2\ndef double(v):\n    return 2 * v"


def mark(hidden, check):
    page = [*statements_of(SHOWN, 1), *statements_of(f"{hidden}\nclaim('So.', ...)", 100, True)]
    markup = with_whole_check("<p>So.</p><pre>old</pre>", check, page[-1].lines.start, page)
    return html.unescape(markup.removeprefix("<p>So.</p><pre>").removesuffix("</pre>"))


@pytest.mark.parametrize(
    ("hidden", "check", "expected"),
    [
        ("unused = 1", "double(x) == 4", "assert double(x) == 4"),
        ("a = 1\nb = 5\nc = a + x", "c == 3", "a = 1\nc = a + x\nassert c == 3"),
        ("a = 1\na = 2", "a == 2", "a = 2\nassert a == 2"),
        ("a = 1\na += 2", "a == 3", "a = 1\na += 2\nassert a == 3"),
        ("a = []\na.append(1)\nprint(a)", "a == [1]", "a = []\na.append(1)\nassert a == [1]"),
        (
            "def f():\n    return k\nk = 1",
            "f() == 1",
            "def f():\n    return k\n\nk = 1\nassert f() == 1",
        ),
        ("v = 1", "all(v for v in [1])", "assert all(v for v in [1])"),
        ("import math", "math.pi > 3", "assert math.pi > 3"),
        ("a = '<b>\\1'", "lambda: x\n< len(a)", "a = '<b>\\1'\nassert (\n    x\n    < len(a)\n)"),
    ],
)
def test_the_mark_is_a_test_that_runs_after_the_code_that_is_shown(hidden, check, expected):
    assert mark(hidden, check) == expected
    exec(f"{SHOWN}\n{expected}", {})
